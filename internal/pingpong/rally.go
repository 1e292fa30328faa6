package pingpong

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft-rdma/weft/verbs"
)

// A rally is the data phase: each lane sends when it has the peer's message and
// its own previous Send has completed.
type rally struct {
	*queues
	isClient bool
	laneOf   map[uint32]*lane

	recv              verbs.RecvWR // every receive has the same buffer, as in the original
	inbound, outbound []byte       // the same memory on a server

	posted, sent, received int
}

// newRally connects q to the peer, and posts its receives.
func newRally(q *queues, remote []verbs.Endpoint, isClient bool) (*rally, error) {
	// The room in front also keeps the region of an empty message from being empty.
	const front = verbs.GRHLen
	size := front + q.Size
	if isClient {
		size += q.Size
	}
	memory, err := q.register(make([]byte, size))
	if err != nil {
		return nil, err
	}
	r := &rally{queues: q, isClient: isClient, laneOf: map[uint32]*lane{}}
	r.inbound, r.outbound = memory.Buf[front:][:q.Size], memory.Buf[size-q.Size:]
	r.recv.SGL = []verbs.SGE{{Buf: memory.Buf[front-q.headroom() : front+q.Size], LKey: memory.LKey}}
	if markUnwritten(r.inbound); isClient {
		fillMessage(r.outbound)
	}
	// A client sends first, and a server answers only once this has returned, so no message is early.
	if err := q.connect(remote, verbs.SGE{Buf: r.outbound, LKey: memory.LKey}); err != nil {
		return nil, err
	}
	for i := range q.lanes {
		l := &q.lanes[i]
		r.laneOf[l.qp.Num()], l.awaiting = l, !isClient
	}
	for range q.RecvDepth {
		if err := q.postRecv(r.recv); err != nil {
			return nil, err
		}
	}
	return r, nil
}

// completed returns the number of whole iterations.
func (r *rally) completed() int { return min(r.sent, r.received) }

// play runs all the iterations, and calls progress whenever there is some.
func (r *rally) play(ctx context.Context, progress func()) error {
	for i := range r.lanes {
		if err := r.sendIfDue(&r.lanes[i]); err != nil {
			return err
		}
	}
	completions := make([]verbs.WC, 2*len(r.lanes))
	for r.completed() < r.Iterations {
		n, err := r.wait(ctx, completions)
		if err != nil {
			return err
		}
		progress()
		// The stock SRQ tool sends some messages too many, whose fate does not matter.
		for i := 0; i < n && r.completed() < r.Iterations; i++ {
			if err := r.handle(&completions[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *rally) wait(ctx context.Context, out []verbs.WC) (int, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	if !r.Events {
		return r.cq.Wait(ctx, out)
	}
	for {
		if err := r.cq.Arm(false); err != nil {
			return 0, err
		}
		if n, err := r.cq.Poll(out); n > 0 || err != nil {
			return n, err
		}
		select {
		case <-r.cq.Notified():
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

func (r *rally) handle(wc *verbs.WC) error {
	l := r.laneOf[wc.QPN]
	switch {
	case errors.Is(wc.Err, verbs.StatusLocalLength), errors.Is(wc.Err, verbs.StatusRemoteInvalidRequest):
		return fmt.Errorf("%w; give both ends the same -s", wc.Err)
	case wc.Err != nil:
		return wc.Err
	case wc.Op == verbs.OpSend:
		r.sent++
		l.sending = false
	default:
		if err := r.accept(l, wc); err != nil {
			return err
		}
	}
	return r.sendIfDue(l)
}

// accept takes a message, and replaces its receive.
func (r *rally) accept(l *lane, wc *verbs.WC) error {
	// Anybody can send to a UD queue pair.
	if r.Type != verbs.UD || wc.SrcQPN == l.send.RemoteQPN {
		if size := int(wc.Len) - r.headroom(); size != r.Size {
			return fmt.Errorf("its message has %d bytes and this end's have %d; give both ends the same -s", size, r.Size)
		}
		if err := r.checkData(); err != nil {
			return err
		}
		r.received++
		l.awaiting = false
	}
	return r.postRecv(r.recv)
}

func (r *rally) checkData() error {
	switch {
	case !r.Check:
		return nil
	case !r.isClient:
		return checkPages(r.inbound)
	}
	err := checkEcho(r.inbound, r.outbound)
	if len(r.lanes) == 1 { // otherwise another lane's message may be arriving
		markUnwritten(r.inbound)
	}
	return err
}

func (r *rally) sendIfDue(l *lane) error {
	if l.sending || l.awaiting || r.posted == r.Iterations {
		return nil
	}
	r.posted++
	l.sending, l.awaiting = true, true
	return l.qp.PostSend(l.send)
}
