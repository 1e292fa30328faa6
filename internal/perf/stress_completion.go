package perf

import (
	"context"
	"fmt"
	"time"

	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/internal/wire/stress"
	"github.com/weft-rdma/weft/rds"
)

// completionPoll finds the completions that no datagram follows: failures, and the last ones.
const completionPoll = 50 * time.Millisecond

// routineComplete takes the completions that the task's reader does not come across.
// It waits only for those that an ack needs, since waking it costs more than a small transfer.
func (t *task) routineComplete(ctx context.Context) (err error) {
	ticker := time.NewTicker(completionPoll)
	defer ticker.Stop()
	awaited := make([]rds.Completion, maxBatch)
	for err == nil {
		n := 0
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ticker.C:
		case <-t.rdma.stalled:
			if n, err = t.conn.WaitCompletions(ctx, awaited); err != nil {
				return err
			}
		}
		t.mu.Lock()
		if err = t.complete(awaited[:n]); err == nil {
			err = t.pollCompletions()
		}
		t.mu.Unlock()
	}
	return err
}

// pollCompletions takes those that are ready, and has routineComplete wait if an ack needs another.
func (t *task) pollCompletions() error {
	r := t.rdma
	if r == nil {
		return nil
	}
	for n := t.conn.PollCompletions(r.polled[:]); n > 0; n = t.conn.PollCompletions(r.polled[:]) {
		if err := t.complete(r.polled[:n]); err != nil {
			return err
		}
	}
	for i := range t.lanes {
		if t.lanes[i].theirs.length > 0 {
			spin.Signal(r.stalled)
			break
		}
	}
	return nil
}

func (t *task) complete(completions []rds.Completion) error {
	depth := uint64(t.lanes[0].theirs.depth)
	for _, c := range completions {
		if c.Err != nil {
			return &rds.TransferError{Completion: c}
		}
		l := &t.lanes[c.Token/depth]
		theirs := &l.rdma.theirs[c.Token%depth]
		if err := t.account(theirs.buf, theirs.transfer, stress.RDMARead); err != nil {
			return fmt.Errorf("transfer from %v to %v: %w", l.dst, t.conn.LocalAddrPort(), err)
		}
		theirs.busy = false
		l.rdma.underWay--
		if err := t.pump(l); err != nil {
			return err
		}
	}
	return nil
}
