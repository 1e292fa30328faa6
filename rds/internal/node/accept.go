package node

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/sock"
)

// Handshakes under way. Beyond either, the oldest is ended.
const (
	maxCalls          = 2048
	maxCallsPerSource = 16
)

var (
	refusals = inspect.RDSCounters.New("conn_refused")
	knocks   = inspect.RDSCounters.New("conn_knock_received")
)

// A call is an accepted connection, until its handshake is over.
type call struct {
	raw    *net.TCPConn
	source netip.Addr
	serial uint64
	over   chan struct{}
}

type calls struct {
	mu      sync.Mutex
	pending []*call // oldest first
	serial  uint64
}

// cut makes the handshake end once it has read what has arrived.
func (c *call) cut() { _, _ = c.raw.CloseRead(), c.raw.CloseWrite() }

func (s *calls) add(raw *net.TCPConn, source netip.Addr) *call {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.serial++
	c := &call{raw, source, s.serial, make(chan struct{})}
	if same := s.before(c); len(same) >= maxCallsPerSource {
		same[len(same)-maxCallsPerSource].cut()
	} else if len(s.pending) >= maxCalls {
		s.pending[len(s.pending)-maxCalls].cut()
	}
	s.pending = append(s.pending, c)
	return c
}

// before returns the earlier calls from the same source. It needs mu.
func (s *calls) before(c *call) (earlier []*call) {
	for _, other := range s.pending {
		if other.source == c.source && other.serial < c.serial {
			earlier = append(earlier, other)
		}
	}
	return earlier
}

func (s *calls) remove(c *call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pending = slices.DeleteFunc(s.pending, func(other *call) bool { return other == c })
	close(c.over)
}

// awaitEarlier keeps Linux's connections in order, since each may hold data.
func (s *calls) awaitEarlier(c *call) {
	s.mu.Lock()
	earlier := s.before(c)
	s.mu.Unlock()
	for _, other := range earlier {
		other.cut()
		<-other.over
	}
}

func (h *host) accepted(raw *net.TCPConn) {
	n, source := h.node, sock.AddrPort(raw.RemoteAddr()).Addr()
	if source == n.addr || source.Zone() != "" || !n.Allows(source) && !n.isPath(source) {
		refusals.Add(1)
		n.log.Debug("connection refused", "from", source, "cause", "it is not allowed")
		_ = raw.SetLinger(0)
		raw.Close()
		return
	}
	c := h.calls.add(raw, source)
	h.accepting.Go(func() {
		defer h.calls.remove(c)
		switch err := h.answer(c); {
		case err == nil || h.ending.Err() != nil:
		case isAbandoned(err):
			n.log.Debug("the caller hung up", "from", source, "cause", err)
		default:
			refusals.Add(1)
			n.log.Warn("connection refused", "from", source, "cause", err)
		}
	})
}

// isAbandoned reports whether the other end hung up, as a dialler does that has found another way.
func isAbandoned(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

func (h *host) answer(c *call) error {
	n := h.node
	shake, err := n.greet(h.ending, c.raw, false)
	defer shake.close()
	// Linux knows only the node's own address, and knocks without a word.
	mayBeLinux := shake.Local.Addr() == n.addr && n.Allows(c.source)
	switch {
	case errors.Is(err, errHungUp):
		if mayBeLinux && n.addr.Less(c.source) {
			return n.knocked(c.source, nil)
		}
		return nil
	case err != nil:
		return err
	case shake.Linux && !mayBeLinux:
		return errors.New("it is not Weft, and so cannot use a path")
	case shake.Linux:
		h.calls.awaitEarlier(c)
	default:
		if err := shake.receive(); err != nil {
			return err
		}
	}
	if n.addr.Less(shake.Peer) {
		return n.knocked(shake.Peer, &shake.link)
	}
	if !shake.Linux && !shake.isCommitted() {
		return nil
	}
	p, err := n.lockPeer(shake.Peer)
	if err != nil {
		return err
	}
	defer p.mu.Unlock()
	if p.adoptedBy == h && c.serial < p.adopted {
		return nil // its dialler has moved on, and its frames are out of date
	}
	p.adoptedBy, p.adopted = h, c.serial
	return p.adopt(shake)
}

// knocked follows a call from a higher address, with its handshake if it got through one.
func (n *Node) knocked(addr netip.Addr, l *link) error {
	p, err := n.lockPeer(addr)
	if err != nil {
		return err
	}
	defer p.mu.Unlock()
	knocks.Add(1)
	now, on := clock.Now(), route{n.addr, addr}
	if l != nil {
		on = routeOf(&l.Link)
	}
	switch c := p.conn; {
	case c == nil || c.cause != nil:
		p.knockedOn = on
	case l != nil && !l.Linux && l.id == c.id:
		p.knockedOn, c.doubtedUntil = on, now+wishTime
	default:
		// The peer knows nothing of our connection, or did not when it called. Test it.
		p.session.Heartbeat()
		p.checkAt = min(p.checkAt, now+c.healthEvery())
	}
	p.redialUntil, p.wishedUntil = max(p.redialUntil, now+redialAfterKnock), now+wishTime
	p.start()
	p.settle()
	return nil
}
