package node

import (
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/rds/internal/inbox"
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
