package session

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/rdma"
)

// A world is two machines, their processes and sockets, and the network between
// them, with no clock and no randomness but its own. It stands in for package
// node, and keeps a ledger against which to check the promise.
type world struct {
	weather
	rand     *rand.Rand
	now      time.Duration
	machines [2]*machine
	ledger   []*account
	regions  []*region
	seen     tally

	sendBuffer, receiveBuffer int
	overflowAt                int           // the backlog at which a stopped guest counts as overflowing
	ballast                   int           // answers that each session pretends to keep for other flows
	downSince                 time.Duration // of every path, or Never
	dark                      path
}

const (
	firstPort, portCount = 100, 3
	timeout              = 30 * time.Second
	everything           = 1 << 30
)

// A machine is one address.
type machine struct {
	world     *world
	addr      netip.Addr
	processes []*process
	sockets   [portCount]*socket // nil while unbound
	terms     int                // how many hosts it has lost

	// These end with the host's term.
	host   *process
	conn   *endpoint
	calls  []*endpoint // newer connections, oldest first
	guests []*attachment
	owners [portCount]*attachment // as far as the host has heard
}

type process struct {
	*machine
	session *Session
	changed []uint16 // ports whose congestion the session has yet to hear of
	stopped bool

	uplink  *attachment // while it is a guest
	channel *channel    // that it takes for open
	credit  int
}

type socket struct {
	*process
	port    int // from 0
	inbox   *inbox.Inbox
	flows   [portCount]*account
	cookies []*region      // that it has been sent
	latest  [portCount]int // the newest flow heard from each source

	paused, closed bool
	prompt         bool // it reads each datagram at the very moment of its placing
}

// violation is what a world panics with.
type violation string

func check(ok bool, format string, args ...any) {
	if !ok {
		panic(violation(fmt.Sprintf(format, args...)))
	}
}

func newWorld(seed int, weather weather) *world {
	r := rand.New(rand.NewPCG(uint64(seed), 0))
	w := &world{weather: weather, rand: r, downSince: Never, seen: tally{}, sendBuffer: 1 << 20, receiveBuffer: 1 << 20}
	if weather.cramped {
		w.sendBuffer, w.receiveBuffer, w.overflowAt = 1<<r.IntN(16), 1<<r.IntN(16), 1<<r.IntN(12)
		if weather.rdma && w.oneIn(8) {
			w.ballast = maxKeptPerPeer
		}
	}
	for i := range w.machines {
		w.machines[i] = &machine{world: w, addr: netip.AddrFrom4([4]byte{192, 0, 2, byte(1 + i)})}
	}
	for i, m := range w.machines {
		m.processes = make([]*process, 1)
		if weather.guests && (i == 0 || !weather.linux) {
			m.processes = make([]*process, 2+r.IntN(2))
		}
		for j := range m.processes {
			m.spawn(j)
		}
		for port := range portCount {
			m.processes[(port+1)%len(m.processes)].bind(port)
		}
	}
	return w
}

func (w *world) oneIn(n int) bool { return w.rand.IntN(n) == 0 }

func pick[T any](w *world, from []T) T { return from[w.rand.IntN(len(from))] }

func (m *machine) other() *machine {
	if m.world.machines[0] == m {
		return m.world.machines[1]
	}
	return m.world.machines[0]
}

func (m *machine) address(port int) netip.AddrPort {
	return netip.AddrPortFrom(m.addr, uint16(firstPort+port))
}

func (m *machine) spawn(i int) {
	p := &process{machine: m}
	p.session = New(p, m.other().addr, m.world.rand.Uint32())
	p.session.weft.keptBytes = m.world.ballast
	m.processes[i] = p
	if len(m.processes) == 1 || !m.world.oneIn(4) {
		p.takePart()
	}
}

func (m *machine) holder(port uint16) *socket {
	if i := port - firstPort; i < portCount {
		return m.sockets[i]
	}
	return nil
}

func (p *process) Inbox(port uint16) *inbox.Inbox {
	if s := p.holder(port); s != nil && s.process == p {
		return s.inbox
	}
	return nil
}

func (p *process) BoundElsewhere(port uint16) bool {
	elsewhere := p.holder(port) != nil && p.Inbox(port) == nil
	if elsewhere {
		p.world.seen[askedTooEarly]++
	}
	return elsewhere
}

func (p *process) MarkCongested(m *wire.CongestionMap) {
	for port := uint16(firstPort); port < firstPort+portCount; port++ {
		if in := p.Inbox(port); in != nil && in.Congested() {
			m.Set(port)
		}
	}
}

