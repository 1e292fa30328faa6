package session

import (
	"runtime"
	"testing"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
)

func liveHeap() int {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// A Resume frees the answers that a flow keeps, but not those that wait for the connection.
func TestAPeerThatConfirmsAnswersWithoutReadingThemHoldsBoundedMemory(t *testing.T) {
	const size = 1 << 20
	s := newScript(t, Weft)
	stream := fromWeft(wire.Open, 0, nil)
	for seq := range uint32(3 * maxKeptPerPeer / size) {
		stream = append(stream, stepFrame(seq, wire.StepHeader{Op: wire.OpRead, Flags: wire.StepFirst | wire.StepLast, Len: size})...)
		stream = append(stream, fromWeft(wire.Resume, seq, nil)...)
	}
	stream = s.grant(make([]byte, size), stream)
	before := liveHeap()
	s.feed(stream)
	if grown, served := liveHeap()-before, int(s.session.Received); grown > 2*maxKeptPerPeer || served*size <= maxKeptPerFlow {
		t.Errorf("the heap grew by %d MiB for %d Reads", grown>>20, served)
	}
	s.reconnect(Linux) // which frees it all
}

// A Write waits with nothing outstanding when its receiver's port is congested.
func TestAWriteThatWaitsPartWayKeepsItsFlow(t *testing.T) {
	for name, interrupt := range map[string]func(script){
		"a reconnect": func(s script) { s.reconnect(Weft) },
		"a long wait": func(s script) {
			for range 3 {
				s.world.now += idleFlowLife
				if err := s.session.Tick(s.world.now, s.world.now); err != nil {
					s.t.Fatal(err)
				}
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScript(t, Weft)
			log := &outcomeLog{account: s.flowTo(0)}
			sender := &log.sender
			sender.Owner, sender.Pace.WritePiece = log, 8
			acknowledge := func(records uint32) {
				ack := sender.header
				ack.Kind, ack.Arg, ack.Seq = wire.Ack, 0, records
				s.output()
				s.feed(weftFrame(ack, nil))
			}
			write := flow.Transfer{Op: wire.OpWrite, Local: [][]byte{filler[:16]}, Len: 16, Silent: true, Notify: flow.NotifyAll}
			acknowledge(0)
			sender.PutStep(&write)
			if acknowledge(1); sender.Outstanding() {
				t.Fatal("the first step is still outstanding")
			}
			if interrupt(s); sender.HasEnded() {
				t.Fatal("the flow ended")
			}
			acknowledge(1)
			last := sender.PutStep(&write)
			if acknowledge(2); !last || sender.Acked != 2 || sender.HasEnded() || len(log.tokens) != 1 {
				t.Fatalf("%d steps are acknowledged, with %d outcomes and the report %+v", sender.Acked, len(log.tokens), sender.Report())
			}
		})
	}
}
