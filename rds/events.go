package rds

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/weft-rdma/weft/rds/internal/node"
)

// A PeerEventKind says what has become of a peer. It has a String method.
type PeerEventKind = node.EventKind

// A connection that is replaced on the same path is no event, nor is a new host of the peer's node.
const (
	PeerUp          = node.Up          // for the first time, or after PeerLost
	PeerPathChanged = node.PathChanged // traffic has moved to another path, or back
	PeerRestarted   = node.Restarted   // no process of that address has survived; Linux does not tell
	PeerLost        = node.Lost        // there has been no connection for [Config.Timeout]
)

// A PeerEvent is news of a node that is reached over TCP.
type PeerEvent struct {
	Kind          PeerEventKind
	Peer          netip.Addr
	Local, Remote netip.Addr // the ends of the path in use, or last used
	Err           error      // why it is lost
}

// PeerEvents tells of the peers that this process is in touch with from the socket's
// address, starting with [PeerUp] for those that are up. The channel closes when ctx ends or
// the socket closes. A reader that falls behind gets each peer's latest state, and holds
// nothing up. Meanwhile idle peers get a heartbeat each second, and are redialled.
func (c *Conn) PeerEvents(ctx context.Context) <-chan PeerEvent {
	var running *sync.WaitGroup
	if c.enter() {
		running = &c.running
	}
	return watchPeers(ctx, c.closing, running, c.node, c.addr.Port(), c.config.Timeout)
}

// PeerEvents is [Conn.PeerEvents] for all the peers of the address.
func (n *Node) PeerEvents(ctx context.Context) <-chan PeerEvent {
	n.mu.Lock()
	defer n.mu.Unlock()
	var running *sync.WaitGroup
	if n.closing.Err() == nil {
		running = &n.running
		running.Add(1)
	}
	return watchPeers(ctx, n.closing, running, n.node, 0, n.timeout)
}

// watchPeers takes over a count of running, which is nil if the owner has closed.
func watchPeers(ctx, closing context.Context, running *sync.WaitGroup, n *node.Node, port uint16, timeout time.Duration) <-chan PeerEvent {
	events := make(chan PeerEvent)
	if running == nil {
		close(events)
		return events
	}
	ctx, cancel := context.WithCancel(ctx)
	stop, started := context.AfterFunc(closing, cancel), make(chan struct{})
	go func() {
		defer running.Done()
		defer close(events)
		defer stop()
		defer cancel()
		n.Watch(ctx, port, timeout, func() { close(started) }, func(e node.Event) {
			select {
			case events <- PeerEvent(e):
			case <-ctx.Done():
			}
		})
	}()
	<-started
	return events
}
