package verbs_test

import (
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

// faultyHost opens the target's device with faults.
func faultyHost(t *rig.T, spec string) *rig.Host {
	t.Helper()
	faults, err := verbs.ParseFaults(spec)
	t.Must(err)
	target := t.Target
	target.Config.Faults = faults
	return rig.New(t, target).Host()
}

// faultyPair connects a queue pair that has faults to one that has none.
func faultyPair(t *rig.T, typ verbs.QPType, spec string, tune ...rig.Tuning) (faulty, sound *rig.End) {
	t.Helper()
	faulty, sound = faultyHost(t, spec).End(verbs.QPConfig{Type: typ}), t.Host().End(verbs.QPConfig{Type: typ})
	t.Connect(faulty, sound, tune...)
	return faulty, sound
}

// shortBudget is the retry budget that shortRetries sets.
const shortBudget = 3 * (4096 << 12) * time.Nanosecond

func shortRetries(attr *verbs.QPAttr) { attr.Timeout, attr.RetryCount = 12, 2 }

// tuneRunning changes the retries of a queue pair in RTS, which package cm may have connected.
func tuneRunning(t *rig.T, e *rig.End, tune rig.Tuning) {
	t.Helper()
	e.MoveTo(verbs.StateSQD)
	attr := e.QP.Attr()
	tune(&attr)
	t.Must(e.QP.Modify(attr, verbs.AttrTimeout|verbs.AttrRetryCount))
	e.MoveTo(verbs.StateRTS)
}

func wantInjected(t *rig.T, err error, mentions ...string) {
	t.Helper()
	t.WantError(err, verbs.ErrInjected, append(mentions, "injected")...)
}

func wantAtLeast(t *rig.T, least time.Duration, since time.Time) {
	t.Helper()
	took := time.Since(since)
	t.Want(took >= least, "it took %v, want at least %v", took, least)
}

func onEachUnreliable(t *testing.T, test func(*rig.T, verbs.QPType)) {
	for _, typ := range []verbs.QPType{verbs.UC, verbs.UD} {
		t.Run(typ.String(), func(t *testing.T) { rig.OnEach(t, eachLink, func(t *rig.T) { test(t, typ) }) })
	}
}

// numbered makes a Send carry a number, in the way that the short cuts would take.
func numbered(wr verbs.SendWR, number uint64) verbs.SendWR {
	wr.ID, wr.Flags, wr.SGL = number, verbs.Inline, []verbs.SGE{{Buf: binary.NativeEndian.AppendUint64(nil, number)}}
	return wr
}

// An inbox takes numbered messages.
type inbox struct {
	*rig.End
	t      *rig.T
	buffer *rig.Buffer
}

const inboxSlot = verbs.GRHLen + 8

func newInbox(t *rig.T, e *rig.End, receives int) inbox {
	in := inbox{e, t, e.Buffer(receives * inboxSlot)}
	for i := range receives {
		e.Recv(uint64(i), in.buffer.Part(i*inboxSlot, inboxSlot))
	}
	return in
}

func (in inbox) next() uint64 {
	in.t.Helper()
	wc := in.t.Next(in.RecvCQ)
	in.t.Must(wc.Err)
	return binary.NativeEndian.Uint64(in.buffer.Bytes()[wc.ID*inboxSlot+uint64(wc.Len)-8:])
}

func (in inbox) want(number uint64) {
	in.t.Helper()
	got := in.next()
	in.t.Want(got == number, "message %d arrived, want %d", got, number)
}

func TestFaultDelayHoldsEveryKindOfRequest(t *testing.T) {
	rig.OnEach(t, allTargets, func(t *rig.T) {
		a, b := faultyPair(t, verbs.RC, "delay=5ms")
		local, remote := a.Buffer(8), b.Buffer(8)
		b.Recv(0, remote.All())
		for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpWrite, verbs.OpRead, verbs.OpFetchAdd} {
			start := time.Now()
			a.Do(remote.Request(op, 0, local.All()))
			wantAtLeast(t, 5*time.Millisecond, start)
		}
		t.Want(!t.Target.Alloc || a.Device.Counters().MappedCopies > 0, "no request was a direct copy")
	})
}

