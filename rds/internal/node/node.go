// Package node carries the RDS traffic between one local address and other
// hosts: it owns the address's TCP port, and keeps one connection per peer
// address for all of this process's sockets. The protocol is package session's;
// this package adds sockets, goroutines and time.
//
// Locks are taken in this order: conn.readMu, peer.mu, Inbox.Mu, Node.mu.
package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/poller"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/local"
)

// MaxPeers bounds the addresses that a node is in touch with at once.
const MaxPeers = 1 << 14

// A process that finds the TCP port taken tries again this often.
const hostRetry = time.Second

// ErrTaken means that this process cannot reach other hosts from an address.
var ErrTaken = errors.New("another process hosts this address's node")

var errTooManyPeers = fmt.Errorf("this address is already in touch with %d others: %w", MaxPeers, syscall.ENOSPC)

var registry struct {
	sync.Mutex
	nodes map[netip.Addr]*Node
}

// A Node is this process's share of one address.
type Node struct {
	addr  netip.Addr
	log   *slog.Logger
	users int // guarded by registry

	closing    context.Context
	stop       context.CancelFunc
	goroutines sync.WaitGroup

	hostMu   sync.Mutex
	stopHost func() // nil until this process owns the TCP port
	readable *poller.Poller
	writable *poller.Poller
	polling  polling
	deferred atomic.Pointer[peer] // see PushDeferred

	mu           sync.Mutex
	inboxes      map[uint16]*inbox.Inbox
	peers        map[netip.Addr]*peer
	changedPorts map[uint16]struct{}
	portChanges  chan struct{}
}

// Acquire returns the node of a local address, which lives until the matching
// Release. It hosts the address at once if no other process does, or else as
// soon as that one has gone.
func Acquire(addr netip.Addr, log *slog.Logger) (*Node, error) {
	registry.Lock()
	defer registry.Unlock()
	n := registry.nodes[addr]
	if n == nil {
		readable, err := poller.New(poller.Readable)
		if err != nil {
			return nil, err
		}
		n = &Node{
			readable: readable, addr: addr, log: log.With("node", addr),
			inboxes: map[uint16]*inbox.Inbox{}, peers: map[netip.Addr]*peer{},
			changedPorts: map[uint16]struct{}{}, portChanges: make(chan struct{}, 1),
		}
		n.polling.review = clock.StoppedTimer(n.polling.reviewClaims)
		n.closing, n.stop = context.WithCancel(context.Background())
		if registry.nodes == nil {
			registry.nodes = map[netip.Addr]*Node{}
		}
		registry.nodes[addr] = n
		n.goroutines.Go(n.run)
	}
	n.users++
	_ = n.Host() // sockets work on this host without it, and are told when they need more
	return n, nil
}

// Release undoes Acquire. The last one closes the connections in good order.
func (n *Node) Release() {
	registry.Lock()
	n.users--
	last := n.users == 0
	if last {
		delete(registry.nodes, n.addr)
		n.hostMu.Lock()
		n.stop()
		if n.stopHost != nil {
			n.stopHost()
		}
		n.hostMu.Unlock()
	}
	registry.Unlock()
	if !last {
		return
	}
	n.goroutines.Wait()
	n.readable.Close()
	if n.stopHost != nil {
		n.writable.Close()
	}
}

// Addr returns the node's address.
func (n *Node) Addr() netip.Addr { return n.addr }

// Poller watches the node's connections. The address's sockets have it watch their
// doorbells too, so that a reader can wait for both at once.
func (n *Node) Poller() *poller.Poller { return n.readable }

// Host makes sure that this process owns the address's TCP port.
func (n *Node) Host() error {
	n.hostMu.Lock()
	defer n.hostMu.Unlock()
	if n.stopHost != nil || n.closing.Err() != nil {
		return nil
	}
	endpoint := netip.AddrPortFrom(n.addr, wire.Port)
	listener, err := sock.Listen(endpoint)
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("%w (TCP %v is in use, by Weft or the kernel's rds_tcp); "+
			"bind to another address, or send from that process", ErrTaken, endpoint)
	} else if err != nil {
		return err
	}
	if n.writable, err = poller.New(poller.Writable); err != nil {
		listener.Close()
		return err
	}
	stopPings := local.AnswerPings(n.addr)
	n.stopHost = func() {
		stopPings()
		listener.Close()
	}
	n.goroutines.Go(func() { sock.Serve(listener.Accept, n.accepted) })
	n.log.Debug("hosting the address")
	return nil
}

// run waits for the TCP port, and then tells the peers about congestion.
func (n *Node) run() {
	for n.Host() != nil {
		select {
		case <-time.After(hostRetry):
		case <-n.closing.Done():
		}
	}
	for {
		select {
		case <-n.closing.Done():
			return
		case <-n.portChanges:
		}
		n.mu.Lock()
		ports := slices.Collect(maps.Keys(n.changedPorts))
		clear(n.changedPorts)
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

// Bind lets other hosts reach in. The caller owns the port.
func (n *Node) Bind(port uint16, in *inbox.Inbox) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.inboxes[port] = in
}

// Unbind undoes Bind for an inbox that has been closed, and tells its senders.
func (n *Node) Unbind(port uint16) {
	n.mu.Lock()
	delete(n.inboxes, port)
	n.mu.Unlock()
	n.eachPeer(func(p *peer) { p.session.PortClosed(port) })
}

// PortChanged says that port became congested or cleared. Any lock but the node's may be held.
func (n *Node) PortChanged(port uint16) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.peers) > 0 {
		n.changedPorts[port] = struct{}{}
		spin.Signal(n.portChanges)
	}
}

// Inbox implements [session.Host].
func (n *Node) Inbox(port uint16) *inbox.Inbox {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.inboxes[port]
}

// BoundElsewhere implements [session.Host].
func (n *Node) BoundElsewhere(port uint16) bool {
	return local.BoundElsewhere(netip.AddrPortFrom(n.addr, port))
}

// MarkCongested implements [session.Host].
func (n *Node) MarkCongested(m *wire.CongestionMap) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for port, in := range n.inboxes {
		if in.Congested() {
			m.Set(port)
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

// evictIdlePeers forgets the peers that have no connection and want none. They
// are otherwise kept for good, since each may come back and resume its flows.
func (n *Node) evictIdlePeers() (evicted bool) {
	n.eachPeer(func(p *peer) {
		if !p.running && !p.evicted && !p.session.WantsConnection() {
			p.evicted, evicted = true, true
			n.mu.Lock()
			delete(n.peers, p.addr)
			n.mu.Unlock()
		}
	})
	return evicted
}

// Connections describes the peers of all of this process's nodes.
func Connections() []inspect.Connection {
	registry.Lock()
	nodes := slices.Collect(maps.Values(registry.nodes))
	registry.Unlock()
	var all []inspect.Connection
	for _, n := range nodes {
		n.eachPeer(func(p *peer) { all = append(all, p.describe()) })
	}
	slices.SortFunc(all, func(a, b inspect.Connection) int { return a.Remote.Compare(b.Remote) })
	return all
}
