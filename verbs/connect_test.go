package verbs_test

import (
	"errors"
	"net/netip"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var (
	goodEndpoints = map[string]verbs.Endpoint{
		"0000:000000:000000:::":               {},
		"0001:00abcd:fffffe:fe80::1":          {LID: 1, QPN: 0xABCD, PSN: 0xFFFFFE, GID: verbs.GID{0xFE, 0x80, 15: 1}},
		"ffff:ffffff:000010:::ffff:127.0.0.1": {LID: 0xFFFF, QPN: 0xFFFFFF, PSN: 16, GID: verbs.GIDOf(netip.MustParseAddr("127.0.0.1"))},
	}
	badEndpoints = []string{
		"", "1:2:3", "1:2:3:", "10000:2:3:::1", "1:1000000:3:::1", "1:2:1000000:::1", "-1:2:3:::1", "1:2:3:name", "\x1b[2J",
		strings.Repeat("1:", 5000),
	}
)

func TestEndpointText(t *testing.T) {
	for text, want := range goodEndpoints {
		var got verbs.Endpoint
		if err := got.UnmarshalText([]byte(text + "\n")); err != nil || got != want || want.String() != text {
			t.Errorf("%q gave %v and error %v, want %v", text, got, err, want)
		}
	}
	for _, text := range badEndpoints {
		if err := new(verbs.Endpoint).UnmarshalText([]byte(text)); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func FuzzEndpointUnmarshalText(f *testing.F) {
	for text := range goodEndpoints {
		f.Add([]byte(text))
	}
	for _, text := range badEndpoints {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var first, second verbs.Endpoint
		if err := first.UnmarshalText(text); err != nil {
			unprintable := strings.ContainsFunc(err.Error(), func(r rune) bool { return !strconv.IsPrint(r) })
			if !errors.Is(err, syscall.EINVAL) || unprintable || len(err.Error()) > 1000 || first != second {
				t.Fatalf("got %v and error %q", first, err)
			}
			return
		}
		again, err := first.MarshalText()
		if err := errors.Join(err, second.UnmarshalText(again)); err != nil || second != first || first.QPN|first.PSN >= 1<<24 {
			t.Fatalf("%v came back as %v, with error %v", first, second, err)
		}
	})
}

// With the longest timer, waiting it out for every message would exceed the test's patience.
func TestAPostedReceiveEndsTheRNRWaitAtOnce(t *testing.T) {
	rig.OnEach(t, eachLink, func(t *rig.T) {
		a, b := t.RC(func(attr *verbs.QPAttr) { attr.MinRNRTimer = 0 })
		for id := range uint64(200) {
			before := a.Device.Counters().RNRNaksReceived
			a.Post(verbs.SendWR{ID: id})
			t.Eventually("the Send finds no receive", func() bool { return a.Device.Counters().RNRNaksReceived > before })
			b.Recv(id, nil)
			a.Sent(id)
			b.Received(id)
		}
	})
}

func TestManyQueuePairsEachCarryAMessage(t *testing.T) {
	rig.OnEach(t, eachLink, func(t *rig.T) {
		const size = 64
		count := map[string]int{"shm": 10_000, "iwarp": 300}[t.Target.Link]
		near, far := t.Host(), t.Host()
		sent, received := near.CQ(count), far.CQ(count)
		src, dst := near.Buffer(count*size), far.Buffer(count*size)
		var senders, receivers []*rig.End
		for i := range count {
			a, b := near.End(verbs.QPConfig{SendCQ: sent, RecvCQ: sent}), far.End(verbs.QPConfig{SendCQ: received, RecvCQ: received})
			t.Connect(a, b)
			b.Recv(uint64(i), dst.Part(i*size, size))
			senders, receivers = append(senders, a), append(receivers, b)
		}
		for i, a := range senders {
			a.Post(verbs.SendWR{ID: uint64(i), SGL: src.Part(i*size, size)})
		}
		for cq, ends := range map[*verbs.CQ][]*rig.End{sent: senders, received: receivers} {
			for range count {
				wc := t.Next(cq)
				t.Want(wc.Err == nil && ends[wc.ID] != nil && wc.QPN == ends[wc.ID].QP.Num(), "got %+v", wc)
				ends[wc.ID] = nil
			}
		}
		dst.Expect(0, src.Bytes())
	})
}

func TestEndsThatDisagreeAboutSharedMemoryAreToldSo(tt *testing.T) {
	t := rig.New(tt, rig.SharedMemory)
	a, b := t.Host().End(verbs.QPConfig{}), rig.New(tt, rig.Network).Host().End(verbs.QPConfig{})
	t.WantError(b.QP.Connect(a.QP.Endpoint()), syscall.EINVAL, "WEFT_SHM")
	t.Must(a.QP.Connect(b.QP.Endpoint()))
	a.Fails(verbs.SendWR{}, verbs.StatusRetryExceeded, "WEFT_SHM")
}

func TestEitherEndCanForbidDirectCopies(tt *testing.T) {
	t := rig.New(tt, rig.Allocator)
	private := rig.RingsOnly
	private.Alloc = true
	a, b := t.Host().End(verbs.QPConfig{}), rig.New(tt, private).Host().End(verbs.QPConfig{})
	t.Connect(a, b)
	for from, to := range map[*rig.End]*rig.End{a: b, b: a} {
		from.Reaches(to)
		src, dst := from.Buffer(mib), to.Buffer(mib)
		from.Do(dst.Request(verbs.OpWrite, 0, src.All()))
		dst.Expect(0, src.Bytes())
		counters := from.Device.Counters()
		t.Want(counters.MappedCopies+counters.CrossProcessCopies == 0, "the counters are %+v", counters)
	}
}

// Spinning away a time slice for each message would exceed the test's patience.
func TestTwoBusyPollersShareOneProcessor(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	rig.OnEach(t, eachLink, func(t *rig.T) {
		a, b := t.RC()
		spin := func(cq *verbs.CQ) {
			var out [1]verbs.WC
			for n, err := 0, error(nil); n == 0; n, err = cq.Poll(out[:]) {
				t.Must(errors.Join(err, t.Context().Err()))
			}
			t.Must(out[0].Err)
		}
		play := func(e *rig.End) {
			for range 4000 {
				e.Recv(0, nil)
				e.Post(verbs.SendWR{})
				spin(e.RecvCQ)
				spin(e.SendCQ)
			}
		}
		t.Together(func() { play(a) }, func() { play(b) })
	})
}
