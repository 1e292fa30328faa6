package node

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/rds/internal/relay"
	"github.com/weft-rdma/weft/rds/internal/session"
)

// This file is a guest's end of a channel, which its peer takes for a connection.

// up checks the peer's certificates again, since this process may ask more of them than the host does.
func (u *uplink) up(m relay.Message) error {
	c := &conn{uplink: u, channel: m.ID, credit: session.ChannelWindow}
	if err := m.Decode(&c.Link); err != nil {
		return err
	}
	identity := u.node.identity.Load()
	distrust := identity.Verify(c.Peer, c.Chain)
	p, err := u.node.lockPeer(c.Peer)
	if err != nil {
		return nil // it has no flows there, and can take none
	}
	defer p.mu.Unlock()
	if first := u.node.identity.Load(); first != identity {
		distrust = first.Verify(c.Peer, c.Chain)
	}
	switch {
	case p.conn != nil:
		return fmt.Errorf("%w: a second channel to %v", relay.ErrMalformed, c.Peer)
	case distrust != nil:
		p.session.SetObstacle(distrust)
		return nil
	}
	u.conns[m.ID] = c
	p.connect(c)
	p.rouse()
	p.settle()
	return nil
}

// reverify follows the first certificate of a guest that has had none.
func (p *peer) reverify() {
	if c := p.conn; c != nil {
		if err := p.node.identity.Load().Verify(p.addr, c.Chain); err != nil {
			c.cut(err)
			p.blocked, c.credit = true, -session.ChannelWindow // nothing more may go there
		}
	}
}

func (u *uplink) down(id uint32, cause error) {
	c := u.conns[id]
	if c == nil {
		return
	}
	delete(u.conns, id)
	u.lastFrom = netip.Addr{}
	p := c.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.finished = true; c.cause == nil {
		c.cause = cause
	}
	p.disconnect(c)
	p.rouse()
}

// handle takes a message about a guest's connection, with its peer's lock held.
func (c *conn) handle(m relay.Message, offer *session.Offer) {
	p := c.peer
	switch {
	case m.Kind == relay.Credit:
		if c.credit += m.Number(); p.blocked && c.credit > 0 {
			p.blocked = false
			p.session.Hasten()
		}
	case m.Kind == relay.Missed:
		p.session.Missed()
	case m.Kind == relay.Silent:
		c.silenceHeardAt = clock.Now()
		p.contact = c.silenceHeardAt - time.Duration(m.Number())*time.Millisecond
	case c.cause == nil:
		if err := p.session.Input(clock.Now(), m.Payload, offer); err != nil {
			p.node.log.Warn("dropping the connection", "peer", p.addr, "cause", err)
			c.cut(err)
		}
	}
}

// writeToHost passes on as much as the channel has credit for.
func (c *conn) writeToHost(v sock.Vector, credit int) (n int) {
	for i := range v {
		b := v.Segment(i)
		b = b[:max(min(len(b), credit-n), 0)]
		c.parts, n = append(c.parts, b), n+len(b)
	}
	c.uplink.pipe.Send(relay.Frames, c.channel, c.parts...)
	clear(c.parts)
	c.parts = c.parts[:0]
	return n
}
