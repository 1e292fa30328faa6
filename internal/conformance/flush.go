package conformance

import (
	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var flushTests = []test{
	theErrorStateFlushesEverythingInOrder, aRequestPostedAfterTheErrorIsFlushedOnce,
	requestsRacingWithTheErrorCompleteOnce, aClosedQueuePairCompletesAndTouchesNothing,
}

func theErrorStateFlushesEverythingInOrder(t *rig.T) {
	a, b := t.RC()
	t.Must(a.QP.Err())
	sends := emptySends(10)
	sends[3].Flags = verbs.Unsignalled
	a.Post(sends...)
	for _, wr := range sends {
		a.Recv(100+wr.ID, nil)
	}
	awaitRNR(t, a, b)
	a.MoveTo(verbs.StateError)
	t.WantText(a.QP.Err())
	for _, wr := range sends {
		a.Completes(a.SendCQ, wr.ID, verbs.StatusFlushed)
		a.Completes(a.RecvCQ, 100+wr.ID, verbs.StatusFlushed)
	}
	t.Quiet(a.SendCQ)
}

func aRequestPostedAfterTheErrorIsFlushedOnce(t *rig.T) {
	a, b := usedPair(t)
	local, remote := a.Buffer(8), b.Buffer(8)
	a.MoveTo(verbs.StateError)
	for id := range uint64(3 * a.QP.Config().Cap.SendWR) {
		wr := remote.Request(dataOps[id%5], 0, local.All())
		wr.ID, wr.Flags = id, verbs.Unsignalled*verbs.SendFlags(id%2)
		a.Fails(wr, verbs.StatusFlushed)
		a.Recv(^id, local.All())
		a.Completes(a.RecvCQ, ^id, verbs.StatusFlushed)
	}
	t.Quiet(a.SendCQ)
	t.Quiet(a.RecvCQ)
	local.Check()
	remote.Check()
}

func requestsRacingWithTheErrorCompleteOnce(t *rig.T) {
	const count = 100
	for round := range uint64(10) {
		a, b := usedPair(t)
		local, remote := a.Buffer(20_000), b.Buffer(20_000)
		t.Together(func() {
			for id := range uint64(count) {
				wr := remote.Request(oneSidedOps[id%2], 0, local.All())
				wr.ID = id
				a.Post(wr)
				a.Recv(id, nil)
			}
		}, func() {
			status := verbs.StatusSuccess
			for id := range uint64(count) {
				if id == round*3 {
					a.MoveTo(verbs.StateError)
				}
				wc := t.Next(a.SendCQ)
				t.Want(wc.ID == id && (wc.Status == status || wc.Status == verbs.StatusFlushed), "request %d: got %+v after %q", id, wc, status)
				status = wc.Status
			}
		})
		for id := range uint64(count) {
			a.Completes(a.RecvCQ, id, verbs.StatusFlushed)
		}
		n, err := a.SendCQ.Poll(make([]verbs.WC, 1))
		t.Want(n == 0 && err == nil, "a request completed twice (%v)", err)
	}
}

func aClosedQueuePairCompletesAndTouchesNothing(t *rig.T) {
	a, b := usedPair(t)
	local, remote := a.Buffer(4*mib), b.Buffer(4*mib)
	for range 8 {
		a.Post(remote.Request(verbs.OpRead, 0, local.All()))
	}
	a.Recv(1, local.All())
	t.Must(a.QP.Close())
	copy(local.Bytes(), local.Model())
	t.Quiet(a.RecvCQ)
	local.Check()
}
