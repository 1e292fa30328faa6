package iwarp

import (
	"bytes"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/sock"
)

func TestEveryKindOfPacketCrosses(t *testing.T) {
	a, b := nativePair(t)
	if want := (link.Traits{Name: "iwarp", Native: true, RFC7306: true}); a.Traits() != want || !a.Source().Costly() {
		t.Errorf("traits are %+v, want %+v and a costly source", a.Traits(), want)
	}
	data := pattern(5)
	for _, c := range []arrival{
		{link.Packet{Op: link.Send, Seq: 0xFFFFFFFE}, data},
		{link.Packet{Op: link.Send, Seq: 0xFFFFFFFF, Flags: link.Solicited | link.WantsAck}, nil},
		{link.Packet{Op: link.Send, Seq: 0, Flags: link.HasImm | link.Solicited, Imm: 0x01020304}, data},
		{link.Packet{Op: link.Send, Seq: 1, Flags: link.Invalidates, Imm: 7}, data},
		{link.Packet{Op: link.Send, Seq: 2, Flags: link.Invalidates | link.Solicited, Imm: 8}, data},
		{link.Packet{Op: link.Write, Seq: 3, Flags: link.WantsAck, RKey: 9, Addr: 1 << 40, Length: 5}, data},
		{link.Packet{Op: link.Write, Seq: 4}, nil},
		{link.Packet{Op: link.Read, Seq: 5, RKey: 1, Addr: 2 << 40, Length: 3, Tag: 4, TagAddr: 5 << 40}, nil},
		{link.Packet{Op: link.FetchAdd, Seq: 6, RKey: 1, Addr: 2 << 40, Operand: 3 << 40, Tag: 4}, nil},
		{link.Packet{Op: link.CompareSwap, Seq: 7, RKey: 1, Addr: 2 << 40, Operand: 3 << 40, Compare: 5 << 40, Tag: 4}, nil},
		{link.Packet{Op: link.ReadResponse, Tag: 4, TagAddr: 5 << 40}, data},
		{link.Packet{Op: link.ReadResponse, Tag: 4}, nil},
		{link.Packet{Op: link.AtomicResponse, Tag: 4, Operand: 6 << 40}, nil},
		{link.Packet{Op: link.Ack, Ack: 77}, nil},
		{link.Packet{Op: link.AckRequest}, nil},
		{link.Packet{Op: link.Nak, Seq: 78, Fault: link.NoReceive, RNRTimer: 12}, nil},
		{link.Packet{Op: link.Ready}, nil},
		{link.Packet{Op: link.Disconnect, Fault: link.TooLong}, nil},
		{link.Packet{Op: link.Send, Seq: 8}, data},
	} {
		want := c.Packet
		want.Flags |= whole
		b.send(c.Packet, c.payload) // the responder may speak first
		a.expect(want, c.payload)
		a.send(c.Packet, c.payload)
		b.expect(want, c.payload)
	}
}

func TestLargestPacketFitsItsOverhead(t *testing.T) {
	p := link.Packet{Op: link.CompareSwap, Flags: link.First | link.HasAck, Seq: 9}
	var f frames
	for _, p.Op = range []link.Op{link.CompareSwap, link.Write} {
		p.Flags |= link.HasImm
		(&encoder{native: true}).encode(&f, make([]byte, 0, 1024), &p, 1, true)
		if overhead := len(f.bytes) - 1; overhead > maxOverhead {
			t.Errorf("op %d takes %d bytes beyond its payload, which is over %d", p.Op, overhead, maxOverhead)
		}
	}
}

func TestAckPrecedesTheRequestThatCarriesIt(t *testing.T) {
	a, b := nativePair(t)
	a.send(link.Packet{Op: link.Send, Flags: link.HasAck, Seq: 5, Ack: 9}, nil)
	b.expect(link.Packet{Op: link.Ack, Flags: whole, Ack: 9}, nil)
	b.expect(link.Packet{Op: link.Send, Flags: whole, Seq: 5}, nil)
}

