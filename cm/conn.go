package cm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

// A Conn is a connection. When it ends, at either end's wish or by a fault, its
// queue pair goes to the error state and outstanding requests complete as flushed.
// If the Conn made its CQ, waiting there then returns [Conn.Err] once it is empty.
type Conn struct {
	QP *verbs.QP
	PD *verbs.PD // the queue pair's
	CQ *verbs.CQ // its SendCQ; if the Conn made them, receives complete there too

	impl provider.Conn // nil until it is connected
	peer provider.Peer

	mu    sync.Mutex
	owned []func() error // what Close undoes, oldest first
}

// Dial connects to the listener at "host:port" with the default settings. It waits
// for the listener's answer until ctx ends, which has no effect afterwards.
func Dial(ctx context.Context, address string, params Params) (*Conn, error) {
	return Config{}.Dial(ctx, address, params)
}

// Dial is [Dial] with these settings.
func (cfg Config) Dial(ctx context.Context, address string, params Params) (*Conn, error) {
	addrs, err := resolve(ctx, address, netip.AddrFrom4([4]byte{127, 0, 0, 1}))
	if err != nil {
		return nil, opError("dial", netip.AddrPort{}, err)
	}
	to := addrs[0]
	conn, err := cfg.connect(params, provider.Peer{Remote: to}, func(c *Conn, offer provider.Offer) (_ provider.Conn, err error) {
		local := provider.Port{Space: cfg.Space, Addr: netip.AddrPortFrom(cfg.LocalAddr, 0)}
		var response provider.Response
		for _, to = range addrs {
			if response, err = provider.Unwrap(c.PD.Device()).Dial(ctx, local, to, offer); !isUnreachable(err) {
				break
			}
		}
		if err != nil {
			return nil, err
		}
		return response.Establish(ctx, provider.Unwrap(c.QP), offer)
	})
	if err != nil {
		return nil, opError("dial", to, err)
	}
	return conn, nil
}

// isUnreachable reports whether another address of the same host is worth a try.
func isUnreachable(err error) bool {
	var errno syscall.Errno
	return errors.As(err, &errno) && slices.Contains([]syscall.Errno{
		syscall.ECONNREFUSED, syscall.ENETUNREACH, syscall.EHOSTUNREACH, syscall.EADDRNOTAVAIL,
	}, errno)
}

var errDeviceFull = errors.New("no room for another connection")

// connect makes a Conn and its objects around a handshake.
func (cfg Config) connect(params Params, peer provider.Peer, handshake func(*Conn, provider.Offer) (provider.Conn, error)) (_ *Conn, err error) {
	c := &Conn{QP: params.QP, peer: peer}
	defer func() {
		if err != nil {
			_ = c.closeOwned() // the first error is the one that matters
		}
	}()
	if c.QP == nil {
		if err := c.makeQP(cfg, params.Cap); errors.Is(err, verbs.ErrQueueFull) {
			return nil, fmt.Errorf("%w: %w", errDeviceFull, err)
		} else if err != nil {
			return nil, err
		}
	}
	c.PD, c.CQ = c.QP.PD(), c.QP.Config().SendCQ
	offer, err := params.offer(c.PD.Device())
	if err != nil {
		return nil, err
	}
	if t := c.QP.Config().Type; (t == verbs.UD) != (cfg.Space == SpaceUDP) {
		return nil, invalid("a %v queue pair cannot be used in the %v port space", t, cfg.Space)
	}
	// Many clients may be given one UD queue pair, which is then already up.
	if cfg.Space != SpaceUDP || c.QP.Attr().State == verbs.StateReset {
		if err := c.QP.Init(); err != nil {
			return nil, err
		}
	}
	if params.Prepare != nil {
		if err := params.Prepare(c); err != nil {
			return nil, err
		}
	}
	offer.OwnsCQ = params.QP == nil
	if c.impl, err = handshake(c, offer); err != nil {
		return nil, err
	}
	c.peer = c.impl.Peer()
	return c, nil
}

func (c *Conn) makeQP(cfg Config, size verbs.QPCap) error {
	device, release, err := useDevice(cfg.Device)
	if err != nil {
		return err
	}
	c.own(func() error { release(); return nil })
	pd, err := device.NewPD()
	if err != nil {
		return err
	}
	c.own(pd.Close)
	config := verbs.QPConfig{Cap: size.WithDefaults()}
	if cfg.Space == SpaceUDP {
		config.Type = verbs.UD
	}
	if config.SendCQ, err = device.NewCQ(config.Cap.SendWR + config.Cap.RecvWR); err != nil {
		return err
	}
	c.own(config.SendCQ.Close)
	if c.QP, err = pd.NewQP(config); err != nil {
		return err
	}
	c.own(c.QP.Close)
	return nil
}

func (c *Conn) own(undo func() error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.owned = append(c.owned, undo)
}

// Register is [verbs.PD.Register] for a region that Close deregisters.
func (c *Conn) Register(buf []byte, access verbs.Access) (*verbs.MR, error) {
	mr, err := c.PD.Register(buf, access)
	if err == nil {
		c.own(mr.Deregister)
	}
	return mr, err
}

// LocalAddr returns this end's address.
func (c *Conn) LocalAddr() netip.AddrPort { return c.peer.Local }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.peer.Remote }

// PrivateData returns what the peer sent with its request or its acceptance.
func (c *Conn) PrivateData() []byte { return c.peer.Offer.PrivateData }

// ReadLimits returns this end's IRD and ORD, as negotiated.
func (c *Conn) ReadLimits() (ird, ord int) {
	attr := c.QP.Attr()
	return attr.IRD, attr.ORD
}

// Datagram returns the peer's UD queue pair, in [SpaceUDP]: the address for
// [verbs.PD.NewAH], and the RemoteQPN and QKey for sends. Such a Conn is only the
// answer to a look-up, and does not end when the peer goes.
func (c *Conn) Datagram() (dest verbs.AHAttr, qpn, qkey uint32) {
	if c.impl == nil {
		return verbs.AHAttr{}, 0, 0
	}
	return c.impl.Datagram()
}

// Done returns a channel that is closed when the connection has ended.
func (c *Conn) Done() <-chan struct{} {
	if c.impl == nil {
		return nil
	}
	return c.impl.Done()
}

// Err returns nil until Done is closed, and then an error that matches
// [ErrDisconnected], or names the fault.
func (c *Conn) Err() error {
	if c.impl == nil {
		return nil
	}
	return c.impl.Err()
}

// Disconnect ends the connection, and tells the peer. Requests that have not completed
// may or may not have been carried out. It does nothing if the connection has ended.
func (c *Conn) Disconnect() {
	if c.impl != nil {
		c.impl.Disconnect()
	}
}

// Close disconnects, and closes what the Conn made and registered. It fails with
// [verbs.ErrBusy] while the program has objects of its own in a PD that the Conn
// made, or as [verbs.MR.Deregister] does, and can then be repeated.
func (c *Conn) Close() error {
	c.Disconnect()
	if err := c.closeOwned(); err != nil {
		return opError("close", c.RemoteAddr(), err)
	}
	return nil
}

func (c *Conn) closeOwned() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for ; len(c.owned) > 0; c.owned = c.owned[:len(c.owned)-1] {
		// The program may have closed it already.
		if err := c.owned[len(c.owned)-1](); err != nil && !errors.Is(err, net.ErrClosed) {
			return err
		}
	}
	return nil
}
