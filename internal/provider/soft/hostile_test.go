package soft

import (
	"bytes"
	"log/slog"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
)

// A fakeLink takes a few bytes at a time, while it has credit, and sends them nowhere.
type fakeLink struct {
	native  bool
	credit  int
	inBatch bool
	room    [24]byte
}

func (l *fakeLink) Begin() {
	if l.inBatch {
		panic("a batch within a batch would deadlock")
	}
	l.inBatch = true
}

func (l *fakeLink) Reserve(_ link.Owner, _ *link.Packet, size int) ([]byte, bool) {
	l.credit--
	return l.room[:min(size, len(l.room))], l.credit >= 0
}

func (l *fakeLink) End()              { l.inBatch = false }
func (l *fakeLink) Commit()           {}
func (l *fakeLink) Tell(*link.Packet) { l.Begin(); l.End() }
func (l *fakeLink) Detach(link.Owner) {}
func (l *fakeLink) Traits() link.Traits {
	return link.Traits{Name: "fake", Native: l.native, RFC7306: true}
}
func (l *fakeLink) Source() *link.Source { return nil }
func (l *fakeLink) String() string       { return "nobody" }

// An inputFunc is a link's receiving half that does only what a test tells it.
type inputFunc func(*link.Round)

func (f inputFunc) Drain(r *link.Round) (bool, bool) { f(r); return false, false }
func (inputFunc) Watch() bool                        { return true }
func (inputFunc) Unwatch() bool                      { return true }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func drawPacket(t *rapid.T, q *qp, key uint32) *link.Packet {
	near := func(label string, n uint32) uint32 {
		return n + uint32(rapid.SampledFrom([]int32{0, 0, 0, 0, 0, 0, -1, 1, -2, 8, 1 << 30}).Draw(t, label))
	}
	flags := link.Flags(rapid.OneOf(rapid.Byte(), rapid.Just(byte(link.First|link.Last))).Draw(t, "flags"))
	ops := rapid.OneOf(rapid.ByteRange(0, byte(link.Datagram)+1), rapid.SampledFrom([]byte{byte(link.Ack), byte(link.Nak)}))
	return &link.Packet{
		Op: link.Op(ops.Draw(t, "op")), Flags: flags,
		Fault: link.Fault(rapid.OneOf(rapid.ByteRange(1, 3), rapid.ByteRange(0, byte(link.Gone)+1)).Draw(t, "fault")), RNRTimer: rapid.Byte().Draw(t, "timer"),
		Seq: near("seq", rapid.SampledFrom([]uint32{q.expected, q.ackedSeq}).Draw(t, "base")), Ack: near("ack", q.nextSeq),
		Offset: near("offset", q.placed), RKey: near("key", key), Imm: key, Tag: near("tag", q.ackedSeq),
		Length: rapid.Uint32Range(0, 80).Draw(t, "length"), Addr: uint64(rapid.Int64Range(-8, 72).Draw(t, "addr")),
		TagAddr: uint64(near("tagAddr", q.readOffset)), Operand: 1,
	}
}

