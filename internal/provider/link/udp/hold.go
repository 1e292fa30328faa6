package udp

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/wire/datagram"
)

// maxReceivers bounds a sender's credits. Receivers beyond it get no flow control.
const maxReceivers = 4096

// A gate holds the owners that have no credit. The sender's lock guards it.
type gate struct {
	credits map[netip.AddrPort]*credit
	sweptAt time.Duration
	held    []link.Owner
	timer   *time.Timer // runs only while some are held
	prober  controlWriter
}

// creditFor returns nil if there is no room for another receiver.
func (g *gate) creditFor(receiver netip.AddrPort, now time.Duration) *credit {
	c := g.credits[receiver]
	if c != nil {
		return c
	}
	if now-g.sweptAt >= lease {
		g.sweptAt = now
		maps.DeleteFunc(g.credits, func(_ netip.AddrPort, c *credit) bool { return c.lapsed(now) })
	}
	if len(g.credits) < maxReceivers {
		c = new(credit)
		g.credits[receiver] = c
	}
	return c
}

// admit reports whether the reserved datagram may go to a unicast target. If not, the owner is resumed later.
func (s *sender) admit(owner link.Owner, to *target) bool {
	now := clock.Now()
	s.charged = s.creditFor(netip.AddrPortFrom(to.peer.addrPort().Addr(), s.reservedPort), now)
	if s.charged == nil || s.charged.admits(datagram.Cost(len(s.reserved)), now) {
		return true
	}
	s.probeIfDue(to)
	if len(s.held) == 0 {
		s.timer.Reset(probeEvery)
	}
	if !slices.Contains(s.held, owner) {
		s.held = append(s.held, owner)
	}
	return false
}

func (s *sender) probeIfDue(to *target) {
	if !s.charged.probeDue() {
		return
	}
	if s.flush(); !s.stalled { // a probe must not overtake what it counts
		peer := to.peer
		peer.setPort(s.reservedPort)
		s.prober.write(to.fd, &peer, s.charged.probe())
	}
}

// granted reports whether the caller should call release.
func (s *sender) granted(receiver netip.AddrPort, grant datagram.Control) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.credits[receiver]
	return c != nil && c.accept(grant) && len(s.held) > 0
}

// release lets the held owners try again. The caller holds no owner's lock.
func (s *sender) release() {
	s.mu.Lock()
	held := s.held
	s.held = nil
	s.timer.Stop()
	s.mu.Unlock()
	// The first may use all the credit, so they take turns at being first.
	for i := range held {
		held[(i+1)%len(held)].Resume()
	}
}

// A controlWriter sends probes or grants. One that fails is as if lost on the way.
type controlWriter struct {
	buffer   [datagram.ControlLen]byte
	envelope envelope
	message  [1]message
}

func (w *controlWriter) write(fd int, to *sockaddr, c datagram.Control) {
	w.envelope.peer = *to
	w.message[0] = w.envelope.wrap(c.Append(w.buffer[:0]))
	_, _ = transfer(unix.SYS_SENDMMSG, fd, w.message[:])
}
