package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/poller"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/relay"
	"github.com/weft-rdma/weft/rds/internal/secure"
)

// A socket waits this long for a host that is stopped, and then goes on without it for now.
const joinPatience = 2 * time.Second

var registry struct {
	joining sync.Mutex // held throughout Acquire, and taken first
	sync.Mutex
	nodes map[netip.Addr]*Node
}

// Settings are what a socket or a standalone node asks of its address's node.
type Settings struct {
	Paths       []netip.Addr
	Allow       []netip.Prefix // sorted
	TLS         *secure.Identity
	MissingPath error // why one of Paths is no use just now
	Standalone  bool
	Log         *slog.Logger
}

func (s Settings) terms() relay.Terms {
	return relay.Terms{Paths: s.Paths, Allow: s.Allow, Authorities: s.TLS.Fingerprint(), Lent: s.Standalone}
}

// Acquire returns the node of a local address, which lives until the matching Release.
// It hosts the address, or attaches to the process that does, or keeps trying.
func Acquire(addr netip.Addr, s Settings) (*Node, error) {
	registry.joining.Lock()
	defer registry.joining.Unlock()
	// It is a mistake, unless the node has that path from when it did work.
	if s.MissingPath != nil && !slices.Equal(runningPaths(addr), s.Paths) {
		return nil, s.MissingPath
	}
	registry.Lock()
	n := registry.nodes[addr]
	if n != nil {
		n.users++
	}
	registry.Unlock()

	var err error
	if n != nil {
		err = n.admit(s)
	} else if n, err = start(addr, s); err != nil {
		return nil, err
	}
	if err == nil {
		err = n.awaitPart(s.Standalone)
	}
	if err != nil {
		n.Release(s.Standalone)
		return nil, err
	}
	if s.Standalone {
		n.lend()
	}
	return n, nil
}

func start(addr netip.Addr, s Settings) (*Node, error) {
	asked := s.terms()
	terms := asked
	terms.Incarnation = cmp.Or(relay.Recall(addr), rand.Uint64()|1)
	if s.Standalone {
		if err := askToYield(addr, &terms); err != nil {
			return nil, err
		}
	}
	readable, err := poller.New(poller.Readable)
	if err != nil {
		return nil, err
	}
	n := &Node{
		readable: readable, addr: addr, log: s.Log.With("node", addr), users: 1,
		ports: map[uint16]*inbox.Inbox{}, peers: map[netip.Addr]*peer{}, watchers: map[*watcher]struct{}{},
		changedPorts: map[uint16]struct{}{}, portChanges: make(chan struct{}, 1),
		candidacy: candidacy{asked: asked, changed: make(chan struct{})},
	}
	if s.Standalone {
		n.standalones = 1
	}
	n.terms.Store(&terms)
	n.identity.Store(s.TLS)
	n.polling.review = clock.StoppedTimer(n.polling.reviewClaims)
	n.closing, n.stop = context.WithCancel(context.Background())
	registry.Lock()
	defer registry.Unlock()
	if registry.nodes == nil {
		registry.nodes = map[netip.Addr]*Node{}
	}
	registry.nodes[addr] = n
	n.goroutines.Go(n.takePart)
	n.goroutines.Go(n.announceCongestion)
	return n, nil
}

// admit checks a further user's settings against those that the node runs with.
func (n *Node) admit(s Settings) error {
	asked := s.terms()
	n.mu.Lock()
	terms, identity := *n.terms.Load(), n.identity.Load()
	err := terms.Accept(asked)
	if err == nil && s.TLS != nil && identity != nil && !identity.Same(s.TLS) {
		err = fmt.Errorf("%w: its TLS checks peers differently; give every socket the same *tls.Config", relay.ErrSettings)
	}
	if s.Standalone {
		n.standalones++
	}
	if err == nil {
		n.asked.Add(asked)
	}
	n.mu.Unlock()
	switch {
	case err != nil:
		return err
	case s.TLS != nil && n.identity.CompareAndSwap(nil, s.TLS):
		n.eachPeer((*peer).reverify)
	}
	if s.Standalone {
		return n.becomeStandalone(terms)
	}
	return nil
}

func (n *Node) becomeStandalone(terms relay.Terms) error {
	if !n.hasCertificate() {
		return fmt.Errorf("%w: its TLS is on, and this one's is off; make them the same", relay.ErrSettings)
	}
	if terms.Lent = true; n.host.Load() == nil {
		return askToYield(n.addr, &terms)
	}
	return nil
}

// lend follows the start of a standalone node.
func (n *Node) lend() {
	n.mu.Lock()
	defer n.mu.Unlock()
	terms := *n.terms.Load()
	terms.Lent = true
	n.terms.Store(&terms)
}

// awaitPart waits until the process has its part in the node, or knows why not.
func (n *Node) awaitPart(mustHost bool) error {
	if n.gaveUpJoining && !mustHost {
		return nil
	}
	patience := time.NewTimer(joinPatience)
	defer patience.Stop()
	for {
		n.mu.Lock()
		hosting, attached, obstacle, changed := n.host.Load() != nil, n.uplink.Load() != nil, n.obstacle, n.changed
		n.mu.Unlock()
		switch {
		case hosting || attached && !mustHost:
			return nil
		case (errors.Is(obstacle, ErrTaken) || errors.Is(obstacle, errNoCertificate)) && !mustHost:
			return nil // sockets work on this host without a node, and are told when they need more
		case obstacle != nil && !isPassing(obstacle):
			return obstacle
		}
		select {
		case <-changed:
			continue
		case <-patience.C:
		}
		if mustHost {
			return fmt.Errorf("%w, and has not given way", ErrTaken)
		}
		n.gaveUpJoining = true
		return nil
	}
}

// Release undoes Acquire. The last one closes the connections in good order.
func (n *Node) Release(standalone bool) {
	registry.Lock()
	n.users--
	last := n.users == 0
	if last {
		delete(registry.nodes, n.addr)
	}
	registry.Unlock()
	if standalone {
		n.mu.Lock()
		n.standalones--
		n.mu.Unlock()
	}
	if last {
		n.stop()
		n.goroutines.Wait()
		n.eachPeer(func(p *peer) { p.timer.Stop() })
		n.readable.Close()
	}
}
