package node

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/relay"
	"github.com/weft-rdma/weft/rds/internal/session"
)

var (
	errHostGone = errors.New("the process that hosted this address's node has gone")
	errUnproven = errors.New("the process that hosts this address's node cannot see that this one holds the port; " +
		"it is out of descriptors, or this one has changed its user")
)

// An uplink is one term of this process as a guest. All but its pipe is guarded by readMu.
type uplink struct {
	source
	pipe    *relay.Pipe
	over    chan struct{}
	handler func(relay.Message) error
	conns   map[uint32]*conn // nil once the term is over

	offer  *session.Offer // during a read
	locked *conn          // whose peer's lock is held, across consecutive messages

	// A datagram from Linux.
	from     netip.AddrPort
	assembly inbox.Assembly
	filled   int
	lastFrom netip.Addr // to which a channel has been asked for
}

// serveAsGuest returns once the host has gone, or the node has closed.
func (n *Node) serveAsGuest(pipe *relay.Pipe) {
	u := &uplink{pipe: pipe, over: make(chan struct{}), conns: map[uint32]*conn{}}
	u.init(n, pipe.FD(), u)
	u.handler = u.handle
	n.mu.Lock()
	n.uplink.Store(u)
	n.yieldUntil = 0
	for port, in := range n.ports {
		u.bind(port, in)
	}
	n.tellPaths(pipe)
	n.setObstacle(nil)
	n.mu.Unlock()
	n.log.Debug("attached to the address's node")
	n.polling.watch(&u.source)
	n.eachPeer((*peer).start)

	select {
	case <-u.over:
	case <-n.closing.Done():
		n.awaitOutput()
		u.readMu.Lock()
		defer u.readMu.Unlock()
		u.abandon(errNodeClosed)
	}
}

// awaitOutput gives a guest's frames a moment to reach its pipe's ring, where they outlast it.
func (n *Node) awaitOutput() {
	var busy []*peer
	n.eachPeer(func(p *peer) { busy = append(busy, p) })
	sent := func() bool {
		for ; len(busy) > 0; busy = busy[1:] {
			if busy[0].hasControlOutput() {
				return false
			}
		}
		u := n.uplink.Load()
		return u == nil || u.pipe.Backlog() == 0
	}
	if !sent() {
		n.RelyOnPoller(func() { awaitBriefly(sent) })
	}
}

func (p *peer) hasControlOutput() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.conn != nil && (p.writing || p.session.HasControlOutput())
}

// bindAgain follows a refusal, which may mean only that the host was short of descriptors.
func (u *uplink) bindAgain(port uint16) {
	n := u.node
	n.mu.Lock()
	in, held := n.ports[port]
	if held = held && n.uplink.Load() == u; held {
		u.bind(port, in)
	}
	n.mu.Unlock()
	if held {
		n.eachPeer(func(p *peer) { p.session.AnnounceAgain(port, errUnproven) })
	}
}

// bind needs Node.mu.
func (u *uplink) bind(port uint16, in *inbox.Inbox) {
	u.pipe.Send(relay.Bind, uint32(port))
	u.tellCongestion(port, in)
}

func (u *uplink) want(peer netip.Addr) { u.pipe.SendValue(relay.Want, 0, peer) }

func (u *uplink) tellCongestion(port uint16, in *inbox.Inbox) {
	if in != nil && in.Congested() {
		u.pipe.Send(relay.Congested, uint32(port))
	} else {
		u.pipe.Send(relay.Cleared, uint32(port))
	}
}

// isWatchable implements [reader].
func (u *uplink) isWatchable() bool { return u.conns == nil || u.pipe.Sleep() }

// abandon implements [reader].
func (u *uplink) abandon(cause error) {
	if u.conns == nil {
		return
	}
	n := u.node
	n.mu.Lock()
	n.uplink.Store(nil)
	n.mu.Unlock()
	n.polling.forget(&u.source)
	for id := range u.conns {
		u.down(id, cause)
	}
	u.conns = nil
	u.assembly.Discard()
	u.pipe.Close()
	close(u.over)
}

// read implements [reader].
func (u *uplink) read(offer *session.Offer, ready bool) bool {
	if u.conns == nil {
		return false
	}
	gone := ready && u.pipe.Answer() != nil
	u.offer = offer
	got, err := u.pipe.Receive(u.handler)
	u.unlock()
	u.offer = nil
	if err != nil {
		u.node.log.Warn("leaving the address's node", "cause", err)
		u.abandon(err)
	} else if gone {
		u.abandon(errHostGone)
	}
	return got
}

// lock returns a channel's connection with its peer's lock held until unlock, or nil.
func (u *uplink) lock(id uint32) *conn {
	if u.locked == nil || u.locked.channel != id {
		u.unlock()
		if u.locked = u.conns[id]; u.locked != nil {
			u.locked.peer.mu.Lock()
		}
	}
	return u.locked
}

func (u *uplink) unlock() {
	if c := u.locked; c != nil {
		p := c.peer
		p.session.Withdraw()
		p.burst.Heard()
		p.settle()
		p.mu.Unlock()
		u.locked = nil
	}
}

func (u *uplink) handle(m relay.Message) error {
	switch m.Kind {
	case relay.Frames, relay.Credit, relay.Missed, relay.Silent:
		if c := u.lock(m.ID); c != nil {
			c.handle(m, u.offer)
		}
		return nil
	}
	u.unlock()
	switch m.Kind {
	case relay.Up:
		return u.up(m)
	case relay.Down:
		u.down(m.ID, errors.New(string(m.Payload)))
	case relay.Obstacle:
		var trouble relay.Trouble
		if err := m.Decode(&trouble); err != nil {
			return err
		}
		if p, err := u.node.lockPeer(trouble.Peer); err == nil {
			p.session.SetObstacle(errors.New(trouble.Cause))
			p.mu.Unlock()
		}
	case relay.Paths:
		var told relay.PeerPaths
		if err := m.Decode(&told); err != nil {
			return err
		}
		u.node.learnPaths(told.Peer, told.Paths)
	case relay.Datagram, relay.Body:
		return u.fromLinux(m)
	case relay.Unproven:
		time.AfterFunc(flow.MaxRetryDelay, func() { u.bindAgain(uint16(m.ID)) })
	case relay.Yield:
		u.node.yield()
	default:
		return fmt.Errorf("%w of kind %d", relay.ErrMalformed, m.Kind)
	}
	return nil
}

func (u *uplink) fromLinux(m relay.Message) error {
	if m.Kind == relay.Datagram {
		if len(m.Payload) < 4 || m.Number() > wire.MaxPayload || u.from.UnmarshalBinary(m.Payload[4:]) != nil {
			return relay.ErrMalformed
		}
		if u.from.Addr() != u.lastFrom {
			u.lastFrom = u.from.Addr()
			u.want(u.lastFrom) // or this process would know nothing of the peer
		}
		u.assembly.Discard()
		u.assembly, u.filled = inbox.NewAssembly(m.Number()), 0
	} else if u.assembly.Exists() {
		u.filled += copy(u.assembly.Payload()[u.filled:], m.Payload)
	}
	if !u.assembly.Exists() || u.filled < len(u.assembly.Payload()) {
		return nil
	}
	defer u.assembly.Discard()
	if in := u.node.inbox(uint16(m.ID)); in != nil {
		in.Mu.Lock()
		defer in.Mu.Unlock()
		if !in.Closed() {
			in.Adopt(u.from, 0, &u.assembly)
		}
	}
	return nil
}
