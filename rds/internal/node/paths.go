package node

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"slices"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/relay"
)

// knownPaths has what Weft peers have said of their further addresses, where they or this
// node have any. Every process of the address keeps it, since any may have to reconnect
// while the first path is down. It is guarded by Node.mu.
type knownPaths struct {
	pathsOf map[netip.Addr][]netip.Addr
	namedBy map[netip.Addr]int // how many peers
}

// learnPaths takes a peer's word, and passes it on.
func (n *Node) learnPaths(peer netip.Addr, paths []netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.setPaths(peer, paths)
}

// setPaths needs mu.
func (n *Node) setPaths(peer netip.Addr, paths []netip.Addr) {
	own := n.terms.Load().Paths
	paths = slices.DeleteFunc(paths[:min(len(paths), wire.MaxPaths)], func(path netip.Addr) bool {
		return path.Is4() != peer.Is4() || path == peer || path == n.addr || slices.Contains(own, path) ||
			!path.IsGlobalUnicast() && (!path.IsLoopback() || !peer.IsLoopback())
	})
	old, known := n.pathsOf[peer]
	if slices.Equal(old, paths) && (known || len(own) == 0) {
		return
	}
	if n.pathsOf == nil {
		n.pathsOf, n.namedBy = map[netip.Addr][]netip.Addr{}, map[netip.Addr]int{}
	}
	n.forgetPaths(peer)
	for other := range n.pathsOf {
		if len(n.pathsOf) < MaxPeers {
			break
		}
		n.forgetPaths(other)
	}
	n.pathsOf[peer] = paths
	for _, path := range paths {
		n.namedBy[path]++
	}
	if h := n.host.Load(); h != nil {
		for g := range h.guests {
			g.pipe.SendValue(relay.Paths, 0, relay.PeerPaths{Peer: peer, Paths: paths})
		}
	}
}

func (k *knownPaths) forgetPaths(peer netip.Addr) {
	for _, path := range k.pathsOf[peer] {
		if k.namedBy[path]--; k.namedBy[path] == 0 {
			delete(k.namedBy, path)
		}
	}
	delete(k.pathsOf, peer)
}

func (k *knownPaths) tellPaths(pipe *relay.Pipe) {
	for peer, paths := range k.pathsOf {
		pipe.SendValue(relay.Paths, 0, relay.PeerPaths{Peer: peer, Paths: paths})
	}
}

func (n *Node) isPath(addr netip.Addr) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.namedBy[addr] > 0
}

func (n *Node) isPathOf(peer, addr netip.Addr) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Contains(n.pathsOf[peer], addr)
}

// A route is the two ends of a path.
type route struct{ local, remote netip.Addr }

func routeOf(l *relay.Link) route { return route{l.Local.Addr(), l.Remote.Addr()} }

// routesTo returns the ways to a peer, best first.
func (n *Node) routesTo(peer netip.Addr) []route {
	n.mu.Lock()
	defer n.mu.Unlock()
	theirs, isWeft := n.pathsOf[peer]
	if !isWeft {
		return []route{{n.addr, peer}}
	}
	return pair(append([]netip.Addr{n.addr}, n.terms.Load().Paths...), append([]netip.Addr{peer}, theirs...))
}

// pair joins the two nodes' own addresses, and then each further one to the other
// node's that is most likely on its network.
func pair(ours, theirs []netip.Addr) []route {
	routes := []route{{ours[0], theirs[0]}}
	add := func(r route) {
		if !slices.Contains(routes, r) {
			routes = append(routes, r)
		}
	}
	for i := 1; i < max(len(ours), len(theirs)); i++ {
		if i < len(ours) {
			add(route{ours[i], nearest(ours[i], theirs, i)})
		}
		if i < len(theirs) {
			add(route{nearest(theirs[i], ours, i), theirs[i]})
		}
	}
	return routes
}

// nearest returns the candidate with the longest prefix in common. In a tie, it prefers the one at a position.
func nearest(addr netip.Addr, candidates []netip.Addr, position int) netip.Addr {
	best := candidates[min(position, len(candidates)-1)]
	for _, candidate := range candidates {
		if commonBits(addr, candidate) > commonBits(addr, best) {
			best = candidate
		}
	}
	return best
}

func commonBits(a, b netip.Addr) int {
	x, y, be := a.As16(), b.As16(), binary.BigEndian
	if high := be.Uint64(x[:]) ^ be.Uint64(y[:]); high != 0 {
		return bits.LeadingZeros64(high)
	}
	return 64 + bits.LeadingZeros64(be.Uint64(x[8:])^be.Uint64(y[8:]))
}
