//go:build !race

package verbs_test

import (
	"testing"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

func wantNoAllocation(t *rig.T, what string, work func()) {
	t.Helper()
	for range 200 { // queues and links grow on first use
		work()
	}
	allocations := testing.AllocsPerRun(200, work)
	t.Want(allocations == 0, "%s makes %v allocations", what, allocations)
}

func TestPostingAndPollingAllocateNothing(t *testing.T) {
	rig.OnEach(t, allTargets, func(t *rig.T) {
		a, b := t.RC()
		local, remote := a.Buffer(100*kib), b.Buffer(100*kib)
		next := func(cq *verbs.CQ) { t.Must(rig.ErrOf(cq.Next(t.Context()))) }
		for _, size := range []int{8, 100 * kib} {
			buf := local.Bytes()[:size]
			wantNoAllocation(t, "a Send", func() {
				t.Must(b.QP.PostRecv(verbs.RecvWR{SGL: remote.SGL(remote.Bytes())}))
				t.Must(a.QP.PostSend(verbs.SendWR{SGL: []verbs.SGE{local.SGE(buf[:4]), local.SGE(buf[4:])}}))
				next(b.RecvCQ)
				next(a.SendCQ)
			})
			wantNoAllocation(t, "a list of one-sided requests", func() {
				t.Must(a.QP.PostSend(
					verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Unsignalled, SGL: local.SGL(buf), RemoteAddr: remote.Addr(), RKey: remote.RKey()},
					verbs.SendWR{Op: verbs.OpRead, Flags: verbs.Unsignalled, SGL: local.SGL(buf), RemoteAddr: remote.Addr(), RKey: remote.RKey()},
					verbs.SendWR{Op: verbs.OpFetchAdd, SGL: local.SGL(buf[:8]), RemoteAddr: remote.Addr(), RKey: remote.RKey()},
				))
				next(a.SendCQ)
			})
		}
		wantNoAllocation(t, "an inline Send from the stack, and Poll", func() {
			var message [32]byte
			var out [4]verbs.WC
			t.Must(b.QP.PostRecv(verbs.RecvWR{SGL: remote.SGL(remote.Bytes())}))
			t.Must(a.QP.PostSend(verbs.SendWR{Flags: verbs.Inline, SGL: []verbs.SGE{{Buf: message[:]}}}))
			t.Must(rig.ErrOf(b.RecvCQ.Wait(t.Context(), out[:])))
			t.Must(rig.ErrOf(b.RecvCQ.Poll(out[:])))
			next(a.SendCQ)
		})
	})
}

func TestDatagramsAndSharedReceivesAllocateNothing(t *testing.T) {
	rig.OnEach(t, eachLink, func(t *rig.T) {
		hub := t.Host()
		srq := hub.SRQ(verbs.SRQAttr{})
		a, b := t.Host().End(verbs.QPConfig{Type: verbs.UD}), hub.End(verbs.QPConfig{Type: verbs.UD, SRQ: srq})
		t.Connect(a, b)
		wr, dst := a.SendTo(b, a.Buffer(100).All()), b.Buffer(kib)
		wantNoAllocation(t, "a datagram", func() {
			t.Must(srq.PostRecv(verbs.RecvWR{SGL: dst.SGL(dst.Bytes())}))
			t.Must(a.QP.PostSend(wr))
			t.Must(rig.ErrOf(b.RecvCQ.Next(t.Context())))
			t.Must(rig.ErrOf(a.SendCQ.Next(t.Context())))
		})
	})
}
