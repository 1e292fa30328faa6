package verbs

import (
	"context"

	"github.com/weft-rdma/weft/internal/noescape"
	"github.com/weft-rdma/weft/internal/provider"
)

// A CQ is a completion queue. It must have room for every completion that its
// queue pairs can have outstanding: one more is an [EventCQOverflow].
type CQ struct {
	handle[provider.CQ]
	impl provider.CQ
}

// NewCQ makes a completion queue that holds size completions.
func (d *Device) NewCQ(size int) (*CQ, error) {
	cq := new(CQ)
	var err error
	if cq.impl, err = d.impl.NewCQ(size, cq); err != nil {
		return nil, err
	}
	cq.handle = provider.Wrap(cq.impl)
	return cq, nil
}

// Poll fills the start of out with the completions that are ready, oldest first,
// and returns their number. It never blocks. The error is for a CQ that is closed,
// or has overflowed and been emptied; each completion has an Err of its own.
func (cq *CQ) Poll(out []WC) (int, error) { return cq.impl.Poll(noescape.Slice(out)) }

// Wait is Poll, but waits until there is a completion or ctx ends. It polls for
// some microseconds and then sleeps, so it is both quick and cheap when idle.
func (cq *CQ) Wait(ctx context.Context, out []WC) (int, error) {
	return cq.impl.Wait(ctx, noescape.Slice(out))
}

// Next waits for one completion. If the request failed, the error is the completion's Err.
func (cq *CQ) Next(ctx context.Context) (WC, error) {
	var out [1]WC
	if _, err := cq.Wait(ctx, out[:]); err != nil {
		return WC{}, err
	}
	return out[0], out[0].Err
}

// Arm asks for one notification, when the next completion is added; with
// solicitedOnly, the next that failed or is the receive of a [Solicited] message.
// Those that are already there do not count, so poll after arming.
func (cq *CQ) Arm(solicitedOnly bool) error { return cq.impl.Arm(solicitedOnly) }

// Notified returns the channel on which the notifications that Arm asks for arrive.
// It holds one. Closing the CQ closes it.
func (cq *CQ) Notified() <-chan struct{} { return cq.impl.Notified() }

// Size returns how many completions the CQ holds.
func (cq *CQ) Size() int { return cq.impl.Size() }

// Resize changes the size, to no less than the number of completions that are waiting.
func (cq *CQ) Resize(size int) error { return cq.impl.Resize(size) }

// Close ends Wait. It fails with [ErrBusy] while a queue pair uses the CQ.
func (cq *CQ) Close() error { return cq.impl.Close() }
