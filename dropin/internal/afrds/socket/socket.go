// Package socket gives an rds.Conn the behaviour of Linux's AF_RDS sockets: their
// structures, order of checks and errnos.
//
// No call waits for a peer. One that would returns [ErrWait], and the shim sleeps on a
// [Wake] and calls again. An error that is a bare errno is one that Linux would return; any
// other says something that the errno would not.
package socket

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/rdshook"
	"github.com/weft-rdma/weft/rds"
)

// Linux neither congests nor fills a socket that is bound to a loopback address, and
// programs rely on that to write much before they read. These stand in for no limit.
const (
	loopSendBuffer    = 4 << 20
	loopReceiveBuffer = 64 << 20
)

// Shared is the part of a socket that lives in the shim's memory, and starts as zeroes.
// It holds no pointer, so a socket that is not bound yet survives a fork in it.
type Shared struct {
	Readers, Writers Wake
	Nonblocking      atomic.Bool  // O_NONBLOCK
	Unsteered        atomic.Bool  // the descriptor's POLLIN is out of date until [Socket.Steer]
	Pollers          atomic.Int32 // calls of poll or select that are under way, and epoll registrations
	Twin             atomic.Int32 // 1 more than the engine's copy of the descriptor, once it is bound
	options          options
}

// A Socket is safe for concurrent use.
type Socket struct {
	shared *Shared
	mu     sync.Mutex // held to bind, connect, set an option or close
	peer   atomic.Pointer[netip.AddrPort]
	bound  atomic.Pointer[binding]
	closed bool
}

// A binding is what a socket has once it is bound.
type binding struct {
	shared *Shared
	addr   netip.AddrPort
	conn   *rds.Conn
	hook   rdshook.Conn
	ctx    context.Context // ends at close
	cancel context.CancelFunc
	steering
	congestion

	pings      atomic.Int32
	usesMemory atomic.Bool // peers or transfers may touch the program's

	sent, received tally
	retire         func()
}

type tally struct{ datagrams, bytes atomic.Uint64 }

func (t *tally) add(size int) {
	t.datagrams.Add(1)
	t.bytes.Add(uint64(size))
}

// New returns a socket that is not bound, with the options that shared holds.
func New(shared *Shared) (*Socket, error) {
	s := &Socket{shared: shared}
	if peer := shared.options.peer; peer.isSet {
		s.peer.Store(new(peer.addrPort()))
	}
	return s, shared.options.setDefaults()
}

// Bind takes a sockaddr. fd is the program's descriptor, an unconnected Unix datagram socket.
func (s *Socket) Bind(fd int, name []byte) error {
	addr, err := parseName(name, bindErrors)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return unix.EBADF
	}
	if s.bound.Load() != nil {
		return unix.EINVAL
	}
	o := &s.shared.options
	conn, err := listen(addr, o)
	if err != nil {
		return err
	}
	b := &binding{shared: s.shared, addr: conn.LocalAddrPort(), conn: conn}
	if err := b.descriptor.open(fd); err != nil {
		_ = conn.Close() // it has sent nothing
		return err
	}
	o.settleTransport(addr.Addr())
	b.start()
	s.bound.Store(b)
	s.shared.Readers.signal()
	return nil
}

func listen(addr netip.AddrPort, o *options) (*rds.Conn, error) {
	if addr.Port() == probePort {
		return nil, unix.EINVAL
	}
	lingering.vacate(addr)
	var config rds.Config
	config.SendBuffer, config.ReceiveBuffer = o.buffers(addr.Addr())
	conn, err := config.Listen(addr.String())
	switch {
	case errors.Is(err, unix.EADDRNOTAVAIL) && o.transport() != transportNone:
		return nil, unix.ENOPROTOOPT
	case errors.Is(err, unix.EADDRNOTAVAIL), errors.Is(err, unix.EADDRINUSE):
		return nil, bridge.Decline("bind", err)
	}
	return conn, err
}

func (b *binding) start() {
	b.ctx, b.cancel = context.WithCancel(context.Background())
	b.shared.Twin.Store(int32(b.descriptor.program) + 1)
	b.stale = make(chan struct{}, 1)
	b.hook = rdshook.Attach(b.conn, b)
	b.retire = bridge.Count(func() bridge.Counters {
		return bridge.Counters{
			DatagramsSent: b.sent.datagrams.Load(), DatagramBytesSent: b.sent.bytes.Load(),
			DatagramsReceived: b.received.datagrams.Load(), DatagramBytesReceived: b.received.bytes.Load(),
		}
	})
	b.steer()
	go b.keepSteering()
}

// Connect sets the destination of writes that name none. It filters nothing.
func (s *Socket) Connect(name []byte) error {
	peer, err := parseName(name, connectErrors)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.shared.options.peer = flatAddr{true, peer.Addr().As16(), peer.Port()}
	s.peer.Store(&peer)
	return nil
}

// Name fills as much of name as fits with the socket's sockaddr or its peer's, and returns its length.
func (s *Socket) Name(name []byte, ofPeer bool) (int, error) {
	b, peer := s.bound.Load(), s.peer.Load()
	switch {
	case ofPeer && peer == nil:
		return 0, unix.ENOTCONN
	case ofPeer:
		return putName(name, *peer), nil
	case b != nil:
		return putName(name, b.addr), nil
	case peer == nil:
		return putName(name, netip.AddrPort{}), nil
	case peer.Addr().Is4():
		return putName(name, netip.AddrPortFrom(netip.IPv4Unspecified(), 0)), nil
	}
	return putName(name, netip.AddrPortFrom(netip.IPv6Unspecified(), 0)), nil
}

// Failed implements [rdshook.Events].
func (b *binding) Failed(err error) {
	call := "sendmsg"
	if failed, ok := errors.AsType[*rds.DeliveryError](err); ok {
		call += " to " + failed.Dst.Addr().String() // so that each host has its own allowance of lines
	}
	bridge.ReportLater(call, fmt.Errorf("from %v: %w", b.addr, err))
}

// plain returns the errno of an error that Linux has too, which then needs no explaining.
func plain(err error, errnos ...syscall.Errno) error {
	for _, errno := range errnos {
		if errors.Is(err, errno) {
			return errno
		}
	}
	return err
}
