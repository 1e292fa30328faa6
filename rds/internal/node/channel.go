package node

import (
	"maps"
	"slices"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/rds/internal/relay"
	"github.com/weft-rdma/weft/rds/internal/session"
)

// A channel is the host's end of one guest's share of one connection. It is guarded by its peer's lock.
type channel struct {
	*session.Channel
	guest *guest
	peer  *peer
	id    uint32

	dropping atomic.Bool // the session may have dropped records
	cutDue   bool        // guarded by the guest's readMu
}

// Channel implements [session.Host].
func (p *peer) Channel(port uint16) *session.Channel {
	h := p.conn.host
	if h == nil || !h.hasGuestPorts.Load() {
		return nil
	}
	if g := h.ownerOf(port); g != nil {
		if ch := p.channelTo(g); ch != nil {
			return ch.Channel
		}
	}
	return nil
}

// channelTo opens one on the current connection if need be. It returns nil for a guest that has gone.
func (p *peer) channelTo(g *guest) *channel {
	if ch := p.channels[g]; ch != nil {
		return ch
	}
	ch := &channel{guest: g, peer: p, id: g.host.nextChannel.Add(1)}
	p.node.mu.Lock()
	attached := g.channels != nil
	if attached {
		g.channels[ch.id] = ch
	}
	p.node.mu.Unlock()
	if !attached {
		return nil
	}
	if p.channels == nil {
		p.channels = map[*guest]*channel{}
	}
	p.channels[g], ch.Channel = ch, p.session.OpenChannel(ch)
	g.pipe.SendValue(relay.Up, ch.id, p.conn.Link)
	ch.QueryStandIns()
	return ch
}

// end follows the end of the connection.
func (ch *channel) end(cause error) {
	delete(ch.peer.channels, ch.guest)
	ch.peer.node.mu.Lock()
	delete(ch.guest.channels, ch.id)
	ch.peer.node.mu.Unlock()
	ch.guest.pipe.Send(relay.Down, ch.id, []byte(brief(cause)))
}

// Owns implements [session.Guest].
func (ch *channel) Owns(port uint16) bool { return ch.guest.host.ownerOf(port) == ch.guest }

// Deliver implements [session.Guest].
func (ch *channel) Deliver(b []byte) { ch.guest.pipe.Send(relay.Frames, ch.id, b) }

// Backlog implements [session.Guest].
func (ch *channel) Backlog() int {
	backlog := ch.guest.pipe.Backlog()
	if backlog > caughtUp {
		ch.dropping.Store(true)
		ch.guest.behind.Store(true)
	}
	return backlog
}

// Credit implements [session.Guest].
func (ch *channel) Credit(bytes int) { ch.guest.pipe.SendNumber(relay.Credit, ch.id, bytes) }

func (g *guest) channel(id uint32) *channel {
	g.node.mu.Lock()
	defer g.node.mu.Unlock()
	return g.channels[id]
}

func (g *guest) allChannels() []*channel {
	g.node.mu.Lock()
	defer g.node.mu.Unlock()
	return slices.Collect(maps.Values(g.channels))
}

// forward passes a guest's frames to their connection, unless that has ended meanwhile.
func (g *guest) forward(m relay.Message) error {
	ch := g.channel(m.ID)
	if ch == nil {
		return nil
	}
	p := ch.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	err := ch.Send(m.Payload)
	if p.gathered += len(m.Payload); p.gathered > sock.GatherBytes-relay.MaxPayload/2 {
		p.settle()
	} else if len(g.fed) == 0 || g.fed[len(g.fed)-1] != p {
		g.fed = append(g.fed, p)
	}
	return err
}
