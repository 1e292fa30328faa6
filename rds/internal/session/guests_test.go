package session

import (
	"errors"
	"slices"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/relay"
)

// An attachment is the pipe between a guest of a world and its host, and the host's record of that guest.
type attachment struct {
	guest           *process
	toHost, toGuest []message
	backlog         int
	channel         *channel // on the current connection

	guestGone, hostGone bool // what it wrote before is still read
}

// The kinds are package relay's.
type messageKind int

const (
	frames messageKind = iota
	bound
	unbound
	wanted
	up
	down
	credited
	missed
)

type message struct {
	kind         messageKind
	channel      *channel
	port, credit int
	data         []byte
}

// A channel implements [Guest].
type channel struct {
	*Channel
	pipe *attachment
}

func (g *attachment) tellHost(m message) { g.toHost = append(g.toHost, m) }

func (g *attachment) tellGuest(m message) {
	g.toGuest, g.backlog = append(g.toGuest, m), g.backlog+len(m.data)
}

func (m *machine) owner(port uint16) *attachment {
	if i := port - firstPort; i < portCount {
		return m.owners[i]
	}
	return nil
}

func (c *channel) Owns(port uint16) bool { return c.pipe.guest.owner(port) == c.pipe }
func (c *channel) Deliver(b []byte)      { c.pipe.tellGuest(message{kind: frames, data: slices.Clone(b)}) }
func (c *channel) Credit(bytes int)      { c.pipe.tellGuest(message{kind: credited, credit: bytes}) }

// Backlog exaggerates for a stopped guest, so that it overflows without megabytes.
func (c *channel) Backlog() int {
	if p := c.pipe.guest; p.stopped && c.pipe.backlog > p.world.overflowAt {
		return maxGuestBacklog + 1
	}
	return c.pipe.backlog
}

func (p *process) Channel(port uint16) *Channel {
	if g := p.owner(port); g != nil && p.host == p {
		return g.open().Channel
	}
	return nil
}

func (g *attachment) open() *channel {
	if g.channel == nil {
		g.channel = &channel{pipe: g}
		g.channel.Channel = g.guest.host.session.OpenChannel(g.channel)
		g.tellGuest(message{kind: up, channel: g.channel})
		g.channel.QueryStandIns()
	}
	return g.channel
}

// takePart has a process that has no part host or attach.
func (p *process) takePart() {
	switch {
	case p.host == p || p.uplink != nil:
	case p.host == nil:
		if p.host = p; len(p.session.senders) > 0 {
			p.world.seen[tookOverWithFlows]++
		}
	default:
		p.uplink = &attachment{guest: p}
		p.guests = append(p.guests, p.uplink)
		for port, s := range p.sockets {
			if s != nil && s.process == p {
				p.uplink.tellHost(message{kind: bound, port: port})
			}
		}
	}
}

// giveWay ends the term of a host that lives on.
func (m *machine) giveWay() {
	for m.conn.reset(); m.conn != nil; {
		m.receive(everything, nil)
	}
	for port := range m.owners {
		m.revoke(port)
	}
	m.host.session.Resign()
	m.world.seen[gaveWay]++
	m.endTerm(false)
}

func (m *machine) endTerm(died bool) {
	for _, e := range append(m.calls, m.conn) {
		e.reset()
	}
	for _, g := range m.guests {
		if g.hostGone = true; died {
			g.toGuest = g.toGuest[:m.world.rand.IntN(len(g.toGuest)+1)]
		}
	}
	m.host, m.conn, m.calls, m.guests, m.owners = nil, nil, nil, nil, [portCount]*attachment{}
	m.terms++
}

func (m *machine) revoke(port int) {
	if m.owners[port] != nil {
		m.owners[port] = nil
		m.host.session.PortLost(uint16(firstPort + port))
		m.world.seen[portLost]++
	}
}

func (m *machine) serveGuests() {
	for _, g := range slices.Clone(m.guests) {
		m.serve(g, everything)
	}
}

