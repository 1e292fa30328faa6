package session

import (
	"time"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

// weather says what a schedule may contain, beyond datagrams, resets and short stalls.
type weather struct {
	cramped bool // buffers are small, and differ between schedules
	bulk    bool // megabytes, which overflow the receive queue
	rdma    bool
	linux   bool // the hosts speak Linux's dialect, and one with guests only sends

	churn    bool // sockets close and processes die
	outages  bool // some outlast the timeout
	guests   bool // a machine has several processes, which stop and forge
	handover bool // hosts give way
	failover bool // paths go dark
}

func (w weather) dialect() Dialect {
	if w.linux {
		return Linux
	}
	return Weft
}

// run plays one seeded schedule, lets everything heal, and checks the promise.
func (w *world) run() {
	steps := 100 + w.rand.IntN(500)
	if w.guests || w.rdma {
		steps *= 2
	}
	if w.bulk {
		w.sendBuffer, steps = 20<<20, 100
		w.launchWholeWindow()
	}
	if w.rdma {
		w.swapCookies()
	}
	for range steps {
		w.step()
	}

	w.heal()
	for healedAt := w.now; !w.settled(); {
		check(w.now-healedAt < 2*timeout, "a flow neither finished nor failed")
		w.runSmoothly(time.Millisecond + (w.now-healedAt)/16)
	}
	for range 3 {
		w.runSmoothly(time.Millisecond) // for what was acknowledged and not yet read
	}
	w.audit()
	w.awaitTidiness()
}

func (w *world) heal() {
	w.dark = noPath
	for _, m := range w.machines {
		m.wakeAll()
		for _, s := range m.sockets {
			if s != nil {
				s.paused = false
			}
		}
	}
	for _, a := range w.ledger {
		if !a.orphaned {
			a.abortTransfer()
		}
	}
}

func (m *machine) wakeAll() {
	for _, p := range m.processes {
		p.stopped = false
	}
}

// awaitTidiness checks that no answer is kept for good.
func (w *world) awaitTidiness() {
	for since := w.now; ; w.runSmoothly(checkEvery + (w.now-since)/4) {
		kept := 0
		for _, m := range w.machines {
			for _, p := range m.processes {
				if p.session.Up() { // or else it is for the next connection
					kept |= p.session.weft.keptBytes - w.ballast
				}
			}
		}
		if kept == 0 {
			return
		}
		check(w.now-since < timeout, "answers are still kept")
	}
}

// launchWholeWindow puts more on the wire than a receive queue will take.
func (w *world) launchWholeWindow() {
	m := w.machines[0]
	m.sockets[0].write(0, labelLen)
	w.runSmoothly(0)
	for range window / wire.MaxPayload {
		m.sockets[0].write(0, wire.MaxPayload)
		m.sockets[0].writeToHost(everything)
		m.serveGuests()
		m.send(everything)
	}
}

func (w *world) swapCookies() {
	for _, m := range w.machines {
		for _, s := range m.sockets {
			s.sendCookie(s.port, labelLen)
		}
	}
	w.runSmoothly(0)
	w.runSmoothly(0)
}

func (w *world) step() {
	r, m, port := w.rand, pick(w, w.machines[:]), w.rand.IntN(portCount)
	bytes, size, burst := 1+r.IntN(1<<r.IntN(18)), labelLen+r.IntN(1<<r.IntN(11)), 1+r.IntN(4)
	if w.bulk {
		port, bytes, size, burst = 0, bytes<<10, wire.MaxPayload-size*500, 4*burst
	}
	s := m.sockets[port]
	if w.guests && w.oneIn(2) {
		pick(w, m.processes).relay(bytes, s)
	}
	switch n := r.IntN(200); {
	case n < 40:
		if s != nil && !s.stopped && (m == w.machines[0] || !w.linux || !w.guests) {
			s.act(r.IntN(portCount), size, burst)
		}
	case n < 75:
		m.send(bytes)
	case n < 110:
		m.carry(bytes)
	case n < 150:
		m.receive(bytes, s)
	case n < 165:
		if s.isReading() {
			s.read(r.IntN(10))
		}
	case n < 188:
		m.maintain()
	default:
		m.fault(port)
	}
	if s != nil && !w.linux {
		check(s.inbox.Excess() <= inbox.Overshoot+inbox.Cost(wire.MaxPayload), "a receive queue is over its bound")
		s.checkKeptAnswers()
	}
}

// act is what a program does with its socket.
func (s *socket) act(to, size, burst int) {
	w := s.world
	switch n := w.rand.IntN(32); {
	case !w.rdma || n < 6:
		for range burst {
			s.write(to, size)
		}
	case n < 10:
		s.sendCookie(to, size)
	case n < 22:
		for range burst {
			s.beginTransfer()
		}
	case n < 23:
		if r := pick(w, w.regions); !r.owner.stopped {
			r.release()
		}
	case s.flows[to] == nil:
	case n < 24:
		s.flows[to].abortTransfer()
	default:
		s.flows[to].continueTransfer(8 * burst)
	}
}

// relay moves something between a guest and its host.
func (p *process) relay(bytes int, waiting *socket) {
	switch w, n := p.world, p.world.rand.IntN(64); {
	case n < 20:
		if g := p.guests; len(g) > 0 {
			p.serve(pick(w, g), 1+w.rand.IntN(8))
		}
	case p.stopped:
		p.stopped = n > 23
	case n < 38:
		p.writeToHost(bytes)
	case n < 58:
		p.readFromHost(bytes, waiting)
	case n < 62:
		p.takePart()
	case n < 63:
		p.stopped = p.host != p
	default:
		p.forge(waiting, w.rand.IntN(portCount))
	}
}

func (m *machine) maintain() {
	switch w, n := m.world, m.world.rand.IntN(26); {
	case n < 7:
		if p := pick(w, m.processes); !p.stopped {
			p.announceCongestion()
		}
	case n < 13:
		w.connect()
	case n < 18:
		m.adopt()
	case n < 22:
		w.pass(time.Duration(w.rand.IntN(20)) * time.Millisecond)
	default:
		w.runSmoothly(0)
	}
}

func (m *machine) fault(port int) {
	w, s, to := m.world, m.sockets[port], m.world.rand.IntN(portCount)
	switch n := w.rand.IntN(24); {
	case n < 4:
		m.conn.reset()
	case n < 5:
		w.stall()
	case n < 9:
		if w.failover {
			w.dark = path(w.rand.IntN(3))
			w.connect()
		}
	case n < 11:
		if w.handover && m.host != nil && len(m.processes) > 1 {
			m.giveWay()
		}
	case n < 19:
		if w.churn && (!w.linux || m == w.machines[0]) {
			m.churn(port)
		}
	case s == nil || s.stopped:
	case n < 22:
		s.paused = !s.paused
	case n < 23:
		s.cancel(to)
	case s.flows[to] != nil:
		s.session.Solicit(&s.flows[to].sender)
	}
}

func (m *machine) churn(port int) {
	w, s := m.world, m.sockets[port]
	switch {
	case w.oneIn(5):
		pick(w, m.processes).die()
	case s == nil:
		pick(w, m.processes).bind(port)
	case !s.stopped:
		for s.close(); w.oneIn(2); { // it changes hands before the host has heard
			if pick(w, m.processes).bind(port); m.sockets[port] == nil || w.oneIn(2) {
				return
			}
			m.sockets[port].close()
		}
	}
}

// stall takes every path down. Unless flows may fail, contact is then re-established
// for long enough to count, even for flows whose readers are paused.
func (w *world) stall() {
	length := time.Duration(w.rand.Int64N(int64(timeout * 2 / 3)))
	if w.outages {
		length *= 3
	}
	w.downSince = w.now
	for range 8 {
		w.pass(length / 8)
	}
	w.downSince = Never
	for i := 0; i < 8 && !w.outages; i++ {
		w.machines[i%2].wakeAll()
		w.runSmoothly(500 * time.Millisecond)
	}
}
