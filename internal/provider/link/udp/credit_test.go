package udp

import (
	"net/netip"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/weft-rdma/weft/internal/wire/datagram"
)

func peerNumber(i int) netip.AddrPort { return netip.AddrPortFrom(loopback.addr, uint16(i)) }

// A model is some senders, one receiver's socket, and the grants on their way back.
type model struct {
	now      time.Duration
	credits  []credit
	grants   [][]datagram.Control
	ledger   ledger
	socket   []queued
	buffered uint64
}

type queued struct {
	from  int
	cost  uint64
	probe datagram.Control // if cost is 0
}

func newModel(senders int) *model {
	return &model{credits: make([]credit, senders), grants: make([][]datagram.Control, senders), ledger: ledger{budget: unicastBuffer}}
}

func (m *model) send(from int, cost uint64, lost bool) bool {
	c := &m.credits[from]
	admitted := c.admits(cost, m.now)
	if admitted {
		if c.spend(cost); !lost {
			m.socket, m.buffered = append(m.socket, queued{from: from, cost: cost}), m.buffered+cost
		}
	}
	if c.probeDue() {
		if probe := c.probe(); !lost {
			m.socket = append(m.socket, queued{from: from, probe: probe})
		}
	}
	return admitted
}

func (m *model) drain(n int) {
	for ; n > 0 && len(m.socket) > 0; n-- {
		q := m.socket[0]
		if m.socket, m.buffered = m.socket[1:], m.buffered-q.cost; q.cost == 0 {
			m.grants[q.from] = append(m.grants[q.from], m.ledger.grant(peerNumber(q.from), q.probe.Position, m.now))
		}
	}
}

func (m *model) answer(to int, lost bool) {
	for _, grant := range m.grants[to] {
		if !lost {
			m.credits[to].accept(grant)
		}
	}
	m.grants[to] = nil
}

func TestCreditBoundsTheBufferAndTheWait(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		senders := rapid.IntRange(1, 6).Draw(t, "senders")
		m := newModel(senders)
		for range 300 {
			i, n := rapid.IntRange(0, senders-1).Draw(t, "sender"), rapid.IntRange(1, 60).Draw(t, "count")
			lost := rapid.IntRange(0, 9).Draw(t, "loss") == 9
			cost := datagram.Cost(rapid.SampledFrom([]int{datagram.MaxLen, 1000, 64}).Draw(t, "length"))
			for sent := 0; sent < n && m.send(i, cost, lost); sent++ {
				if limit := m.ledger.budget + uint64(senders)*initialWindow; m.buffered > limit {
					t.Fatalf("the socket holds %d, more than %d", m.buffered, limit)
				}
			}
			m.drain(rapid.IntRange(0, 60).Draw(t, "drained"))
			m.answer(rapid.IntRange(0, senders-1).Draw(t, "answered"), lost)
		}

		// Whatever was lost, one more probe mends it, even if the receiver is a new one.
		if rapid.Bool().Draw(t, "restarted") {
			m.ledger = ledger{budget: unicastBuffer}
		}
		m.now += probeEvery
		for i := range senders {
			m.send(i, minWindow, false)
			m.drain(len(m.socket))
			m.answer(i, false)
			if c := &m.credits[i]; c.held && !m.send(i, minWindow, false) || c.silent {
				t.Fatalf("sender %d did not recover: %+v", i, *c)
			}
		}

		// The receiver dies.
		for i := range senders {
			start := m.now
			for range 100 {
				for !m.send(i, minWindow, true) {
					if m.now += probeEvery; m.now-start > 250*time.Millisecond {
						t.Fatalf("sender %d is still held: %+v", i, m.credits[i])
					}
				}
			}
		}
	})
}

func TestPingPongIsNeverHeldAndSeldomProbes(t *testing.T) {
	for length, most := range map[int]int{64: 20, datagram.MaxLen: 100} {
		m, probes := newModel(1), 0
		for i := range 1000 {
			if !m.send(0, datagram.Cost(length), false) {
				t.Fatalf("datagram %d of %d bytes was held", i, length)
			}
			if probes += len(m.socket) - 1; i == 0 && probes > 0 {
				t.Error("a lone datagram came with a probe")
			}
			m.drain(2)
			m.answer(0, false)
		}
		if probes > most {
			t.Errorf("%d probes for 1000 datagrams of %d bytes", probes, length)
		}
	}
}

func TestSilentReceiverGetsFlowControlAgain(t *testing.T) {
	for name, revive := range map[string]func(*model){
		"by answering":  func(m *model) { m.drain(len(m.socket)); m.answer(0, false) },
		"after a pause": func(m *model) { m.now += lease },
	} {
		m := newModel(1)
		for ; !m.credits[0].silent; m.now += probeEvery {
			m.send(0, minWindow, false)
		}
		revive(m)
		for sent := 0; m.send(0, minWindow, false); sent++ {
			if sent == 100 {
				t.Fatalf("%s: nothing is held", name)
			}
		}
	}
}

func TestStateIsBounded(t *testing.T) {
	g, l := gate{credits: map[netip.AddrPort]*credit{}}, ledger{budget: unicastBuffer}
	for i := range 2 * maxReceivers {
		if c := g.creditFor(peerNumber(i), 0); c != nil {
			c.admits(minWindow, 0)
		}
		if grant := l.grant(peerNumber(i), 0, 0); i >= maxSenders && uint64(grant.Window) != minWindow {
			t.Fatalf("sender %d got %+v", i, grant)
		}
	}
	if len(g.credits) != maxReceivers {
		t.Errorf("%d credits, want %d", len(g.credits), maxReceivers)
	}
	if g.creditFor(peerNumber(maxReceivers), lease) == nil || len(g.credits) != 1 {
		t.Errorf("%d credits after all had lapsed, want only the new one", len(g.credits))
	}
}
