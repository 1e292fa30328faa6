package session

import (
	"errors"
	"testing"
	"time"

	"github.com/weft-rdma/weft/rds/internal/flow"
)

// These tests spell out schedules that the simulations find only rarely.

// newSharedWorld has ports 0 and 2 of each machine with one process, and port 1 with another, which hosts.
func newSharedWorld(weather weather) *world {
	w := newWorld(0, weather)
	for _, m := range w.machines {
		if weather.linux && m == w.machines[1] {
			break
		}
		m.processes = append(m.processes, nil)
		m.spawn(1)
		for _, port := range []int{0, 2} {
			m.sockets[port].close()
			m.processes[1].bind(port)
		}
	}
	w.runASecond()
	return w
}

func (w *world) runASecond() {
	for end := w.now + time.Second; w.now < end; {
		w.runSmoothly(checkEvery)
	}
}

func TestAFlowThatOpensWhileItsPortIsBoundAgainHearsOfItsEnd(t *testing.T) {
	w := newSharedWorld(weather{})
	a, b := w.machines[0], w.machines[1]
	guest := b.sockets[0].process
	b.sockets[0].close()
	guest.bind(0)
	a.sockets[1].write(0, labelLen)
	a.send(everything)
	a.carry(everything)
	b.receive(everything, nil) // before the host has heard that the first socket closed
	w.runASecond()

	guest.die()
	a.sockets[1].write(0, labelLen)
	w.runASecond()
	if r := w.ledger[0].sender.Report(); w.ledger[0].passed != 1 || r == nil || !errors.Is(r.Cause, flow.ErrPeerGone) {
		t.Fatalf("%d arrived, and the report is %+v", w.ledger[0].passed, r)
	}
}

func TestAHostThatReturnsDoesNotTrustItsOldNumbersTowardLinux(t *testing.T) {
	w := newSharedWorld(weather{linux: true})
	m := w.machines[0]
	first, second := m.sockets[1], m.sockets[0]
	m.giveWay()
	second.readFromHost(everything, nil)
	second.takePart()
	for range 10 {
		second.write(0, labelLen)
	}
	w.runASecond()
	m.giveWay()
	first.readFromHost(everything, nil)
	first.takePart()

	first.write(0, labelLen)
	m.other().receive(everything, nil)
	w.connect()
	m.send(everything)
	m.conn.reset()
	w.runASecond()
	if m.host != first.process || w.ledger[0].passed != 10 || w.ledger[1].passed != 1 {
		t.Fatalf("%d of 10 and %d of 1 arrived", w.ledger[0].passed, w.ledger[1].passed)
	}
}
