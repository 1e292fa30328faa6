package rds

import (
	"net"
	"net/netip"
	"strings"
	"sync/atomic"

	"github.com/weft-rdma/weft/rds/internal/node"
)

// A Node keeps an IP address up with no socket bound: it owns the address's TCP
// port and answers pings. Sockets need no Node, since the first process to bind
// an address hosts it anyway.
type Node struct {
	node   *node.Node
	closed atomic.Bool
}

// ListenNode hosts one address of this machine, given without a port. It fails
// with [ErrNodeTaken] if another process does.
func (cfg Config) ListenNode(host string) (*Node, error) {
	ip, err := resolveHost(strings.TrimSpace(host))
	if err == nil {
		cfg, err = cfg.prepare(ip)
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	n, err := node.Acquire(ip, cfg.Logger)
	if err == nil {
		if err = n.Host(); err != nil {
			n.Release()
		}
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Addr: &net.IPAddr{IP: ip.AsSlice()}, Err: err}
	}
	process.add(nil, cfg.Logger)
	return &Node{node: n}, nil
}

// Addr returns the node's address.
func (n *Node) Addr() netip.Addr { return n.node.Addr() }

// Close gives up the address, unless a socket of this process is bound to it.
func (n *Node) Close() error {
	if n.closed.Swap(true) {
		return net.ErrClosed
	}
	process.remove(nil)
	n.node.Release()
	return nil
}