func TestWriteWithImmediateIsOneRequest(t *testing.T) {
	a, b := nativePair(t)
	const flags = link.HasImm | link.Solicited | link.WantsAck
	for seq, size := range []int{0, 3, 200_000} {
		a.send(link.Packet{Op: link.Write, Flags: flags, Seq: uint32(seq), RKey: 4, Addr: 1000, Imm: 42}, pattern(size))
		want := link.Packet{
			Op: link.Write, Flags: flags | link.Last, Seq: uint32(seq), RKey: 4, Addr: 1000 + uint64(size), Offset: uint32(size), Imm: 42,
		}
		if last, payload := b.message(); last != want || !bytes.Equal(payload, pattern(size)) {
			t.Fatalf("%d bytes ended with %+v, want %d with %+v", len(payload), last, size, want)
		}
	}
}

func TestLongMessagesArriveWhole(t *testing.T) {
	a, b := nativePair(t)
	seq, limit := uint32(0), a.inspect().maxPayload
	for _, size := range []int{smallBuffer - 20, limit - 1, limit, limit + 1, sock.GatherBytes, 2*maxBatch + 1} {
		data := pattern(size)
		for _, op := range []link.Op{link.Send, link.Write, link.ReadResponse} {
			a.send(link.Packet{Op: op, Seq: seq}, data)
			last, payload := b.message()
			if last.Op != op || !bytes.Equal(payload, data) || op.IsRequest() && last.Seq != seq {
				t.Fatalf("op %d of %d bytes arrived as %d bytes ending in %+v", op, size, len(payload), last)
			}
			seq++
		}
	}
}

func TestAbandonedMessageIsResent(t *testing.T) {
	for _, p := range []link.Packet{{Op: link.Send}, {Op: link.Write, Flags: link.HasImm}, {Op: link.ReadResponse}} {
		for _, seq := range []uint32{0, 1} { // the same message again, and the one that the receiver would count
			a, b := nativePair(t)
			p.Flags |= link.First
			p.Seq = 0
			a.Begin()
			room, _ := a.Reserve(a, &p, 1<<20)
			a.Commit()
			a.End()
			if got := b.next(); got.Flags&whole != link.First || len(got.payload) != len(room) {
				t.Fatalf("the first piece arrived as %+v", got.Packet)
			}
			p.Seq = seq
			a.send(p, pattern(9))
			if last, payload := b.message(); !bytes.Equal(payload, pattern(9)) || p.Op.IsRequest() && last.Seq != seq {
				t.Fatalf("op %d: the resend arrived as %d bytes ending in %+v", p.Op, len(payload), last)
			}
		}
	}
}

func TestReservationThatIsNotCommittedHasNoEffect(t *testing.T) {
	a, b := nativePair(t)
	a.Begin()
	a.Reserve(a, &link.Packet{Op: link.Send, Flags: link.First | link.HasAck, Seq: 99}, 1<<20)
	a.End()
	a.Begin()
	a.Reserve(a, &link.Packet{Op: link.Read, Flags: link.First, Seq: 7}, 0)
	a.push(&link.Packet{Op: link.Send, Flags: link.First, Seq: 8}, pattern(3))
	a.End()
	b.expect(link.Packet{Op: link.Send, Flags: whole, Seq: 8}, pattern(3))
}

func TestStreamsInBothDirectionsKeepTheirOrder(t *testing.T) {
	a, b := nativePair(t)
	const count = 20_000
	data := pattern(3000)
	var senders sync.WaitGroup
	for _, e := range []*end{a, b} {
		senders.Go(func() {
			for i := range count {
				e.send(link.Packet{Op: link.Send, Seq: uint32(i)}, data[:i*i%len(data)])
			}
		})
	}
	for i := range count {
		for _, e := range []*end{a, b} {
			if last, payload := e.message(); last.Seq != uint32(i) || !bytes.Equal(payload, data[:i*i%len(data)]) {
				t.Fatalf("message %d arrived as %d bytes ending in %+v", i, len(payload), last)
			}
		}
	}
	senders.Wait()
}

// pausedPair's second end reads nothing until it is started.
func pausedPair(t *testing.T) (a, b *end) {
	engine := newEngine(t)
	initiator, responder := connPair(t)
	return newEnd(t, engine, initiator), newEnd(t, engine, responder)
}