// Whatever a peer sends, and whenever the link fills, nothing outside the region
// changes, and each request completes exactly once and in order.
func TestAQueuePairSurvivesAnyPackets(t *testing.T) {
	d := must(Open(Config{Logger: slog.New(slog.DiscardHandler)})).(*device)
	defer d.Close()
	rapid.Check(t, func(t *rapid.T) {
		p, c := must(d.NewPD()), must(d.NewCQ(1000, nil))
		memory := make([]byte, 3*64)
		buf := memory[64:128]
		mr := must(p.Register(buf, 0, provider.LocalWrite|provider.RemoteAccess))
		typ := provider.QPType(rapid.ByteRange(0, 1).Draw(t, "type"))
		q := must(p.NewQP(provider.QPInit{Type: typ, SendCQ: c, RecvCQ: c, Cap: provider.QPCap{}.WithDefaults()}, t)).(*qp)
		defer func() { _, _, _, _ = q.Close(), mr.Deregister(), c.Close(), p.Close() }()
		key, _ := mr.Keys()
		l := &fakeLink{native: rapid.Bool().Draw(t, "native")}
		attr := provider.DefaultAttr(2)
		attr.State, attr.Timeout = provider.StateRTS, 0
		q.attach(l)
		q.enter(attr, 0)

		var sends, receives uint64
		for range rapid.IntRange(1, 60).Draw(t, "steps") {
			list := []provider.SGE{{Buf: buf[:rapid.SampledFrom([]int{0, 8, 8, 64, 65}).Draw(t, "size")], LKey: key}}
			switch rapid.IntRange(0, 5).Draw(t, "step") {
			case 0:
				n, _ := q.PostSend([]provider.SendWR{{ID: sends, Op: provider.Opcode(rapid.ByteRange(0, 8).Draw(t, "opcode")), SGL: list}})
				sends += uint64(n)
			case 1:
				n, _ := q.PostRecv([]provider.RecvWR{{ID: receives, SGL: list}})
				receives += uint64(n)
			case 2:
				q.mu.Lock()
				l.credit = rapid.IntRange(0, 20).Draw(t, "credit")
				q.stopTimer() // as if it had run out
				q.mu.Unlock()
				q.Resume()
			default:
				d.engine.NewSource(inputFunc(func(r *link.Round) {
					q.Enter()
					defer q.Leave(r)
					for range rapid.IntRange(1, 3).Draw(t, "packets") {
						q.Receive(r, l, drawPacket(t, q, key), bytes.Repeat([]byte{0xFF}, rapid.SampledFrom([]int{0, 8, 24, 64}).Draw(t, "payload")))
					}
				}), false).Poll(new(link.Round))
			}
			checkCounters(t, q)
		}
		if rapid.Bool().Draw(t, "broken") {
			q.Broken(l, &link.Break{Status: provider.StatusRetryExceeded})
		}
		if err := q.Modify(provider.QPAttr{State: provider.StateError}, provider.AttrState); err != nil {
			t.Fatal(err)
		}
		checkCompletions(t, c, sends, receives)
		if !bytes.Equal(memory[:64], make([]byte, 64)) || !bytes.Equal(memory[128:], make([]byte, 64)) {
			t.Fatalf("memory outside the region changed: %x", memory)
		}
	})
}

func checkCounters(t *rapid.T, q *qp) {
	q.mu.Lock()
	sq, reads := q.sq, q.reads
	q.mu.Unlock()
	if !slices.IsSorted([]uint32{sq.freed, sq.head, sq.next, sq.started, sq.tail}) || reads < 0 {
		t.Fatalf("the send queue is at %d, %d, %d, %d, %d, with %d Reads", sq.freed, sq.head, sq.next, sq.started, sq.tail, reads)
	}
}

func checkCompletions(t *rapid.T, c provider.CQ, sends, receives uint64) {
	out := make([]provider.WC, 1000)
	var next [2]uint64
	for _, wc := range out[:must(c.Poll(out))] {
		queue := 0
		if wc.Op >= provider.OpRecv {
			queue = 1
		}
		if wc.ID != next[queue] {
			t.Fatalf("%v %d completed in place of %d", wc.Op, wc.ID, next[queue])
		}
		next[queue]++
	}
	if next != [2]uint64{sends, receives} {
		t.Fatalf("%v completed, of %d requests and %d receives", next, sends, receives)
	}
}

func TestRNRDelaysAreInfiniBands(t *testing.T) {
	for code, microseconds := range map[uint8]int{0: 655360, 1: 10, 2: 20, 3: 30, 5: 60, 12: 640, 13: 960, 30: 327680, 31: 491520} {
		if got := rnrDelay(code); got != time.Duration(microseconds)*time.Microsecond {
			t.Errorf("code %d is %v, want %d µs", code, got, microseconds)
		}
	}
}

func TestANakForWhatWasAcknowledgedIsIgnored(t *testing.T) {
	d := must(Open(Config{Logger: slog.New(slog.DiscardHandler)})).(*device)
	p, c := must(d.NewPD()), must(d.NewCQ(10, nil))
	q := must(p.NewQP(provider.QPInit{SendCQ: c, RecvCQ: c, Cap: provider.QPCap{}.WithDefaults()}, t)).(*qp)
	defer func() { _, _, _, _ = q.Close(), c.Close(), p.Close(), d.Close() }()
	l := &fakeLink{native: true, credit: 10}
	attr := provider.DefaultAttr(2)
	attr.State = provider.StateRTS
	q.attach(l)
	q.enter(attr, 0)
	must(q.PostSend([]provider.SendWR{{}}))

	d.engine.NewSource(inputFunc(func(r *link.Round) {
		q.Enter()
		defer q.Leave(r)
		q.Receive(r, l, &link.Packet{Op: link.Ack, Ack: 1}, nil)
		q.Receive(r, l, &link.Packet{Op: link.Nak, Fault: link.NoReceive, Seq: 0}, nil)
	}), false).Poll(new(link.Round))
	if n := must(c.Poll(make([]provider.WC, 10))); n != 1 || q.paused || q.sq.next != q.sq.tail {
		t.Errorf("%d completions came, and the queue pair went back to request %d", n, q.sq.next)
	}
}
