package iwarp

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/wire/ddp"
	"github.com/weft-rdma/weft/internal/wire/mpa"
	"github.com/weft-rdma/weft/internal/wire/rdmap"
)

// Dial connects from the given address, or from any if that is not valid, and
// waits for the reply to an MPA request of revision 1 or 2.
//
// A reject gives a [*provider.RejectError]. If nobody listens on that port in that
// space, the error matches [syscall.ECONNREFUSED].
func Dial(ctx context.Context, from netip.Addr, to netip.AddrPort, space provider.PortSpace, revision int, offer provider.Offer) (*Conn, error) {
	return DialFrom(ctx, sock.Endpoint{Addr: netip.AddrPortFrom(from, 0)}, to, space, revision, offer)
}

// DialFrom is [Dial] from a chosen port, or with options.
func DialFrom(ctx context.Context, from sock.Endpoint, to netip.AddrPort, space provider.PortSpace, revision int, offer provider.Offer) (*Conn, error) {
	if revision != 1 && revision != 2 {
		return nil, fmt.Errorf("MPA revision %d is not supported, only 1 and 2", revision)
	}
	if space > provider.PortSpace(mpa.SpaceMask) {
		return nil, fmt.Errorf("there is no port space %d", uint8(space))
	}
	if err := checkPrivateData(offer.PrivateData); err != nil {
		return nil, err
	}
	request := mpa.Start{
		Flags: mpa.CRC | mpa.WeftRequest | mpa.Flags(space), Revision: uint8(revision), PrivateData: offer.PrivateData,
		IRD: wireLimit(offer.IRD), ORD: wireLimit(offer.ORD), PeerToPeer: true, Signals: mpa.ByWrite,
	}
	if revision == 2 {
		request.Flags |= mpa.Enhanced
	}
	tcp, err := from.Dial(ctx, to)
	if err != nil {
		return nil, err
	}
	c := newConn(tcp)
	if err := c.initiate(ctx, request, space); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Conn) initiate(ctx context.Context, request mpa.Start, space provider.PortSpace) error {
	if err := c.write(request.Append(mpa.Request, nil)); err != nil {
		return err
	}
	reply, err := c.readStart(ctx, mpa.Reply, "MPA reply")
	if err != nil {
		return err
	}
	peer := c.Peer.Remote
	c.Native = reply.Flags&mpa.WeftMask == mpa.WeftReply
	c.linux = reply.Flags&mpa.WeftMask == request.Flags&mpa.WeftMask
	switch {
	case reply.Flags&mpa.WeftMask == mpa.WeftWrongSpace && len(reply.PrivateData) == 1:
		return fmt.Errorf("%w: %v listens in port space %v, not %v",
			syscall.ECONNREFUSED, peer, provider.PortSpace(reply.PrivateData[0]), space)
	case !c.Native && space != provider.SpaceTCP:
		return fmt.Errorf("%v is not Weft, and so has no port space %v", peer, space)
	case reply.Flags&mpa.Reject != 0:
		return &provider.RejectError{PrivateData: c.Peer.Offer.PrivateData}
	case reply.Flags&mpa.Markers != 0:
		return fmt.Errorf("%v demands MPA markers, which are not supported", peer)
	case reply.Revision > request.Revision:
		return fmt.Errorf("%v answered MPA revision %d with revision %d", peer, request.Revision, reply.Revision)
	case c.Native || !reply.PeerToPeer:
		return nil
	case reply.Signals&mpa.ByWrite == 0:
		_ = c.write(appendTerminate(nil, rdmap.NoMatchingSignal, &rdmap.Culprit{})) // a courtesy
		return fmt.Errorf("%v does not take an empty Write as MPA's ready signal", peer)
	}
	signal := ddp.Header{Tagged: true, Last: true, ULP: uint8(rdmap.OpWrite.Control()), STag: emptyWriteKey}
	return c.write(mpa.Seal(signal.Append(mpa.Open(nil)), 0))
}
