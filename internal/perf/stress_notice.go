package perf

import (
	"context"
	"sync"
	"time"

	"github.com/weft-rdma/weft/internal/wire/stress"
)

// The control connection does not fail over, so the notices that end a good run also
// go between the first tasks, as datagrams too short to be a request or an ack.
// Hearing one twice does no harm.

const (
	closingNotices = 3               // Stop, Drained and Settled
	noticeLinger   = 5 * time.Second // enough to change paths
)

// announce sends a closing notice both ways.
func (s *supervisor) announce(kind stress.NoticeKind) {
	if s.control.weft {
		s.unsent = append(s.unsent, stress.Notice{Kind: kind})
		s.sendNotices()
		s.control.notify(stress.Notice{Kind: kind})
	}
}

// sendNotices leaves those that are refused for the next tick.
func (s *supervisor) sendNotices() {
	for first := s.tasks[0]; len(s.unsent) > 0; s.unsent = s.unsent[1:] {
		if _, err := first.conn.TryWrite(s.unsent[0].Append(nil), first.lanes[0].dst); err != nil {
			return
		}
	}
}

// lingerForNotices waits until the peer has our last notice or has left, since closing drops what is queued.
func (s *supervisor) lingerForNotices() {
	if !s.control.weft || s.peerClosed {
		return
	}
	var flushing sync.WaitGroup
	defer flushing.Wait()
	ctx, cancel := context.WithTimeout(context.Background(), min(noticeLinger, s.cfg.Timeout))
	defer cancel()
	flushing.Go(func() {
		_ = s.tasks[0].conn.Flush(ctx) // the verdict here is already in
		cancel()
	})
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case event := <-s.fromPeer:
			if event.err != nil {
				return
			}
		}
	}
}

// takeNotice reports whether datagram was a notice, and has gone to the supervisor.
func (t *task) takeNotice(datagram []byte) bool {
	notice, rest, err := stress.ParseNotice(datagram)
	if err != nil || len(rest) > 0 {
		return false
	}
	select {
	case t.notices <- notice:
		return true
	default:
		return false
	}
}
