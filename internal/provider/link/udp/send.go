package udp

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/wire/datagram"
)

const (
	batchLen   = 16 // datagrams in one system call
	maxTargets = 2  // a multicast datagram goes to this host and to the network
)

// A target is one place to which a route's datagrams go.
type target struct {
	fd   int
	peer sockaddr
}

// A route is the link to one host or group.
type route struct {
	*sender
	port      *Port
	source    *link.Source
	peer      netip.Addr
	multicast bool
	targets   []target // none if the device has no address
}

func (r *route) Reserve(owner link.Owner, p *link.Packet, size int) (room []byte, ok bool) {
	buffer := r.nextBuffer(owner)
	if buffer == nil {
		return nil, false
	}
	r.reserved, r.reservedPort = headerOf(p).Append(buffer[:0])[:datagram.HeaderLen+size], MulticastPort
	if r.charged = nil; !r.multicast {
		r.reservedPort = r.port.portOf(p.Dst)
		if len(r.targets) > 0 && !r.closed && !r.admit(owner, &r.targets[0]) {
			return nil, false
		}
	}
	return r.reserved[datagram.HeaderLen:], true
}

func (r *route) Commit() {
	if len(r.targets) == 0 {
		debug(r.engine, "dropped a datagram to send", r, unix.EADDRNOTAVAIL)
	}
	if r.commit(r.targets); r.charged != nil {
		r.charged.spend(datagram.Cost(len(r.reserved)))
		r.probeIfDue(&r.targets[0])
	}
}

// Tell does nothing, since UD queue pairs have no control packets.
func (*route) Tell(*link.Packet)      {}
func (*route) Traits() link.Traits    { return link.Traits{Name: "udp", Native: true} }
func (r *route) Source() *link.Source { return r.source }
func (r *route) String() string       { return r.peer.String() }

func headerOf(p *link.Packet) datagram.Header {
	h := datagram.Header{SrcLID: uint16(p.Tag), SrcQPN: p.Src, DstQPN: p.Dst, QKey: p.RKey}
	if p.Flags&link.Solicited != 0 {
		h.Flags |= datagram.Solicited
	}
	if p.Flags&link.HasImm != 0 {
		h.Flags |= datagram.HasImm
		h.Imm = p.Imm
	}
	return h
}

// A sender batches the datagrams of all of a port's routes.
type sender struct {
	engine *link.Engine

	mu     sync.Mutex // held from Begin to End
	closed bool

	buffers      *[batchLen][datagram.MaxLen]byte // made on first use
	buffersUsed  int
	reserved     []byte
	reservedPort uint16
	charged      *credit // for what is reserved; nil without flow control

	messages     [batchLen * maxTargets]message
	envelopes    [batchLen * maxTargets]envelope
	sockets      [batchLen * maxTargets]int
	sent, queued int

	stalled bool // the socket of the first unsent message is full, and is being watched
	waiters []link.Owner

	gate
}

func (s *sender) Begin() { s.mu.Lock() }

func (s *sender) End() {
	s.flush()
	s.mu.Unlock()
}

// Detach need only forget a waiter.
func (s *sender) Detach(owner link.Owner) {
	s.mu.Lock()
	defer s.mu.Unlock()
	isOwner := func(o link.Owner) bool { return o == owner }
	s.waiters, s.held = slices.DeleteFunc(s.waiters, isOwner), slices.DeleteFunc(s.held, isOwner)
}

// nextBuffer returns nil if the owner must wait to be resumed.
func (s *sender) nextBuffer(owner link.Owner) *[datagram.MaxLen]byte {
	if s.buffersUsed == batchLen {
		s.flush()
	}
	if s.stalled {
		if !slices.Contains(s.waiters, owner) {
			s.waiters = append(s.waiters, owner)
		}
		return nil
	}
	if s.buffers == nil {
		s.buffers = new([batchLen][datagram.MaxLen]byte)
	}
	return &s.buffers[s.buffersUsed]
}

func (s *sender) commit(targets []target) {
	if s.closed {
		return
	}
	for i := range targets {
		e := &s.envelopes[s.queued]
		e.peer = targets[i].peer
		e.peer.setPort(s.reservedPort)
		s.messages[s.queued], s.sockets[s.queued] = e.wrap(s.reserved), targets[i].fd
		s.queued++
	}
	s.buffersUsed++
}

// flush sends what is queued, as far as the sockets have room.
func (s *sender) flush() {
	for !s.stalled && s.sent < s.queued {
		fd, end := s.sockets[s.sent], s.sent+1
		for end < s.queued && s.sockets[end] == fd {
			end++
		}
		n, errno := transfer(unix.SYS_SENDMMSG, fd, s.messages[s.sent:end])
		s.sent += n
		if errno != 0 && (errno != unix.EAGAIN || !s.stall(fd)) {
			debug(s.engine, "dropped a datagram to send", &s.envelopes[s.sent].peer, errno)
			s.sent++
		}
	}
	if !s.stalled {
		s.sent, s.queued, s.buffersUsed = 0, 0, 0
	}
}

// stall reports whether resume will be called once the socket has room.
func (s *sender) stall(fd int) bool {
	s.stalled = !s.closed && s.engine.Writable.Watch(fd, s.resume) == nil
	return s.stalled
}

func (s *sender) retry() {
	if s.stalled {
		s.stalled = false
		s.engine.Writable.Ignore(s.sockets[s.sent])
		s.flush()
	}
}

func (s *sender) resume() {
	var waiters []link.Owner
	s.mu.Lock()
	if s.retry(); !s.stalled {
		waiters, s.waiters = s.waiters, nil
	}
	s.mu.Unlock()
	for _, owner := range waiters {
		owner.Resume()
	}
}

// close gives what is queued a last chance. Afterwards no socket is touched.
func (s *sender) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed, s.waiters, s.held = true, nil, nil
	s.timer.Stop()
	s.retry()
}

// debug allocates only if the message is wanted.
func debug(engine *link.Engine, message string, peer fmt.Stringer, cause error) {
	if engine.Log.Enabled(context.Background(), slog.LevelDebug) {
		engine.Log.Debug(message, "link", "udp", "peer", peer.String(), "cause", cause)
	}
}