func TestSlowReaderStopsAndResumesTheSender(t *testing.T) {
	a, b := pausedPair(t)
	a.out.watchdog.patience = 50 * time.Millisecond
	a.Start()
	data := pattern(1 << 20)
	p, rest := a.fill(data)
	if held := a.inspect().buf; held.len() > sock.GatherBytes {
		t.Errorf("the link holds %d bytes", held.len())
	}
	a.tell(link.Packet{Op: link.Ack, Ack: 3})
	if b.Source().Poll(&link.Round{}) {
		t.Error("a link received before Start")
	}
	time.Sleep(time.Second) // many times the patience, and longer than TCP delays an acknowledgement

	acks, received := 0, 0
	b.onReceive = func(_ *link.Round, p *link.Packet, payload []byte) {
		switch {
		case p.Op == link.Ack:
			acks++
		case int(p.Seq)*len(data)+int(p.Offset) != received || !bytes.HasPrefix(data[p.Addr:], payload):
			t.Errorf("after %d bytes came %+v", received, *p)
		}
		received += len(payload)
	}
	b.Start()
	a.resume(p, rest)
	a.detach()
	if end := b.awaitBreak(); !end.Orderly || acks != 1 || received != int(p.Seq+1)*len(data) {
		t.Errorf("%d bytes of %d messages and %d acks arrived before %+v", received, p.Seq+1, acks, end)
	}
}

func TestBatchIsBounded(t *testing.T) {
	a, b := nativePair(t)
	b.locked(func() { b.onReceive = func(*link.Round, *link.Packet, []byte) {} })
	a.Begin()
	a.out.batchBytes = maxBatch - 1 // a real batch might fill the socket first
	rest, done := a.push(&link.Packet{Op: link.Send, Flags: link.First}, make([]byte, 100_000))
	a.End()
	if done || len(rest) == 100_000 {
		t.Fatalf("%d bytes were left, want all but one packet", len(rest))
	}
	await(t, "Resume", a.resumed)
}

func TestFullRoundLeavesTheRestForTheNext(t *testing.T) {
	a, b := pausedPair(t)
	a.Start()
	var seqs []uint32
	b.onReceive = func(r *link.Round, p *link.Packet, _ []byte) {
		seqs = append(seqs, p.Seq)
		r.N = len(r.Out)
	}
	b.started.Store(true) // and not watched, so that only callers drain
	sent, cutShort := uint32(0), false
	// A round is full only once callers have claimed the source, by polling often.
	for deadline := time.Now().Add(patience); !cutShort && time.Now().Before(deadline); {
		a.Begin()
		for range 3 {
			a.push(&link.Packet{Op: link.Send, Flags: link.First, Seq: sent}, nil)
			sent++
		}
		a.push(&link.Packet{Op: link.AckRequest}, nil) // has the batch written at once
		a.End()
		for before, after := 0, 0; after < int(sent)/3*4; {
			b.locked(func() { before = len(seqs) })
			found := b.Source().Poll(&link.Round{Out: make([]provider.WC, 1)})
			b.locked(func() { after = len(seqs) })
			cutShort = cutShort || found && after == before+1
		}
	}
	if !cutShort {
		t.Fatal("no round stopped when it was full")
	}
	b.locked(func() {
		for i, seq := range seqs {
			if i%4 < 3 && seq != uint32(i/4*3+i%4) {
				t.Fatalf("packet %d has number %d", i, seq)
			}
		}
	})
}

func TestIdleLinkHoldsNoBufferAndRunsNoTimer(t *testing.T) {
	a, b := pausedPair(t)
	a.out.watchdog.patience = 50 * time.Millisecond
	a.Start()
	b.Start()
	a.send(link.Packet{Op: link.Send}, pattern(300_000))
	b.message()
	eventually(t, "the sender is idle", func() bool { o := a.inspect(); return o.buf.chunk == nil && !o.watchdog.running })
	if b.Source().Close(); b.in.buf.chunk != nil {
		t.Error("the receiver kept its buffer")
	}
}

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	a, b := nativePair(t)
	done := make(chan struct{}, 1)
	b.locked(func() {
		b.onReceive = func(_ *link.Round, p *link.Packet, _ []byte) {
			if p.Flags&link.Last != 0 {
				done <- struct{}{}
			}
		}
	})
	p := new(link.Packet)
	for _, data := range [][]byte{pattern(64), pattern(20_000)} {
		if allocs := testing.AllocsPerRun(500, func() {
			*p = link.Packet{Op: link.Send, Flags: link.First, Seq: p.Seq + 1}
			a.try(p, data)
			<-done
		}); allocs > 0 {
			t.Errorf("%v allocations for each message of %d bytes", allocs, len(data))
		}
	}
}

