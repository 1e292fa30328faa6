package iwarp

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/wire/mpa"
)

// rejectLinger is how long a peer that is not Weft gets to close after a reject.
const rejectLinger = time.Second

// Listen listens for the connections to give to [ReadRequest]. The unspecified
// IPv6 address stands for both families.
func Listen(addr netip.AddrPort) (*net.TCPListener, error) { return sock.ListenTCP(addr) }

// ReadRequest waits for an MPA request. It rejects one that wants markers or
// another port space. If it fails, it closes tcp.
func ReadRequest(ctx context.Context, tcp *net.TCPConn, space provider.PortSpace) (*Conn, error) {
	c := newConn(tcp)
	if err := c.readRequest(ctx, space); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Conn) readRequest(ctx context.Context, space provider.PortSpace) (err error) {
	if c.request, err = c.readStart(ctx, mpa.Request, "MPA request"); err != nil {
		return err
	}
	c.responder = true
	wanted := provider.SpaceTCP
	if c.Native = c.request.Flags&mpa.WeftRequest != 0; c.Native {
		wanted = provider.PortSpace(c.request.Flags & mpa.SpaceMask)
	}
	reject := c.reply(mpa.Reject, nil)
	switch {
	case c.request.Flags&mpa.Markers != 0:
		err = fmt.Errorf("%v wants MPA markers, which are not supported", c.Peer.Remote)
	case wanted != space:
		err = fmt.Errorf("%v wants port space %v, not %v", c.Peer.Remote, wanted, space)
		if c.Native {
			reject.Flags, reject.PrivateData = reject.Flags&^mpa.WeftMask|mpa.WeftWrongSpace, []byte{byte(space)}
		}
	default:
		return nil
	}
	_ = c.write(reject.Append(mpa.Reply, nil)) // the first error says more
	return err
}

// reply returns a reply in the form of the request.
func (c *Conn) reply(flags mpa.Flags, privateData []byte) mpa.Start {
	if c.request.IsEnhanced() {
		flags |= mpa.Enhanced
	}
	if c.Native {
		flags |= mpa.WeftReply
	}
	return mpa.Start{Flags: flags | mpa.CRC, Revision: c.request.Revision, PrivateData: privateData}
}

// Accept answers the request. If it fails, the connection must still be closed.
func (c *Conn) Accept(offer provider.Offer) error {
	if err := checkPrivateData(offer.PrivateData); err != nil {
		return err
	}
	reply := c.reply(0, offer.PrivateData)
	reply.IRD, reply.ORD = wireLimit(offer.IRD), min(wireLimit(offer.ORD), c.request.IRD)
	if c.request.ORD == NoLimit {
		reply.IRD = NoLimit
	}
	if c.request.IRD == NoLimit {
		reply.ORD = NoLimit
	}
	if c.request.PeerToPeer {
		if c.signal = pickSignal(c.request.Signals); c.signal == mpa.ByRead {
			reply.IRD = max(reply.IRD, 1)
		}
		reply.PeerToPeer, reply.Signals = true, c.signal
	}
	return c.write(reply.Append(mpa.Reply, nil))
}

func pickSignal(offered mpa.Signals) mpa.Signals {
	for _, signal := range [...]mpa.Signals{mpa.ByWrite, mpa.ByRead, mpa.BySend} {
		if offered&signal != 0 {
			return signal
		}
	}
	return mpa.ByWrite // a reply must name one
}

// Reject turns the request down, and closes the connection.
func (c *Conn) Reject(privateData []byte) error {
	err := checkPrivateData(privateData)
	if err == nil {
		err = c.write(c.reply(mpa.Reject, privateData).Append(mpa.Reply, nil))
	}
	if err != nil || c.Native {
		c.Close()
	} else {
		go c.closeAfterPeer()
	}
	return err
}

// closeAfterPeer lets the peer close first. Linux's siw never reads a reply that
// reaches it together with the FIN, and would lose a reject's private data.
func (c *Conn) closeAfterPeer() {
	defer c.Close()
	if c.tcp.SetReadDeadline(time.Now().Add(rejectLinger)) == nil {
		_, _ = c.tcp.Read(make([]byte, 1)) // whatever comes, it is time to close
	}
}