func TestFaultDelayDoesNotBlockPosting(t *testing.T) {
	rig.OnEach(t, byHand, func(t *rig.T) {
		a, b := faultyPair(t, verbs.RC, "delay=1h")
		remote := b.Buffer(8)
		a.Post(remote.Request(verbs.OpWrite, 0, a.Buffer(8).All()))
		t.Quiet(a.SendCQ)
		remote.Check()
		a.MoveTo(verbs.StateError)
		a.Completes(a.SendCQ, 0, verbs.StatusFlushed)
	})
}

func TestFaultJitterKeepsOrder(t *testing.T) {
	rig.OnEach(t, eachLink, func(t *rig.T) {
		for _, typ := range []verbs.QPType{verbs.RC, verbs.UC, verbs.UD} {
			a, b := faultyPair(t, typ, "jitter=10ms")
			in, send := newInbox(t, b, 50), a.SendTo(b, nil)
			for i := range uint64(50) {
				a.Post(numbered(send, i))
			}
			for i := range uint64(50) {
				a.Sent(i)
				in.want(i)
			}
		}
	})
}

// What arrives must be the same on each link and type, and whether the sender pauses or not.
func TestFaultLossRepeats(t *testing.T) {
	survivors := []uint64{2, 5, 8, 12, 13, 14, 15, 16, 17, 19}
	onEachUnreliable(t, func(t *rig.T, typ verbs.QPType) {
		for _, pause := range []time.Duration{0, 200 * time.Microsecond} {
			a, b := faultyPair(t, typ, "seed=7,loss=50%")
			in, send := newInbox(t, b, 20), a.SendTo(b, nil)
			for i := range uint64(20) {
				a.Do(numbered(send, i))
				time.Sleep(pause)
			}
			for _, number := range survivors {
				in.want(number)
			}
			t.Quiet(b.RecvCQ)
		}
	})
}

func TestFaultLossTakesUCWritesButHidesNoMistake(t *testing.T) {
	rig.OnEach(t, byHand, func(t *rig.T) {
		a, b := faultyPair(t, verbs.UC, "loss=100%")
		local, remote := a.Buffer(64), b.Buffer(64)
		a.Do(remote.Request(verbs.OpWrite, 0, local.All()))
		t.Quiet(b.RecvCQ)
		remote.Check()
		a.Fails(verbs.SendWR{SGL: []verbs.SGE{{Buf: local.Bytes(), LKey: local.LKey() + 1}}}, verbs.StatusLocalProtection)
	})
}

func TestFaultLossSparesRC(t *testing.T) {
	rig.OnEach(t, eachLink, func(t *rig.T) {
		a, b := faultyPair(t, verbs.RC, "loss=100%")
		a.Reaches(b)
	})
}

func TestFaultRNRRepeatsAndLosesNothing(t *testing.T) {
	const messages = 60
	var naks []uint64
	rig.OnEach(t, allTargets, func(t *rig.T) {
		b, a := faultyPair(t, verbs.RC, "seed=3,rnr=30%")
		in := newInbox(t, b, messages)
		for i := range uint64(messages) {
			a.Post(numbered(verbs.SendWR{}, i))
		}
		for i := range uint64(messages) {
			in.want(i)
			a.Sent(i)
		}
		naks = append(naks, a.Device.Counters().RNRNaksReceived, b.Device.Counters().RNRNaksSent)
	})
	if len(naks) > 0 && (naks[0] == 0 || slices.Min(naks) != slices.Max(naks)) {
		t.Errorf("the counts of RNR Naks are %v, want them all alike and above 0", naks)
	}
}

func TestFaultRNRObeysItsTimerAndRetries(t *testing.T) {
	rig.OnEach(t, eachLink, func(t *rig.T) {
		for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpWriteImm} {
			b, a := faultyPair(t, verbs.RC, "rnr=100%", func(attr *verbs.QPAttr) { attr.RNRRetry, attr.MinRNRTimer = 3, 20 })
			local, remote := a.Buffer(100*kib), b.Buffer(100*kib)
			b.Recv(0, remote.All())
			a.Do(remote.Request(verbs.OpWrite, 0, local.All())) // which needs no receive
			start := time.Now()
			a.Fails(remote.Request(op, 0, local.All()), verbs.StatusRNRRetryExceeded, "after 3 retries")
			wantAtLeast(t, 3*10240*time.Microsecond, start)
			wantInjected(t, a.QP.Err())
			naks := a.Device.Counters().RNRNaksReceived
			t.Want(naks == 4, "%d RNR Naks came, want 4", naks)
			b.WantState(verbs.StateRTS)
		}
	})
}

