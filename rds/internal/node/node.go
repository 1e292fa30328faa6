// Package node carries the RDS traffic between one local address and other hosts.
// The protocol is package session's; this package adds sockets, goroutines and time.
//
// Of the processes that use an address, one is its host (election.go). That one owns
// the TCP port and keeps a connection per peer address (host.go, search.go), which
// the others, its guests, share through a pipe each (guest.go, uplink.go). Every
// process has a session of its own for each peer, so any can become the host.
//
// Locks are taken in this order: source.readMu, peer.mu, Inbox.Mu, Node.mu.
package node

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/poller"
	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/local"
	"github.com/weft-rdma/weft/rds/internal/relay"
	"github.com/weft-rdma/weft/rds/internal/secure"
)

// MaxPeers bounds the addresses that a node is in touch with at once.
const MaxPeers = 1 << 14

var errTooManyPeers = fmt.Errorf("this address is already in touch with %d others: %w", MaxPeers, syscall.ENOSPC)

// A Node is this process's share of one address.
type Node struct {
	addr  netip.Addr
	log   *slog.Logger
	users int // guarded by registry

	stopMemory    func() // for takePart alone
	gaveUpJoining bool   // so later sockets need not wait either; guarded by registry.joining

	closing    context.Context
	stop       context.CancelFunc
	goroutines sync.WaitGroup

	readable *poller.Poller
	polling  polling
	deferred atomic.Pointer[peer] // see PushDeferred

	terms    atomic.Pointer[relay.Terms]
	identity atomic.Pointer[secure.Identity]

	// At most one of the two is set. They change under mu.
	host   atomic.Pointer[host]
	uplink atomic.Pointer[uplink]

	mu           sync.Mutex
	ports        map[uint16]*inbox.Inbox // nil for a socket that is closing, and still sends
	peers        map[netip.Addr]*peer
	changedPorts map[uint16]struct{}
	portChanges  chan struct{}
	watchers     map[*watcher]struct{}
	knownPaths
	candidacy
}

// Addr returns the node's address.
func (n *Node) Addr() netip.Addr { return n.addr }

// Poller watches the node's connections. The address's sockets have it watch their
// doorbells too, so that a reader can wait for both at once.
func (n *Node) Poller() *poller.Poller { return n.readable }

// Allows reports whether the address's sockets may talk to those of another.
func (n *Node) Allows(peer netip.Addr) bool { return peer == n.addr || n.terms.Load().Allows(peer) }

// announceCongestion tells the peers and the host, for as long as the node lives.
func (n *Node) announceCongestion() {
	for {
		select {
		case <-n.closing.Done():
			return
		case <-n.portChanges:
		}
		n.mu.Lock()
		ports := slices.Collect(maps.Keys(n.changedPorts))
		clear(n.changedPorts)
		if u := n.uplink.Load(); u != nil {
			for _, port := range ports {
				u.tellCongestion(port, n.ports[port])
			}
		}
		n.mu.Unlock()
		n.eachPeer(func(p *peer) {
			for _, port := range ports {
				p.session.PortChanged(port)
			}
		})
	}
}

// eachPeer calls f with each peer's lock held, and sends what it produces.
func (n *Node) eachPeer(f func(*peer)) {
	n.mu.Lock()
	peers := slices.Collect(maps.Values(n.peers))
	n.mu.Unlock()
	for _, p := range peers {
		p.mu.Lock()
		f(p)
		p.settle()
		p.mu.Unlock()
	}
}

