package conformance

import (
	"fmt"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var retryTests = []test{
	aFiniteRNRRetryCountFails, aLatePeerIsWaitedFor, anUnreachablePeerExhaustsTheRetries, emptyRequestsCrossThePSNWrap,
	anyMTUCarriesSizesAroundIt, aLowReadLimitQueuesTheExcess, readsBeyondThePeersLimitAreInvalid, aQueuePairConnectsToItself,
	aCompletedReceiveIsAcknowledgedBeforeItsQueuePairCloses,
}

func aFiniteRNRRetryCountFails(t *rig.T) {
	for _, retries := range []uint8{0, 1, 6} {
		for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpWriteImm} {
			a, b := t.RC(func(attr *verbs.QPAttr) { attr.RNRRetry, attr.MinRNRTimer = retries, 1 })
			failsInTurn(t, a, b, b.Buffer(8).Request(op, 0, a.Buffer(8).All()), verbs.StatusRNRRetryExceeded, "no receive")
			got, sent := a.Device.Counters().RNRNaksReceived, b.Device.Counters().RNRNaksSent
			t.Want(got == uint64(retries)+1 && sent == got, "%d retries drew %d RNR NAKs, of which %d arrived", retries, sent, got)
			b.WantState(verbs.StateRTS)
		}
	}
}

func aLatePeerIsWaitedFor(t *rig.T) {
	near, far := t.Host(), t.Host()
	for _, hosts := range [][2]*rig.Host{{near, far}, {far, near}} { // a link may treat its two ends differently
		a, b := hosts[0].End(verbs.QPConfig{}), hosts[1].End(verbs.QPConfig{})
		src, dst := a.Buffer(100), b.Buffer(100)
		a.BringUp(b.QP.Endpoint(), func(attr *verbs.QPAttr) { attr.Timeout = 0 })
		a.Post(dst.Request(verbs.OpWrite, 0, src.All()), verbs.SendWR{ID: 1})
		t.Must(b.QP.Init())
		b.Recv(2, nil)
		t.Quiet(a.SendCQ)
		dst.Check()
		b.BringUp(a.QP.Endpoint())
		a.Sent(0)
		a.Sent(1)
		b.Received(2)
		dst.Expect(0, src.Bytes())
	}
}

// The cases run together because a device may take seconds to give up.
func anUnreachablePeerExhaustsTheRetries(t *rig.T) {
	const retries = 3 * 4096 * time.Nanosecond << 12
	impatient := func(attr *verbs.QPAttr) { attr.Timeout, attr.RetryCount = 12, 2 }
	var waits []func()
	for _, peer := range []struct {
		mention string
		prepare func(a, b *rig.End)
	}{
		{"", func(_, b *rig.End) { t.Must(b.QP.Init()) }},
		{"", func(_, b *rig.End) { t.Must(b.QP.Close()) }},
		{"", func(a, b *rig.End) { b.BringUp(a.End(verbs.QPConfig{}).QP.Endpoint()) }},
		{"", func(a, b *rig.End) { b.BringUp(a.QP.Endpoint()); b.MoveTo(verbs.StateError) }},
		{"", func(a, b *rig.End) { b.BringUp(a.QP.Endpoint()); b.Reaches(a); b.MoveTo(verbs.StateReset) }},
		{"", func(a, b *rig.End) { b.BringUp(a.QP.Endpoint()); b.Reaches(a); t.Must(b.QP.Close()) }},
		{"PSN", func(a, b *rig.End) {
			b.BringUp(a.QP.Endpoint(), func(attr *verbs.QPAttr) { attr.RecvPSN = (attr.RecvPSN - 1000) & 0xFFFFFF })
		}},
	} {
		a, b := t.Host().End(verbs.QPConfig{}), t.Host().End(verbs.QPConfig{})
		src, dst := a.Buffer(8), b.Buffer(8)
		a.BringUp(b.QP.Endpoint(), impatient)
		peer.prepare(a, b)
		waits = append(waits, func() {
			a.WantState(verbs.StateRTS)
			posted := time.Now()
			a.Post(dst.Request(verbs.OpWrite, 0, src.All()), verbs.SendWR{ID: 1})
			a.Completes(a.SendCQ, 0, verbs.StatusRetryExceeded, peer.mention, rig.QPN(b.QP.Num()))
			t.Want(time.Since(posted) >= retries, "the request failed after %v, before its retries could run out", time.Since(posted))
			a.Completes(a.SendCQ, 1, verbs.StatusFlushed)
			dst.Check()
		})
	}
	t.Together(waits...)
}

func emptyRequestsCrossThePSNWrap(t *rig.T) {
	a, b := t.RC(func(attr *verbs.QPAttr) { attr.SendPSN, attr.RecvPSN = 0xFFFFFE, 0xFFFFFE })
	emptyRequests(t, a, b)
	manyReads(t, b, a)
}

func anyMTUCarriesSizesAroundIt(t *rig.T) {
	for mtu := 256; mtu <= t.Host().Port().MTU; mtu *= 4 {
		t.Run(fmt.Sprint(mtu), func(t *rig.T) {
			a, b := t.RC(func(attr *verbs.QPAttr) { attr.MTU = mtu })
			for _, op := range dataOps {
				for _, size := range around(mtu, 2*mtu) {
					transfer(t, a, b, op, size)
				}
			}
		})
	}
}

func aLowReadLimitQueuesTheExcess(t *rig.T) {
	for _, limit := range []int{1, 3} {
		a, b := t.RC(func(attr *verbs.QPAttr) { attr.IRD, attr.ORD = limit, limit })
		manyReads(t, a, b)
	}
}

// Only with a limit of 0 is the excess certain: a quick responder may keep up with any other.
func readsBeyondThePeersLimitAreInvalid(t *rig.T) {
	for _, op := range []verbs.Opcode{verbs.OpRead, verbs.OpFetchAdd} {
		a, b := t.RC(func(attr *verbs.QPAttr) { attr.IRD = 0 })
		local := a.Buffer(8)
		failsInTurn(t, a, b, b.Buffer(8).Request(op, 0, local.All()), verbs.StatusRemoteInvalidRequest, "IRD")
		wantResponderFailure(t, b, verbs.EventQPRequestError, "IRD")
		local.Check()

		// With no Reads of its own allowed, a request could never start.
		a, b = t.RC(func(attr *verbs.QPAttr) { attr.ORD = 0 })
		if err := a.QP.PostSend(b.Buffer(8).Request(op, 0, a.Buffer(8).All())); err != nil {
			t.WantError(err, syscall.EINVAL, "ORD")
		} else {
			a.Completes(a.SendCQ, 0, verbs.StatusLocalOperation, "ORD")
		}
	}
}

func aQueuePairConnectsToItself(t *rig.T) {
	e := t.Host().End(verbs.QPConfig{})
	t.Must(e.QP.Connect(e.QP.Endpoint()))
	for _, op := range dataOps {
		transfer(t, e, e, op, 10)
		transfer(t, e, e, op, 2*mib)
	}
}

func aCompletedReceiveIsAcknowledgedBeforeItsQueuePairCloses(t *rig.T) {
	for range 20 {
		a, b := t.RC()
		b.Recv(1, nil)
		a.Post(verbs.SendWR{ID: 2})
		b.Received(1)
		for _, closeIt := range []func() error{b.QP.Close, b.SendCQ.Close, b.RecvCQ.Close, b.PD.Close, b.Device.Close} {
			t.Must(closeIt())
		}
		a.Sent(2)
	}
}
