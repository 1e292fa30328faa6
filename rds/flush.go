package rds

import (
	"context"
	"errors"
	"net"
	"net/netip"

	"github.com/weft-rdma/weft/rds/internal/flow"
)

// Flush waits until every datagram written before the call is in its receiver's
// queue or has failed, and every transfer has completed, or until ctx ends. It
// returns a [DeliveryError] or a [TransferError] for each failure that no call has
// returned yet, joined by [errors.Join].
//
// It also sends at once the end of a burst over TCP, which otherwise waits for
// a free Go processor.
func (c *Conn) Flush(ctx context.Context) error {
	if c.writeGate.isClosed() {
		return c.opError("flush", netip.AddrPort{}, net.ErrClosed)
	}
	failed, err := c.awaitDelivery(ctx)
	return c.opError("flush", netip.AddrPort{}, errors.Join(append(c.flows.takeReports(failed), err)...))
}

// awaitDelivery returns the reports of the flows that failed it, and ctx's error if that ended it.
func (c *Conn) awaitDelivery(ctx context.Context) (failed []*flow.Report, err error) {
	flows := c.flows.all()
	goals := make([]uint64, len(flows))
	for i, f := range flows {
		f.Mu.Lock()
		goals[i] = f.Accepted
		f.Mu.Unlock()
	}
	for i, f := range flows {
		report, err := awaitAcked(ctx, f, goals[i])
		if err != nil {
			return failed, err
		}
		if report != nil {
			failed = append(failed, report)
		}
	}
	return failed, nil
}

func awaitAcked(ctx context.Context, f *flow.Flow, goal uint64) (*flow.Report, error) {
	f.Mu.Lock()
	defer f.Mu.Unlock()
	if f.Acked < goal {
		defer context.AfterFunc(ctx, func() { wakeWaiters(f) })()
	}
	for solicited := false; f.Acked < goal; {
		switch {
		case f.HasEnded():
			return f.Report(), nil
		case ctx.Err() != nil && solicited:
			return nil, context.Cause(ctx)
		case solicited:
			f.Transport.Park()
			solicited = false
		default:
			solicited = !f.Transport.Solicit(true) || ctx.Err() != nil
		}
	}
	return nil, nil
}

// Cancel drops the datagrams and transfers to dst that have not been acknowledged, and any
// [DeliveryError] owed for it. Those already sent may still arrive, though never
// after a later one. It also releases a [Conn.Close] that waits for dst.
func (c *Conn) Cancel(dst netip.AddrPort) error {
	dst = unmap(dst)
	if !dst.IsValid() {
		return c.opError("cancel", dst, invalid("the address is missing"))
	}
	if f := c.flows.find(dst); f != nil {
		f.Mu.Lock()
		f.Transport.Abandon(errCanceled)
		f.Mu.Unlock()
	} else if c.writeGate.isClosed() {
		return c.opError("cancel", dst, net.ErrClosed)
	}
	_ = c.flows.takeReport(dst) // dropping it is the point
	return nil
}