// Bind lets other hosts reach in. The caller owns the port, until after Forget.
func (n *Node) Bind(port uint16, in *inbox.Inbox) {
	if h := n.host.Load(); h != nil {
		h.revoke(port, nil) // its last owner may not have been heard to go yet
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.ports[port] = in
	if u := n.uplink.Load(); u != nil {
		u.bind(port, in)
	}
}

// Unbind stops receiving into an inbox that has been closed, and tells its senders.
func (n *Node) Unbind(port uint16) {
	n.mu.Lock()
	n.ports[port] = nil
	n.mu.Unlock()
	n.eachPeer(func(p *peer) { p.session.PortClosed(port) })
}

// Forget follows Unbind, once the port's flows have ended.
func (n *Node) Forget(port uint16) {
	if n.uplink.Load() != nil {
		n.awaitOutput() // the host takes nothing more from the port afterwards
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.ports, port)
	if u := n.uplink.Load(); u != nil {
		u.pipe.Send(relay.Unbind, uint32(port))
	}
}

// PortChanged says that port became congested or cleared. Any lock but the node's may be held.
func (n *Node) PortChanged(port uint16) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.peers) > 0 || n.uplink.Load() != nil {
		n.changedPorts[port] = struct{}{}
		spin.Signal(n.portChanges)
	}
}

func (n *Node) inbox(port uint16) *inbox.Inbox {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.ports[port]
}

func (n *Node) boundElsewhere(port uint16) bool {
	return local.BoundElsewhere(netip.AddrPortFrom(n.addr, port))
}

func (n *Node) markCongested(m *wire.CongestionMap) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for port, in := range n.ports {
		if in != nil && in.Congested() {
			m.Set(port)
		}
	}
	if h := n.host.Load(); h != nil {
		for port, p := range h.ports {
			if p.proxy.Congested() {
				m.Set(port)
			}
		}
	}
}

// lockPeer returns the peer at addr with its lock held, making it if need be.
func (n *Node) lockPeer(addr netip.Addr) (*peer, error) {
	for {
		n.mu.Lock()
		p := n.peers[addr]
		if p == nil && len(n.peers) < MaxPeers {
			p = newPeer(n, addr)
			n.peers[addr] = p
		}
		n.mu.Unlock()
		if p == nil {
			if !n.evictIdlePeers() {
				return nil, errTooManyPeers
			}
			continue
		}
		if p.mu.Lock(); !p.evicted {
			return p, nil
		}
		p.mu.Unlock()
	}
}

// lockPeerToSend is lockPeer for a caller that is about to send.
func (n *Node) lockPeerToSend(addr netip.Addr) (*peer, error) {
	if err := n.taken(); err != nil {
		return nil, err
	}
	return n.lockPeer(addr)
}

// evictIdlePeers forgets the peers that have no connection and want none. They
// are otherwise kept for good, since each may come back and resume its flows.
func (n *Node) evictIdlePeers() (evicted bool) {
	n.eachPeer(func(p *peer) {
		if !p.running && !p.seeking && !p.evicted && !p.session.WantsConnection() {
			p.evicted, evicted = true, true
			n.mu.Lock()
			delete(n.peers, p.addr)
			n.mu.Unlock()
		}
	})
	return evicted
}

// Describe tells of all of this process's nodes, and their peers.
func Describe() (described []inspect.Node, connections []inspect.Connection) {
	registry.Lock()
	nodes := slices.Collect(maps.Values(registry.nodes))
	registry.Unlock()
	for _, n := range nodes {
		described = append(described, n.describe())
		n.eachPeer(func(p *peer) { connections = append(connections, p.describe()) })
	}
	slices.SortFunc(described, func(a, b inspect.Node) int { return a.Addr.Compare(b.Addr) })
	slices.SortFunc(connections, func(a, b inspect.Connection) int {
		return cmp.Or(a.Peer.Compare(b.Peer), a.Local.Compare(b.Local))
	})
	return described, connections
}

func (n *Node) describe() inspect.Node {
	n.mu.Lock()
	defer n.mu.Unlock()
	terms := n.terms.Load()
	d := inspect.Node{Addr: n.addr, Role: "waiting", Paths: terms.Paths, Allow: terms.Allow, TLS: terms.HasTLS()}
	if h := n.host.Load(); h != nil {
		d.Role, d.Guests = "host", len(h.guests)
	} else if n.uplink.Load() != nil {
		d.Role = "attached"
	}
	return d
}
