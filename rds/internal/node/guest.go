package node

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/rds/internal/local"
	"github.com/weft-rdma/weft/rds/internal/relay"
	"github.com/weft-rdma/weft/rds/internal/session"
)

// MaxGuests bounds the processes that are attached to one node.
const MaxGuests = 1 << 12

const (
	// A guest that has had records dropped hears of it once its backlog is down to this.
	caughtUp = 8 << 20

	// More processes than this wait their turn to attach.
	maxCallers = 128

	// One guest cannot keep a connection down for the others.
	cutSpacing = time.Second
)

// A guest is the host's record of an attached process.
type guest struct {
	source
	host *host
	pipe *relay.Pipe
	cred unix.Ucred

	behind atomic.Bool // something waits for its backlog to drain, which ends with a ring of its doorbell

	// Guarded by readMu.
	dropped bool
	handler func(relay.Message) error
	fed     []*peer // that have frames to write
	nextCut time.Duration

	channels map[uint32]*channel // guarded by Node.mu; nil once it is dropped
}

// called takes a call from another process of the address.
func (h *host) called(c *net.UnixConn) {
	n := h.node
	h.callers <- struct{}{}
	n.goroutines.Go(func() {
		defer func() { <-h.callers }()
		defer c.Close()
		_ = c.SetDeadline(time.Now().Add(relay.CallTimeout))
		defer context.AfterFunc(h.ending, func() { _ = c.CloseRead() })()
		cred, err := shm.Peer(c)
		if err != nil || h.ending.Err() != nil || relay.Say(c, n.termsFor(cred.Uid)) != nil {
			return
		}
		request, err := relay.Hear[relay.Request](c)
		switch {
		case err != nil:
		case request.TakeOver != nil:
			refusal := n.whyNotYield(cred.Uid, request.TakeOver)
			if refusal == (yieldRefusal{}) {
				h.stepDown()
				<-h.ended
			}
			_ = relay.Say(c, refusal)
		default:
			if err := h.admit(c, cred); err != nil {
				n.log.Warn("a process cannot attach", "pid", cred.Pid, "cause", err)
				shm.Refuse(c, err)
			}
		}
	})
}

func (h *host) admit(c *net.UnixConn, cred unix.Ucred) (err error) {
	n, g := h.node, &guest{host: h, cred: cred, channels: map[uint32]*channel{}}
	n.mu.Lock()
	defer n.mu.Unlock()
	if h.ending.Err() != nil {
		return nil
	}
	if !servesUser(n.terms.Load(), uint32(os.Geteuid()), cred.Uid) {
		return fmt.Errorf("the node does not serve user %d", cred.Uid)
	}
	if len(h.guests) >= MaxGuests {
		return fmt.Errorf("%d processes are attached to the node already", MaxGuests)
	}
	if g.pipe, err = relay.Offer(c); err != nil {
		return err
	}
	g.init(n, g.pipe.FD(), g)
	g.handler = g.handle
	h.guests[g] = struct{}{}
	n.tellPaths(g.pipe)
	n.polling.watch(&g.source)
	return nil
}

func (h *host) allGuests() []*guest {
	h.node.mu.Lock()
	defer h.node.mu.Unlock()
	return slices.Collect(maps.Keys(h.guests))
}

// isWatchable implements [reader].
func (g *guest) isWatchable() bool { return g.dropped || g.pipe.Sleep() }

// abandon implements [reader].
func (g *guest) abandon(cause error) { g.drop(cause) }

// read implements [reader].
func (g *guest) read(_ *session.Offer, ready bool) bool {
	if g.dropped {
		return false
	}
	var gone error
	if ready {
		gone = g.pipe.Answer()
	}
	got, err := g.pipe.Receive(g.handler)
	if errors.Is(gone, relay.ErrBacklog) {
		err = gone
	}
	for i, p := range g.fed {
		p.mu.Lock()
		p.settle()
		p.mu.Unlock()
		g.fed[i] = nil
	}
	g.fed = g.fed[:0]
	switch {
	case err != nil:
		g.node.log.Warn("dropping an attached process", "pid", g.cred.Pid, "cause", err)
		g.drop(err)
	case gone != nil:
		g.drop(gone)
	case g.behind.Load() && g.pipe.Backlog() < caughtUp:
		g.catchUp()
	}
	return got
}

