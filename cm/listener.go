package cm

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

// A Listener takes connection requests.
type Listener struct {
	impl    provider.Listener
	config  Config
	device  *verbs.Device
	release func()
}

// Listen listens on "host:port" with the default settings. As in package net, an
// empty host means every address, and port 0 any free port.
func Listen(address string) (*Listener, error) { return Config{}.Listen(address) }

// Listen is [Listen] with these settings.
func (cfg Config) Listen(address string) (*Listener, error) {
	addrs, err := resolve(context.Background(), address, netip.IPv6Unspecified())
	if err != nil {
		return nil, opError("listen", netip.AddrPort{}, err)
	}
	addr := addrs[max(slices.IndexFunc(addrs, func(a netip.AddrPort) bool { return a.Addr().Is4() }), 0)]
	l := &Listener{config: cfg}
	if l.device, l.release, err = useDevice(cfg.Device); err != nil {
		return nil, opError("listen", addr, err)
	}
	if l.impl, err = provider.Unwrap(l.device).Listen(provider.Port{Space: cfg.Space, Addr: addr}); err != nil {
		l.release()
		return nil, opError("listen", addr, err)
	}
	return l, nil
}

// Addr returns the address that the listener has.
func (l *Listener) Addr() netip.AddrPort { return l.impl.Addr() }

// Device returns the device on which the listener makes queue pairs.
func (l *Listener) Device() *verbs.Device { return l.device }

// Next waits for a request, which the caller must accept or reject.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	impl, err := l.impl.Next(ctx)
	if err != nil {
		return nil, opError("accept", l.Addr(), err)
	}
	return &Request{impl, l.config}, nil
}

// Accept waits for a request and accepts it. Unless params names a queue pair, it
// passes over clients that give up halfway, and turns away those for which the
// process has no descriptors or the device no room. So Prepare may run more than once.
func (l *Listener) Accept(ctx context.Context, params Params) (*Conn, error) {
	for {
		request, err := l.Next(ctx)
		if err != nil {
			return nil, err
		}
		conn, err := request.Accept(ctx, params)
		if params.QP != nil || !concernsOneClient(err) {
			return conn, err
		}
	}
}

func concernsOneClient(err error) bool {
	return errors.Is(err, provider.ErrAbandoned) || errors.Is(err, errDeviceFull) ||
		errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// Close ends Next, and drops the requests that it has not returned. Connections go on.
func (l *Listener) Close() error {
	defer l.release()
	if err := l.impl.Close(); err != nil {
		return opError("close", l.Addr(), net.ErrClosed)
	}
	return nil
}

// A Request is a client's wish to connect.
type Request struct {
	impl   provider.Request
	config Config
}

// LocalAddr returns the address that the client dialled.
func (r *Request) LocalAddr() netip.AddrPort { return r.impl.Peer().Local }

// RemoteAddr returns the client's address.
func (r *Request) RemoteAddr() netip.AddrPort { return r.impl.Peer().Remote }

// PrivateData returns what the client sent with its request.
func (r *Request) PrivateData() []byte { return r.impl.Peer().Offer.PrivateData }

// ReadLimits returns the client's own IRD and ORD, as it offered them.
func (r *Request) ReadLimits() (ird, ord int) {
	offer := r.impl.Peer().Offer
	return offer.IRD, offer.ORD
}

// Accept completes the connection. If that fails, the request has been rejected.
func (r *Request) Accept(ctx context.Context, params Params) (*Conn, error) {
	conn, err := r.config.connect(params, r.impl.Peer(), func(c *Conn, offer provider.Offer) (provider.Conn, error) {
		return r.impl.Accept(ctx, provider.Unwrap(c.QP), offer)
	})
	if err != nil {
		_ = r.impl.Reject(nil) // fails if it has already been answered
		return nil, opError("accept", r.RemoteAddr(), err)
	}
	return conn, nil
}

// Reject turns the request down. The client gets privateData in a [*RejectError].
func (r *Request) Reject(privateData []byte) error {
	err := checkPrivateData(privateData)
	if err == nil {
		err = r.impl.Reject(privateData)
	}
	if err != nil {
		return opError("reject", r.RemoteAddr(), err)
	}
	return nil
}
