package soft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link/iwarp"
	"github.com/weft-rdma/weft/internal/sock"
)

// A listener holds so many requests that it has not handed on, and leaves the rest to the kernel's backlog.
const backlog = 1024

func checkSpace(space provider.PortSpace) error {
	if space > provider.SpaceIB {
		return invalid("there is no %v", space)
	}
	return nil
}

func endpointOf(p provider.Port) sock.Endpoint {
	return sock.Endpoint{Addr: p.Addr, V6Only: p.V6Only, TOS: p.TOS}
}

type listener struct {
	device   *device
	space    provider.PortSpace
	tcp      *net.TCPListener
	life     context.Context
	stop     context.CancelFunc
	closed   atomic.Bool
	requests chan *iwarp.Conn
}

func (d *device) Listen(local provider.Port) (provider.Listener, error) {
	if err := checkSpace(local.Space); err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil, errClosed("device")
	}
	tcp, err := endpointOf(local).Listen()
	if err != nil {
		return nil, unwrapOp(err)
	}
	l := &listener{device: d, space: local.Space, tcp: tcp, requests: make(chan *iwarp.Conn)}
	l.life, l.stop = context.WithCancel(context.Background())
	d.listeners++
	d.serveHandshakes(l.life, tcp, local.Space, backlog, func(_ context.Context, c *iwarp.Conn) {
		select {
		case l.requests <- c:
		case <-l.life.Done():
			c.Close()
		}
	})
	return l, nil
}

// unwrapOp drops the operation and the address, which package cm adds.
func unwrapOp(err error) error {
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost may go
		return op.Err
	}
	return err
}

func (l *listener) Addr() netip.AddrPort { return sock.AddrPort(l.tcp.Addr()) }

func (l *listener) Next(ctx context.Context) (provider.Request, error) {
	select {
	case c := <-l.requests:
		return &request{device: l.device, space: l.space, conn: c}, nil
	case <-l.life.Done():
		return nil, net.ErrClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *listener) Close() error {
	if l.closed.Swap(true) {
		return net.ErrClosed
	}
	l.stop()
	l.tcp.Close()
	l.device.mu.Lock()
	defer l.device.mu.Unlock()
	l.device.listeners--
	return nil
}

// A request is a connection between MPA's request and the hellos, at either end.
type request struct {
	device   *device
	space    provider.PortSpace
	conn     *iwarp.Conn
	answered atomic.Bool
}

var errAnswered = invalid("the request has already been answered")

func (r *request) Peer() provider.Peer { return r.conn.Peer }

func (r *request) Reject(privateData []byte) error {
	if r.answered.Swap(true) {
		return errAnswered
	}
	return r.conn.Reject(privateData)
}

func (r *request) Drop() {
	if !r.answered.Swap(true) {
		r.conn.Close()
	}
}

func (r *request) Accept(ctx context.Context, target provider.QP, offer provider.Offer) (provider.Conn, error) {
	h, err := r.newHandshake(target, offer)
	if err != nil {
		return nil, err
	}
	bounded, cancel := context.WithTimeout(ctx, cmp.Or(offer.Patience, handshakeTimeout))
	defer cancel()
	if err = r.conn.Accept(h.offer); err == nil {
		err = h.answer(bounded)
	}
	var local *localError
	if err != nil && ctx.Err() == nil && !errors.As(err, &local) && !errors.Is(err, provider.ErrAbandoned) {
		err = fmt.Errorf("%w: %w", provider.ErrAbandoned, err)
	}
	return h.finish(err)
}

func (d *device) Dial(ctx context.Context, local provider.Port, to netip.AddrPort, offer provider.Offer) (provider.Response, error) {
	if err := checkSpace(local.Space); err != nil {
		return nil, err
	}
	c, err := iwarp.DialFrom(ctx, endpointOf(local), to, local.Space, d.config.MPARevision, offer)
	if err != nil {
		return nil, unwrapOp(err)
	}
	return &request{device: d, space: local.Space, conn: c}, nil
}

func (r *request) Establish(ctx context.Context, target provider.QP, offer provider.Offer) (provider.Conn, error) {
	h, err := r.newHandshake(target, offer)
	if err != nil {
		r.Drop()
		return nil, err
	}
	return h.finish(h.call(ctx))
}

// serveHandshakes reads the MPA request of each connection to l on a goroutine of
// its own, so that a silent caller holds up no other, until ctx ends.
func (d *device) serveHandshakes(ctx context.Context, l *net.TCPListener, space provider.PortSpace, limit int, handle func(context.Context, *iwarp.Conn)) {
	slots := make(chan struct{}, limit)
	accept := func() (*net.TCPConn, error) {
		select {
		case slots <- struct{}{}:
		case <-ctx.Done():
			return nil, net.ErrClosed
		}
		c, err := l.AcceptTCP()
		if err != nil {
			<-slots
		}
		return c, err
	}
	d.engine.Running.Go(func() {
		sock.Serve(accept, func(tcp *net.TCPConn) {
			d.engine.Running.Go(func() {
				defer func() { <-slots }()
				bounded, cancel := context.WithTimeout(ctx, handshakeTimeout)
				defer cancel()
				if c, err := iwarp.ReadRequest(bounded, tcp, space); err != nil {
					d.config.Logger.Debug("connection request dropped", "cause", err)
				} else {
					handle(bounded, c)
				}
			})
		})
	})
}