// serve has the host take at most so many of a guest's messages.
func (m *machine) serve(g *attachment, most int) {
	for ; most > 0 && len(g.toHost) > 0; most-- {
		m.handle(g, g.toHost[0])
		g.toHost = g.toHost[1:]
	}
	switch c := g.channel; {
	case g.guestGone && len(g.toHost) == 0:
		for port, owner := range m.owners {
			if owner == g {
				m.revoke(port)
			}
		}
		if m.guests = slices.DeleteFunc(m.guests, func(other *attachment) bool { return other == g }); c != nil {
			c.Close()
		}
	case c != nil && c.Backlog() < maxGuestBacklog/4 && c.TakeMissed():
		g.tellGuest(message{kind: missed})
	}
}

func (m *machine) handle(g *attachment, said message) {
	switch s, owner := m.sockets[said.port], m.owners[said.port]; {
	case said.kind == frames && said.channel == g.channel:
		err := g.channel.Send(said.data)
		check(err == nil, "an honest guest was blamed: %v", err)
	case said.kind == bound && s != nil && s.process == g.guest && owner != g:
		if owner != nil {
			m.world.seen[portOvertaken]++
		}
		m.revoke(said.port)
		m.owners[said.port] = g
	case said.kind == unbound && owner == g:
		m.revoke(said.port)
	case said.kind == wanted && m.conn != nil:
		g.open()
	}
}

func (p *process) writeToHost(most int) {
	switch {
	case p.uplink == nil:
	case p.channel == nil:
		if p.session.WantsConnection() && len(p.uplink.toHost) == 0 {
			p.uplink.tellHost(message{kind: wanted})
		}
	case p.credit == 0:
		p.world.seen[outOfCredit]++
	default:
		p.passFrames(p.output(nil, min(most, p.credit)))
	}
}

func (p *process) passFrames(data []byte) {
	p.credit -= len(data)
	for part := range slices.Chunk(data, min(1+len(data)/(1+p.world.rand.IntN(3)), relay.MaxPayload)) {
		p.uplink.tellHost(message{kind: frames, channel: p.channel, data: part})
	}
}

// forge has a guest speak for another process's socket: it ends that one's flow, and sends a datagram that is in no ledger.
func (p *process) forge(victim *socket, to int) {
	if victim == nil || victim.process == p || p.channel == nil || p.session.out.segments.Len() > 0 || p.credit < 1<<10 {
		return
	}
	f := wire.Frame{SrcPort: uint16(firstPort + victim.port), DstPort: uint16(firstPort + to)}
	if a := victim.flows[to]; a != nil {
		f.Flow = a.sender.header.Flow
	}
	var stream []byte
	for _, f.Kind = range []wire.Kind{wire.End, wire.Open} {
		stream = append(stream, weftFrame(f, nil)...)
	}
	f.Kind = wire.Data
	p.passFrames(append(stream, weftFrame(f, []byte("forgery!"))...))
}

// readFromHost takes messages until it has had about so many bytes.
func (p *process) readFromHost(most int, waiting *socket) {
	g := p.uplink
	if g == nil {
		return
	}
	for ; most > 0 && len(g.toGuest) > 0; most -= wire.FrameLen {
		said := &g.toGuest[0]
		switch said.kind {
		case up:
			p.channel, p.credit = said.channel, ChannelWindow
			p.session.Connected(p.world.now, Weft, p.world.dialect())
		case down:
			p.loseChannel()
		case credited:
			p.credit += said.credit
		case missed:
			p.session.Missed()
		default:
			rest := p.input(said.data, most, waiting)
			taken := len(said.data) - len(rest)
			if said.data, g.backlog, most = rest, g.backlog-taken, most-taken; len(rest) > 0 {
				return
			}
		}
		g.toGuest = g.toGuest[1:]
	}
	if g.hostGone && len(g.toGuest) == 0 {
		p.loseChannel()
		p.uplink = nil
	}
}

func (p *process) loseChannel() {
	if p.channel != nil {
		p.channel = nil
		p.session.Disconnected(p.world.now, errors.New("the channel ended"))
	}
}
