package node

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/poller"
	"github.com/weft-rdma/weft/internal/sock"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/local"
	"github.com/weft-rdma/weft/rds/internal/relay"
)

// A host is one term of this process as the owner of the address's TCP port.
type host struct {
	node     *Node
	ending   context.Context
	stepDown context.CancelFunc
	ended    chan struct{} // closed once its name is free
	writable *poller.Poller

	accepting sync.WaitGroup // listeners and handshakes
	calls     calls
	callers   chan struct{} // counts the processes that are attaching

	hasGuestPorts atomic.Bool
	nextChannel   atomic.Uint32
	proxies       proxies

	// Guarded by Node.mu.
	guests map[*guest]struct{}
	ports  map[uint16]*guestPort
}

func (n *Node) listen() (listeners []*net.TCPListener, err error) {
	for _, addr := range append([]netip.Addr{n.addr}, n.terms.Load().Paths...) {
		endpoint := netip.AddrPortFrom(addr, wire.Port)
		l, err := sock.ListenFreely(endpoint)
		switch {
		case err == nil:
			listeners = append(listeners, l)
			continue
		case errors.Is(err, syscall.EADDRINUSE) && addr == n.addr:
			err = fmt.Errorf("%w (TCP %v is in use, perhaps by the kernel's rds_tcp or as another node's path); bind to another address", ErrTaken, endpoint)
		case errors.Is(err, syscall.EADDRINUSE):
			err = fmt.Errorf("path %v belongs to another node: TCP %v: %w", addr, endpoint, syscall.EADDRINUSE)
		}
		for _, l := range listeners {
			l.Close()
		}
		return nil, err
	}
	return listeners, nil
}

// serveAsHost returns nil once the node has closed, or given way.
func (n *Node) serveAsHost(claim *net.UnixListener) error {
	h := &host{node: n, ended: make(chan struct{}), callers: make(chan struct{}, maxCallers), guests: map[*guest]struct{}{}, ports: map[uint16]*guestPort{}}
	defer close(h.ended)
	defer claim.Close()
	var err error
	if h.writable, err = poller.New(poller.Writable); err != nil {
		return err
	}
	defer h.writable.Close()
	listeners, err := n.listen()
	if err != nil {
		return err
	}
	h.ending, h.stepDown = context.WithCancel(n.closing)
	h.proxies.init()
	stopPings := local.AnswerPings(n.addr)
	n.mu.Lock()
	n.host.Store(h)
	n.setObstacle(nil)
	n.mu.Unlock()
	n.log.Debug("hosting the address")

	for _, l := range listeners {
		h.accepting.Go(func() { sock.Serve(l.AcceptTCP, h.accepted) })
	}
	n.goroutines.Go(func() { sock.Serve(claim.AcceptUnix, h.called) })
	n.eachPeer((*peer).start)
	h.feedGuests()

	stopPings()
	for _, l := range listeners {
		l.Close()
	}
	h.accepting.Wait()
	n.hangUp()
	h.dismissGuests()
	n.eachPeer(func(p *peer) { p.session.Resign() })
	n.yield()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.host.Store(nil)
	return nil
}

// hosting returns the current term, unless that is ending.
func (n *Node) hosting() *host {
	if h := n.host.Load(); h != nil && h.ending.Err() == nil {
		return h
	}
	return nil
}

// hangUp sends the last frames on each connection and waits for its peer to close. Closing
// with unread data would reset the connection, and could overtake those frames.
func (n *Node) hangUp() {
	var ended []chan struct{}
	n.eachPeer(func(p *peer) {
		for _, l := range p.incoming {
			l.tcp.Abort()
		}
		if p.incoming = nil; p.conn != nil {
			ended = append(ended, p.conn.ended)
			p.hangUp()
		}
	})
	defer time.AfterFunc(closeGrace, func() {
		n.eachPeer(func(p *peer) {
			if p.conn != nil && p.hangingUp {
				p.conn.tcp.Cut()
			}
		})
	}).Stop()
	n.RelyOnPoller(func() {
		for _, c := range ended {
			<-c
		}
	})
}

// dismissGuests lets each have what is waiting for it first.
func (h *host) dismissGuests() {
	n := h.node
	n.RelyOnPoller(func() {
		awaitBriefly(func() (done bool) {
			done = h.proxies.feed(true)
			for _, g := range h.allGuests() {
				done = done && g.pipe.Backlog() == 0
			}
			return done
		})
	})
	for _, g := range h.allGuests() {
		if n.closing.Err() == nil {
			g.pipe.Send(relay.Yield, 0)
		}
		g.readMu.Lock()
		g.drop(errNodeClosed)
		g.readMu.Unlock()
	}
}

// awaitBriefly polls for something that is nearly always so at once, and that a closing node can do without.
func awaitBriefly(done func() bool) {
	for giveUpAt := clock.Now() + closeGrace; !done() && clock.Now() < giveUpAt; {
		time.Sleep(time.Millisecond)
	}
}
