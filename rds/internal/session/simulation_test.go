package session

import (
	"flag"
	"sync/atomic"
	"testing"

	"github.com/weft-rdma/weft/rds/internal/rdma"
)

const usualSchedules = 1600

var (
	schedules = flag.Int("schedules", usualSchedules, "how many schedules most simulations run")
	firstSeed = flag.Int("seed", 0, "the seed of the first schedule")
)

// An event is something that a simulation exists to bring about.
type event string

type tally map[event]int

const (
	delivered   event = "datagram delivered"
	flowFailed  event = "flow failed"
	leftInDoubt event = "datagram left in doubt"
	replayed    event = "record sent again"
	filtered    event = "duplicate dropped"
	overflowed  event = "receive queue overflowed"

	transferred    event = "transfer succeeded"
	transferLost   event = "transfer dropped"
	aborted        event = "transfer aborted"
	heldByWindow   event = "step held by the window"
	fenced         event = "datagram behind a fence"
	releasedMidway event = "region released under a transfer"
	usedTwice      event = "spent cookie refused"

	askedTooEarly     event = "port's process not attached"
	tookOverWithFlows event = "takeover with flows"
	gaveWay           event = "host gave way"
	portLost          event = "port lost"
	portOvertaken     event = "port claimed before it was given up"
	outOfCredit       event = "guest out of credit"
	backlogDropped    event = "record dropped for a backlog"
	forgeryDropped    event = "frame from another's port dropped"

	failedOver  event = "moved to the second path"
	readRemains event = "old path read after the peer moved"
)

var counted = map[event]*atomic.Uint64{
	replayed: retransmitted, filtered: duplicates, overflowed: deferredByRoom, backlogDropped: relayDrops, forgeryDropped: relayForged,
}

// simulate runs one in so many of the schedules, and fails unless they bring about each of the events.
func simulate(t *testing.T, oneIn int, weather weather, events ...event) {
	seed, count, total := *firstSeed, max(*schedules/oneIn, 1), tally{}
	defer func() {
		switch failure := recover().(type) {
		case nil:
		case violation:
			t.Fatalf("%s\nreplay with -run '%s$' -seed %d -schedules 1", failure, t.Name(), seed)
		default:
			t.Errorf("seed %d", seed)
			panic(failure)
		}
	}()
	for e, counter := range counted {
		total[e] -= int(counter.Load())
	}
	for weather.cramped = true; seed < *firstSeed+count; seed++ {
		w := newWorld(seed, weather)
		w.seen = total
		w.run()
	}
	for e, counter := range counted {
		total[e] += int(counter.Load())
	}
	t.Logf("%d schedules: %v", count, total)
	if *schedules < usualSchedules {
		return
	}
	if total[delivered] < 10*count {
		t.Errorf("only %d datagrams arrived, so the schedules test little", total[delivered])
	}
	for _, e := range events {
		if total[e] <= count/100 {
			t.Errorf("%q happened %d times in %d schedules", e, total[e], count)
		}
	}
}

func TestSimulatedCutsAndStallsAreRepairedUnseen(t *testing.T) {
	simulate(t, 1, weather{}, replayed)
}

func TestSimulatedRestartsAreReported(t *testing.T) {
	simulate(t, 1, weather{churn: true, outages: true}, flowFailed, leftInDoubt)
}

func TestSimulatedCutsTowardLinuxAreRepairedUnseen(t *testing.T) {
	simulate(t, 2, weather{linux: true}, filtered)
}

func TestSimulatedOverflowIsSentAgain(t *testing.T) {
	simulate(t, 200, weather{bulk: true}, overflowed)
}

func TestSimulatedTransfersHappenOnceAndBeforeTheirACKs(t *testing.T) {
	events := []event{transferred, aborted, heldByWindow, fenced, releasedMidway, usedTwice, replayed}
	for _, refusal := range []error{rdma.ErrBadCookie, rdma.ErrOutOfRange, rdma.ErrAccess, rdma.ErrMisaligned} {
		events = append(events, event(refusal.Error()))
	}
	simulate(t, 1, weather{rdma: true}, events...)
}

func TestSimulatedRestartsDropTransfersWithAReport(t *testing.T) {
	simulate(t, 1, weather{rdma: true, churn: true, outages: true}, transferred, transferLost, leftInDoubt)
}

func TestSimulatedFailoverIsUnseen(t *testing.T) {
	simulate(t, 2, weather{rdma: true, failover: true}, failedOver, readRemains, replayed, transferred)
}

func TestSimulatedGuestsOutlastStopsAndHandovers(t *testing.T) {
	simulate(t, 2, weather{guests: true, handover: true}, gaveWay, tookOverWithFlows, askedTooEarly, backlogDropped, forgeryDropped)
}

func TestSimulatedDeathsFailOnlyTheFlowsOfTheDead(t *testing.T) {
	simulate(t, 1, weather{guests: true, handover: true, churn: true, rdma: true, failover: true},
		tookOverWithFlows, portLost, portOvertaken, flowFailed, transferred, transferLost, backlogDropped, failedOver)
}

func TestSimulatedOutagesAmongGuestsAreReported(t *testing.T) {
	simulate(t, 4, weather{guests: true, handover: true, churn: true, rdma: true, failover: true, outages: true}, leftInDoubt, transferLost)
	simulate(t, 4, weather{guests: true, handover: true, churn: true, linux: true, outages: true}, leftInDoubt)
}

func TestSimulatedGuestsInBulkKeepToTheirCredit(t *testing.T) {
	simulate(t, 400, weather{guests: true, bulk: true, rdma: true}, outOfCredit, transferred)
}

func TestSimulatedGuestsReachLinuxThroughCuts(t *testing.T) {
	simulate(t, 4, weather{guests: true, linux: true}, replayed, filtered, forgeryDropped)
}

func TestSimulatedTakeoversTowardLinuxAreReported(t *testing.T) {
	simulate(t, 2, weather{guests: true, linux: true, handover: true, churn: true}, tookOverWithFlows, portLost, flowFailed, leftInDoubt)
}