func (g *guest) handle(m relay.Message) error {
	n, port := g.node, uint16(m.ID)
	switch m.Kind {
	case relay.Frames:
		return g.forward(m)
	case relay.Bind:
		if err := local.CheckHolder(g.cred, netip.AddrPortFrom(n.addr, port)); err != nil || port < 2 {
			n.log.Debug("port refused", "pid", g.cred.Pid, "port", port, "cause", err)
			g.pipe.Send(relay.Unproven, m.ID)
		} else {
			g.host.assign(port, g)
		}
	case relay.Unbind:
		g.host.revoke(port, g)
	case relay.Congested, relay.Cleared:
		g.host.setCongested(port, g, m.Kind == relay.Congested)
	case relay.Want:
		var addr netip.Addr
		if err := m.Decode(&addr); err != nil {
			return err
		}
		g.wish(addr)
	case relay.Cut:
		g.cut(m.ID)
	case relay.Paths:
		return g.suggestPaths(m)
	default:
		return fmt.Errorf("%w of kind %d", relay.ErrMalformed, m.Kind)
	}
	return nil
}

// suggestPaths helps a host that has not been a guest, if it may trust this one.
func (g *guest) suggestPaths(m relay.Message) error {
	var told relay.PeerPaths
	err := m.Decode(&told)
	trusted := isTrusted(g.cred.Uid) || g.node.terms.Load().HasTLS() // a false path would get no further than its certificate
	g.node.mu.Lock()
	defer g.node.mu.Unlock()
	if _, known := g.node.pathsOf[told.Peer]; err == nil && !known && trusted && g.node.Allows(told.Peer) {
		g.node.setPaths(told.Peer, told.Paths)
	}
	return err
}

func (g *guest) wish(addr netip.Addr) {
	n := g.node
	if addr.Is4() != n.addr.Is4() || addr == n.addr || !addr.IsValid() || addr.Zone() != "" || addr.Is4In6() || !n.Allows(addr) {
		return
	}
	p, err := n.lockPeer(addr)
	if err != nil {
		g.pipe.SendValue(relay.Obstacle, 0, relay.Trouble{Peer: addr, Cause: brief(err)})
		return
	}
	defer p.mu.Unlock()
	if p.conn != nil && p.conn.cause == nil {
		p.channelTo(g)
		return
	}
	if p.wishing == nil {
		p.wishing = map[*guest]struct{}{}
	}
	p.wishing[g], p.wishedUntil = struct{}{}, clock.Now()+wishTime
	p.start()
}

func (g *guest) cut(id uint32) {
	ch := g.channel(id)
	if ch == nil || ch.cutDue {
		return
	}
	now := clock.Now()
	ch.cutDue, g.nextCut = true, max(g.nextCut, now)+cutSpacing
	time.AfterFunc(g.nextCut-cutSpacing-now, func() {
		ch.peer.mu.Lock()
		defer ch.peer.mu.Unlock()
		if ch.peer.channels[g] == ch {
			ch.peer.conn.cut(errors.New("an attached process found fault with the peer"))
		}
	})
}

// hasRoom sees to it that catchUp is called if it has none.
func (g *guest) hasRoom() bool {
	if g.pipe.Backlog() > 0 {
		g.behind.Store(true)
	}
	return g.pipe.Backlog() == 0
}

// catchUp follows the draining of a backlog.
func (g *guest) catchUp() {
	g.behind.Store(false)
	g.host.proxies.wake()
	for _, ch := range g.allChannels() {
		if ch.dropping.Load() {
			ch.peer.mu.Lock()
			if ch.dropping.Store(false); ch.TakeMissed() {
				g.pipe.Send(relay.Missed, ch.id)
			}
			ch.peer.mu.Unlock()
		}
	}
}

// drop ends the guest's flows, unless the host itself is ending. It needs readMu.
func (g *guest) drop(cause error) {
	if g.dropped {
		return
	}
	g.dropped = true
	n, h := g.node, g.host
	n.log.Debug("process detached", "pid", g.cred.Pid, "cause", cause)
	n.polling.forget(&g.source)
	for _, port := range h.portsOf(g) {
		h.revoke(port, g)
	}
	n.mu.Lock()
	channels := g.channels
	g.channels = nil
	delete(h.guests, g)
	n.mu.Unlock()
	for _, ch := range channels {
		ch.peer.mu.Lock()
		ch.Close()
		delete(ch.peer.channels, g)
		ch.peer.mu.Unlock()
	}
	g.pipe.Close()
}
