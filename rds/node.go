package rds

import (
	"context"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/weft-rdma/weft/rds/internal/node"
)

// A Node hosts an IP address with no socket bound: it owns the address's TCP port,
// answers pings, and relays for the processes that bind it. Sockets need no Node, since
// one of their processes hosts the address anyway. But with one, run by root, several users can
// share the address, and its sockets may leave Paths, Allow and TLS to it.
type Node struct {
	node    *node.Node
	timeout time.Duration

	mu           sync.Mutex // held to add to running, or to start closing
	closing      context.Context
	startClosing context.CancelFunc
	running      sync.WaitGroup
}

// ListenNode hosts one address of this machine, given without a port. It takes over from
// a process that hosts the address for its sockets, unless they need other settings
// ([ErrNodeSettings]). It fails with [ErrNodeTaken] if anything else has the address.
func (cfg Config) ListenNode(host string) (*Node, error) {
	ip, err := resolveHost(strings.TrimSpace(host))
	if err == nil {
		cfg, err = cfg.prepare(ip)
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	n := &Node{timeout: cfg.Timeout}
	if n.node, err = cfg.acquire(ip, true); err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Addr: &net.IPAddr{IP: ip.AsSlice()}, Err: err}
	}
	n.closing, n.startClosing = context.WithCancel(context.Background())
	process.add(nil, cfg.Logger)
	return n, nil
}

func (cfg Config) acquire(ip netip.Addr, standalone bool) (*node.Node, error) {
	settings, err := cfg.nodeSettings(ip)
	if err != nil {
		return nil, err
	}
	settings.Standalone = standalone
	return node.Acquire(ip, settings)
}

// Addr returns the node's address.
func (n *Node) Addr() netip.Addr { return n.node.Addr() }

// Close gives up the address, unless a socket of this process is bound to it. If
// other processes have sockets there, one of them takes over.
func (n *Node) Close() error {
	n.mu.Lock()
	again := n.closing.Err() != nil
	n.startClosing()
	n.mu.Unlock()
	if again {
		return net.ErrClosed
	}
	n.running.Wait()
	process.remove(nil)
	n.node.Release(true)
	return nil
}
