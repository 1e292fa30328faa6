package node

import (
	"encoding/binary"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/relay"
)

const (
	proxyLimit = 4 << 20

	// What Linux sends to a port whose process has yet to attach is kept for this long.
	orphanLife = 30 * time.Second
)

// A guestPort is a port of another process. Datagrams from Linux wait in its proxy until
// the process can take them, so that its congestion reaches Linux as the host's own does.
type guestPort struct {
	number    uint16
	owner     atomic.Pointer[guest] // nil until it has attached
	congested atomic.Bool
	proxy     *inbox.Inbox
}

// addPort needs Node.mu.
func (h *host) addPort(number uint16) *guestPort {
	p := &guestPort{number: number}
	p.proxy = inbox.New(proxyLimit, func() { h.node.PortChanged(number) })
	p.proxy.OnArrival = func() { h.proxies.add(p) }
	h.ports[number] = p
	h.hasGuestPorts.Store(true)
	return p
}

func (h *host) port(number uint16) *guestPort {
	h.node.mu.Lock()
	defer h.node.mu.Unlock()
	return h.ports[number]
}

func (h *host) ownerOf(number uint16) *guest {
	if p := h.port(number); p != nil {
		return p.owner.Load()
	}
	return nil
}

func (h *host) portsOf(g *guest) (numbers []uint16) {
	h.node.mu.Lock()
	defer h.node.mu.Unlock()
	for number, p := range h.ports {
		if p.owner.Load() == g {
			numbers = append(numbers, number)
		}
	}
	return numbers
}

// assign gives a port to the guest that has shown that it holds it.
func (h *host) assign(number uint16, g *guest) {
	if earlier := h.ownerOf(number); earlier != nil && earlier != g {
		h.revoke(number, earlier)
	}
	h.node.mu.Lock()
	defer h.node.mu.Unlock()
	p := h.ports[number]
	if _, ours := h.node.ports[number]; ours {
		return // the guest has let go of it since
	} else if p == nil {
		p = h.addPort(number)
	}
	p.owner.Store(g)
	h.proxies.wake()
}

// revoke takes a port from a guest, or from whoever has it if that is nil.
func (h *host) revoke(number uint16, from *guest) {
	h.remove(number, func(p *guestPort) bool { return from == nil || p.owner.Load() == from })
}

func (h *host) remove(number uint16, match func(*guestPort) bool) {
	n := h.node
	n.mu.Lock()
	p := h.ports[number]
	if p == nil || !match(p) {
		n.mu.Unlock()
		return
	}
	delete(h.ports, number)
	h.hasGuestPorts.Store(len(h.ports) > 0)
	n.mu.Unlock()
	p.proxy.Mu.Lock()
	p.proxy.Close()
	p.proxy.Mu.Unlock()
	h.proxies.wake()
	n.eachPeer(func(peer *peer) { peer.session.PortLost(number) })
}

func (h *host) setCongested(number uint16, g *guest, congested bool) {
	if p := h.port(number); p != nil && p.owner.Load() == g {
		p.congested.Store(congested)
		h.proxies.wake()
	}
}

// proxyFor returns nil unless another process holds the port. Linux sends nothing
// again, so it must not be turned away while that process is still attaching.
func (h *host) proxyFor(number uint16) *inbox.Inbox {
	if p := h.port(number); p != nil {
		return p.proxy
	}
	if !h.node.boundElsewhere(number) {
		return nil
	}
	h.node.mu.Lock()
	defer h.node.mu.Unlock()
	p := h.ports[number]
	if p == nil {
		p = h.addPort(number)
		time.AfterFunc(orphanLife, func() {
			h.remove(number, func(now *guestPort) bool { return now == p && p.owner.Load() == nil })
		})
	}
	return p.proxy
}

// proxies are those that hold datagrams.
type proxies struct {
	mu      sync.Mutex // taken after Inbox.Mu and Node.mu
	waiting map[*guestPort]struct{}
	count   atomic.Int32
	ready   chan struct{}
	buffer  []byte // of the one goroutine that feeds
}

func (s *proxies) init() { s.waiting, s.ready = map[*guestPort]struct{}{}, make(chan struct{}, 1) }

func (s *proxies) isWaiting() bool { return s.count.Load() > 0 }

func (s *proxies) wake() {
	if s.isWaiting() {
		spin.Signal(s.ready)
	}
}

func (s *proxies) add(p *guestPort) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiting[p] = struct{}{}
	s.count.Store(int32(len(s.waiting)))
	s.wake()
}

// feedGuests moves datagrams from the proxies to their owners, until the term ends.
func (h *host) feedGuests() {
	for {
		select {
		case <-h.proxies.ready:
			h.proxies.feed(false)
		case <-h.ending.Done():
			return
		}
	}
}

// feed reports whether it has emptied them all. If it is the last, congestion is no bar.
func (s *proxies) feed(last bool) (done bool) {
	s.mu.Lock()
	waiting := slices.Collect(maps.Keys(s.waiting))
	s.mu.Unlock()
	for _, p := range waiting {
		s.feedPort(p, last)
	}
	return !s.isWaiting()
}

func (s *proxies) feedPort(p *guestPort, last bool) {
	if s.buffer == nil {
		s.buffer = make([]byte, wire.MaxPayload)
	}
	p.proxy.Mu.Lock()
	defer p.proxy.Mu.Unlock()
	g := p.owner.Load()
	for g != nil && !p.proxy.Empty() && (last || !p.congested.Load() && g.pipe.Backlog() == 0) {
		m := [1]inbox.Message{{Buf: s.buffer}}
		p.proxy.Take(m[:])
		header, _ := m[0].Addr.AppendBinary(binary.LittleEndian.AppendUint32(nil, uint32(m[0].N))) // cannot fail
		g.pipe.Send(relay.Datagram, uint32(p.number), header)
		g.pipe.Send(relay.Body, uint32(p.number), s.buffer[:m[0].N])
	}
	if p.proxy.Empty() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.waiting, p)
		s.count.Store(int32(len(s.waiting)))
	}
}
