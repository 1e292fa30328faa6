package relay

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
)

// ErrSettings means that a socket asks for other settings than its address's node has.
var ErrSettings = errors.New("the address's node runs with other settings")

// Terms are the settings that all the processes of an address share.
type Terms struct {
	Paths       []netip.Addr
	Allow       []netip.Prefix // sorted
	Authorities [32]byte       // a digest of those that TLS trusts; zero for no TLS

	Lent        bool // they come from a standalone node, so a socket may leave any of them unset
	Standalone  bool // the host that offers them is one
	Incarnation uint64
}

// HasTLS reports whether the node uses it.
func (t *Terms) HasTLS() bool { return t.Authorities != [32]byte{} }

// Allows reports whether a peer is within Allow.
func (t *Terms) Allows(peer netip.Addr) bool {
	return len(t.Allow) == 0 || slices.ContainsFunc(t.Allow, func(p netip.Prefix) bool { return p.Contains(peer) })
}

// Accept fails unless a node that runs on t gives a socket just what it asked for.
func (t *Terms) Accept(asked Terms) error {
	differ := func(what string, theirs, ours any) error {
		return fmt.Errorf("%w: its %s is %v, and this one's is %v; make them the same", ErrSettings, what, theirs, ours)
	}
	switch {
	case !slices.Equal(t.Paths, asked.Paths) && (len(asked.Paths) > 0 || !t.Lent):
		return differ("list of paths", t.Paths, asked.Paths)
	case !slices.Equal(t.Allow, asked.Allow) && (len(asked.Allow) > 0 || !t.Lent):
		return differ("list of allowed peers", t.Allow, asked.Allow)
	case t.Authorities == asked.Authorities || !asked.HasTLS() && t.Lent:
		return nil
	case t.HasTLS() && asked.HasTLS():
		return fmt.Errorf("%w: its TLS trusts other authorities; make them the same", ErrSettings)
	case t.HasTLS():
		return differ("TLS", "on", "off")
	}
	return differ("TLS", "off", "on")
}

// Add takes in what another socket of the same process has asked for, and been accepted with.
func (t *Terms) Add(asked Terms) {
	if len(asked.Paths) > 0 {
		t.Paths = asked.Paths
	}
	if len(asked.Allow) > 0 {
		t.Allow = asked.Allow
	}
	if asked.HasTLS() {
		t.Authorities = asked.Authorities
	}
}
