package session

import (
	"flag"
	"math/rand/v2"
	"testing"
	"time"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

var (
	schedules = flag.Int("schedules", 10_000, "how many schedules each simulation runs")
	firstSeed = flag.Int("seed", 0, "the seed of the first schedule")
)

// weather says which faults a schedule may contain, beyond resets and short stalls.
type weather struct {
	restarts bool // sockets close, hosts crash, and outages outlast the timeout
	asLinux  bool
	bulk     bool // megabytes, which overflow the receive queue
}

type tally struct{ datagrams, failures, inDoubt int }

// simulate runs one seeded schedule, lets the network heal, and checks the promise.
func simulate(seed int, weather weather, total *tally) {
	r := rand.New(rand.NewPCG(uint64(seed), 0))
	w := newWorld(r, 1<<r.IntN(16), 1<<r.IntN(16))
	w.asLinux = weather.asLinux
	steps := 100 + r.IntN(500)
	if weather.bulk {
		w.sendBuffer, steps = 20<<20, 100
	}
	if weather.bulk {
		w.launchWholeWindow()
	}
	for range steps {
		w.step(weather)
	}

	for _, h := range w.hosts {
		for _, s := range h.sockets {
			if s != nil {
				s.paused = false
			}
		}
	}
	for healedAt := w.now; !w.settled(); {
		check(w.now-healedAt < 2*timeout, "a flow neither finished nor failed")
		w.runSmoothly(time.Millisecond + (w.now-healedAt)/4)
	}
	for range 3 {
		w.runSmoothly(time.Millisecond) // for what was acknowledged and not yet read
	}
	failures := w.audit()
	check(weather.restarts || failures == 0, "%d flows failed, though contact was never lost", failures)
	total.failures += failures
	for _, a := range w.ledger {
		total.datagrams += int(a.placed)
		if report := a.sender.Report(); report != nil && !a.dropped {
			total.inDoubt += report.InDoubt
		}
	}
}

// launchWholeWindow puts more on the wire than a receive queue will take.
func (w *world) launchWholeWindow() {
	h := w.hosts[0]
	h.write(0, 0, labelLen)
	w.runSmoothly(0)
	for range window / wire.MaxPayload {
		h.write(0, 0, wire.MaxPayload)
		h.send(1 << 30)
	}
}

func (w *world) step(weather weather) {
	r := w.rand
	h, port := w.hosts[r.IntN(2)], r.IntN(portCount)
	if weather.bulk {
		port = 0
	}
	bytes, size := 1+r.IntN(1<<r.IntN(18)), labelLen+r.IntN(1<<r.IntN(11))
	burst := 1 + r.IntN(4)
	if weather.bulk {
		bytes, size, burst = bytes<<10, wire.MaxPayload-size*500, 4*burst
	}
	switch n := r.IntN(200); {
	case n < 40:
		for to := r.IntN(portCount); burst > 0; burst-- {
			h.write(port, to, size)
		}
	case n < 75:
		h.send(bytes)
	case n < 110:
		h.carry(bytes)
	case n < 150:
		h.receive(bytes, h.sockets[port])
	case n < 165:
		if s := h.sockets[port]; s != nil && !s.paused {
			h.readQueue(s, r.IntN(10))
		}
	case n < 172:
		h.announceCongestion()
	case n < 180:
		w.connect()
	case n < 184:
		w.pass(time.Duration(r.IntN(20)) * time.Millisecond)
	case n < 188:
		w.runSmoothly(0)
	default:
		w.fault(h, port, weather)
	}
	if s := h.sockets[port]; s != nil && !w.asLinux {
		check(s.inbox.Excess() <= inbox.Overshoot+inbox.Cost(wire.MaxPayload), "a receive queue is over its bound")
	}
}

func (w *world) fault(h *host, port int, weather weather) {
	switch n := w.rand.IntN(16); {
	case n < 5:
		h.conn.reset()
	case n < 7:
		if s := h.sockets[port]; s != nil {
			s.paused = !s.paused
		}
	case n < 8:
		h.cancel(port, w.rand.IntN(portCount))
	case n < 9:
		if s := h.sockets[port]; s != nil && s.flows[0] != nil {
			h.session.Solicit(&s.flows[0].sender)
		}
	case n < 10:
		w.stall(weather)
	case !weather.restarts:
	case n < 12:
		h.closeSocket(port)
	case n < 15:
		h.bind(port)
	default:
		h.crash()
	}
}

// stall takes the link down. Unless flows may fail, contact is re-established
// for long enough to count, even for flows whose readers are paused.
func (w *world) stall(weather weather) {
	length := time.Duration(w.rand.Int64N(int64(timeout * 2 / 3)))
	if weather.restarts {
		length *= 3
	}
	w.downSince = w.now
	for range 8 {
		w.pass(length / 8)
	}
	w.downSince = Never
	for i := 0; i < 8 && !weather.restarts; i++ {
		w.runSmoothly(500 * time.Millisecond)
	}
}

func runSchedules(t *testing.T, count int, weather weather) (total tally) {
	seed := *firstSeed
	defer func() {
		switch failure := recover().(type) {
		case nil:
		case violation:
			t.Fatalf("%s\nreplay with -run %s -seed %d -schedules 1", failure, t.Name(), seed)
		default:
			t.Errorf("seed %d", seed)
			panic(failure)
		}
	}()
	for ; seed < *firstSeed+max(count, 1); seed++ {
		simulate(seed, weather, &total)
	}
	t.Logf("%d schedules: %+v", count, total)
	if count > 10 && total.datagrams < 10*count {
		t.Errorf("only %d datagrams arrived, so the schedules test little", total.datagrams)
	}
	return total
}

func TestSimulatedCutsAndStallsAreRepairedUnseen(t *testing.T) {
	before := retransmitted.Load()
	runSchedules(t, *schedules, weather{})
	if *schedules > 10 && retransmitted.Load() == before {
		t.Error("no schedule needed a replay")
	}
}

func TestSimulatedRestartsAreReported(t *testing.T) {
	total := runSchedules(t, *schedules, weather{restarts: true})
	if *schedules > 10 && (total.failures == 0 || total.inDoubt == 0) {
		t.Error("no schedule left a datagram in doubt")
	}
}

func TestSimulatedCutsTowardLinuxAreRepairedUnseen(t *testing.T) {
	before := duplicates.Load()
	runSchedules(t, *schedules/4, weather{asLinux: true})
	if *schedules > 1000 && duplicates.Load() == before {
		t.Error("no schedule replayed a datagram that had arrived")
	}
}

func TestSimulatedOverflowIsSentAgain(t *testing.T) {
	before := deferredByRoom.Load()
	runSchedules(t, *schedules/500, weather{bulk: true})
	if *schedules >= 10_000 && deferredByRoom.Load() == before {
		t.Error("no schedule overflowed a receive queue")
	}
}