func TestFaultQPError(t *testing.T) {
	rig.OnEach(t, allTargets, func(t *rig.T) {
		a, b := faultyPair(t, verbs.RC, "qp-error=3")
		local, remote := a.Buffer(8), b.Buffer(5*8)
		a.Recv(9, local.All())
		for i := range 5 {
			wr := remote.Request(verbs.OpWrite, 8*i, local.All())
			wr.ID, wr.Flags = uint64(i), verbs.Unsignalled // the first three must still not be flushed
			a.Post(wr)
		}
		wantInjected(t, a.Completes(a.SendCQ, 3, verbs.StatusFlushed).Err)
		a.Completes(a.SendCQ, 4, verbs.StatusFlushed)
		a.Completes(a.RecvCQ, 9, verbs.StatusFlushed)
		event := a.Event(verbs.EventQPFatal)
		t.Want(event.QP == a.QP, "the event is for %v", event.QP)
		wantInjected(t, event.Err)
		remote.Expect(0, slices.Repeat(local.Bytes(), 3))

		b.Post(verbs.SendWR{})
		wantInjected(t, t.Next(b.SendCQ).Err)
	})
}

func TestFaultQPErrorCountsAgainAfterReset(t *testing.T) {
	rig.OnEach(t, eachLink, func(t *rig.T) {
		a, b := faultyPair(t, verbs.UD, "qp-error=1")
		for range 2 {
			a.Reaches(b)
			a.Fails(a.SendTo(b, nil), verbs.StatusFlushed, "injected")
			a.WantState(verbs.StateError)
			a.MoveTo(verbs.StateReset)
			a.BringUp(verbs.Endpoint{})
		}
	})
}

func TestFaultPeerDeath(t *testing.T) {
	rig.OnEach(t, allTargets, func(t *rig.T) {
		a, b := faultyPair(t, verbs.RC, "peer-death=1")
		tuneRunning(t, a, shortRetries)
		a.Reaches(b)
		local, remote := a.Buffer(8), b.Buffer(8)
		a.Recv(9, local.All())
		start := time.Now()
		a.Post(remote.Request(verbs.OpWrite, 0, local.All()), verbs.SendWR{ID: 1})
		wantInjected(t, a.Completes(a.SendCQ, 0, verbs.StatusRetryExceeded).Err, "peer is dead")
		wantAtLeast(t, shortBudget, start)
		a.Completes(a.SendCQ, 1, verbs.StatusFlushed)
		a.Completes(a.RecvCQ, 9, verbs.StatusFlushed)
		remote.Check()
		for _, conn := range []*cm.Conn{a.Conn, b.Conn} {
			if conn != nil {
				t.Eventually("the connection ends", func() bool { return conn.Err() != nil })
				wantInjected(t, conn.Err())
			}
		}
	})
}

func TestFaultDeadPeerIsNotHeard(t *testing.T) {
	rig.OnEach(t, byHand, func(t *rig.T) {
		a, b := faultyPair(t, verbs.RC, "peer-death=1")
		tuneRunning(t, a, func(attr *verbs.QPAttr) { attr.Timeout = 0 })
		tuneRunning(t, b, shortRetries)
		a.Reaches(b)
		source, target := b.Buffer(8), a.Buffer(16)
		b.Do(target.Request(verbs.OpWrite, 0, source.All()))
		a.Post(verbs.SendWR{})
		t.Quiet(a.SendCQ) // a timeout of 0 is for ever
		b.Fails(target.Request(verbs.OpWrite, 8, source.All()), verbs.StatusRetryExceeded, "injected")
		target.Expect(0, source.Bytes())
	})
}

func TestFaultPeerDeathOnUCIsSilent(t *testing.T) {
	rig.OnEach(t, eachLink, func(t *rig.T) {
		a, b := faultyPair(t, verbs.UC, "peer-death=1")
		a.Reaches(b)
		b.Recv(0, nil)
		a.Do(verbs.SendWR{})
		t.Quiet(b.RecvCQ)
		a.WantState(verbs.StateRTS)
	})
}