func TestDetachSendsWhatWasCommitted(t *testing.T) {
	a, b := pausedPair(t)
	a.Start()
	data := pattern(1 << 20)
	p, rest := a.fill(data)
	a.tell(link.Packet{Op: link.Disconnect})
	b.send(link.Packet{Op: link.Send}, data[:100]) // unread input must not cause a reset
	received, disconnected := 0, false
	b.onReceive = func(_ *link.Round, p *link.Packet, payload []byte) {
		received, disconnected = received+len(payload), p.Op == link.Disconnect
	}
	a.detach()
	b.Start()
	b.awaitBreak()
	if want := int(p.Seq+1)*len(data) - len(rest); received != want || !disconnected {
		t.Errorf("%d of %d bytes arrived; the Disconnect was last: %v", received, want, disconnected)
	}
}

func TestDetachFromInsideReceive(t *testing.T) {
	a, b := nativePair(t)
	nak := link.Packet{Op: link.Nak, Flags: whole, Fault: link.UnknownKey}
	b.locked(func() {
		b.onReceive = func(*link.Round, *link.Packet, []byte) {
			b.Tell(&nak)
			b.Detach(b)
		}
	})
	a.send(link.Packet{Op: link.Write}, pattern(10))
	a.expect(nak, nil)
	if end := a.awaitBreak(); !end.Orderly || end.Status != provider.StatusRetryExceeded {
		t.Errorf("the link ended with %+v", end)
	}
	if _, done := a.try(&link.Packet{Op: link.Send}, nil); done {
		t.Error("a broken link took a packet")
	}
	a.expectNoMore()
}

func TestDetachedLinksLeaveNoDescriptor(t *testing.T) {
	engine := newEngine(t)
	descriptors := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
	before := descriptors()
	// Both ends of the first pair are full, and neither peer of the second ever closes.
	initiator, responder := connPair(t)
	a, b := newEnd(t, engine, initiator), newEnd(t, engine, responder)
	a.fill(pattern(1 << 20))
	b.fill(pattern(1 << 20))
	initiator, mute := connPair(t)
	c := newEnd(t, engine, initiator)
	c.Start()
	for _, e := range []*end{a, b, c} {
		e.detach()
	}
	engine.Running.Wait()
	mute.Close()
	if after := descriptors(); after != before {
		t.Errorf("%d descriptors became %d", before, after)
	}
}

func TestFloodOfLastWordsBreaksTheLink(t *testing.T) {
	a, _ := pausedPair(t)
	a.Start()
	a.fill(pattern(1 << 20))
	for !a.inspect().muted {
		a.tell(link.Packet{Op: link.Ack})
	}
	if end := a.awaitBreak(); end.Orderly || !strings.Contains(end.Cause, "reads nothing") {
		t.Errorf("the link ended with %+v", end)
	}
}

func TestVanishedHostIsNoticed(t *testing.T) {
	a, b := pausedPair(t)
	a.out.watchdog.patience = 100 * time.Millisecond
	a.Start()
	check(unix.SetsockoptInt(b.tcp.FD(), unix.IPPROTO_IP, unix.IP_MINTTL, 255)) // its kernel drops every segment
	a.send(link.Packet{Op: link.Send}, pattern(10))
	if end := a.awaitBreak(); end.Orderly || !strings.Contains(end.Cause, "stopped answering") {
		t.Errorf("the link ended with %+v", end)
	}
	check(unix.SetsockoptInt(b.tcp.FD(), unix.IPPROTO_IP, unix.IP_MINTTL, 0))
}