func (p *process) bind(port int) {
	if p.sockets[port] != nil || p.stopped {
		return
	}
	s := &socket{process: p, port: port}
	s.inbox = inbox.New(p.world.receiveBuffer, func() { p.changed = append(p.changed, uint16(firstPort+port)) })
	s.inbox.Regions = rdma.NewTable(false)
	if s.prompt = p.world.rdma && p.world.cramped && p.world.oneIn(2); s.prompt {
		s.inbox.OnArrival = func() { s.read(everything) }
	}
	if p.host == p {
		p.revoke(port)
	} else if p.uplink != nil {
		p.uplink.tellHost(message{kind: bound, port: port})
	}
	p.sockets[port] = s
}

func (s *socket) close() {
	for to := range s.flows {
		s.cancel(to)
	}
	s.vanish()
	s.inbox.Close()
	s.session.PortClosed(uint16(firstPort + s.port))
	if s.uplink != nil {
		if !s.world.oneIn(4) { // a node waits only briefly for this
			s.writeToHost(everything)
		}
		s.uplink.tellHost(message{kind: unbound, port: s.port})
	}
}

func (s *socket) vanish() {
	s.read(everything) // what it held was placed
	s.closed, s.sockets[s.port] = true, nil
	for _, r := range s.world.regions {
		if r.owner == s {
			r.release()
		}
	}
}

func (s *socket) cancel(to int) {
	if a := s.flows[to]; a != nil && !a.sender.HasEnded() {
		a.cancelled = true
		s.session.End(&a.sender, errors.New("cancelled"))
	}
}

// die replaces the process with a new one.
func (p *process) die() {
	for _, s := range p.sockets {
		if s != nil && s.process == p {
			s.vanish()
			for _, a := range s.flows {
				if a != nil && !a.sender.HasEnded() {
					a.orphaned = true
				}
			}
		}
	}
	if p.host == p {
		p.endTerm(true)
	} else if p.uplink != nil {
		p.uplink.guestGone = true
	}
	for i := range p.processes {
		if p.processes[i] == p {
			p.spawn(i)
		}
	}
	if len(p.processes) == 1 {
		for port := range portCount {
			p.host.bind(port)
		}
	}
}

var readBuffer, offeredBuffer = make([]byte, wire.MaxPayload), make([]byte, wire.MaxPayload)

func (s *socket) read(most int) {
	for m := []inbox.Message{{Buf: readBuffer}}; most > 0 && !s.inbox.Empty(); most-- {
		s.inbox.Take(m)
		s.record(m[0])
	}
}

func (s *socket) isReading() bool { return s != nil && !s.paused && !s.stopped }

// input passes on some of data as a node does, perhaps for a reader that waits on a socket, and returns the rest.
func (p *process) input(data []byte, most int, waiting *socket) (rest []byte) {
	w, s := p.world, p.session
	var offer *Offer
	if waiting.isReading() && !waiting.prompt {
		offer = &Offer{Inbox: waiting.inbox, Message: inbox.Message{Buf: offeredBuffer[:w.rand.IntN(len(offeredBuffer))]}}
	}
	for range 2 {
		part := data[:min(most, len(data))]
		var err error
		if s.Awaited() > 0 && len(part) > 0 && w.oneIn(2) && s.Body(offer) != nil {
			part = part[:copy(s.Body(offer), part)]
			err = s.Filled(w.now, len(part))
		} else {
			err = s.Input(w.now, part, offer)
		}
		check(err == nil, "an honest peer was blamed: %v", err)
		data = data[len(part):]
	}
	s.Withdraw()
	if offer != nil && offer.Taken {
		waiting.record(offer.Message)
	}
	return data
}

// output appends at most so many bytes of the session's to stream.
func (p *process) output(stream []byte, most int) []byte {
	if !p.session.HasOutput() {
		return stream
	}
	written := 0
	for _, segment := range p.session.Output() {
		part := segment.Data[:min(len(segment.Data), most-written)]
		stream, written = append(stream, part...), written+len(part)
	}
	p.session.Wrote(written)
	return stream
}

func (p *process) announceCongestion() {
	for _, port := range p.changed {
		p.session.PortChanged(port)
	}
	p.changed = p.changed[:0]
}

func (w *world) pass(d time.Duration) {
	w.now += d
	for _, m := range w.machines {
		for _, p := range m.processes {
			if !p.stopped && w.now >= p.session.Due() && p.session.Tick(w.now, min(w.now, w.downSince)) != nil {
				m.conn.reset()
			}
		}
	}
}

// runSmoothly does one round of everything that a healthy system does.
func (w *world) runSmoothly(d time.Duration) {
	w.connect()
	for range 4 {
		for _, m := range w.machines {
			for _, p := range m.processes {
				if !p.stopped {
					p.takePart()
					p.announceCongestion()
					p.readFromHost(everything, nil)
					p.writeToHost(everything)
				}
			}
			m.serveGuests()
			m.send(everything)
			m.carry(everything)
			m.other().receive(everything, nil)
			m.adopt()
			for _, s := range m.sockets {
				if s.isReading() {
					s.read(everything)
				}
			}
		}
	}
	w.pass(d)
}
