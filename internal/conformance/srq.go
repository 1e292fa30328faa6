package conformance

import (
	"slices"
	"syscall"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var srqTests = []test{
	queuePairsShareAReceiveQueue, anSRQRaisesItsLimitEventOnce, aFailedQueuePairLeavesItsSRQToOthers, anSRQRefusesWhatDoesNotFit,
	aResizedSRQKeepsItsReceives,
}

// sharing connects senders to receivers that have one SRQ, in a domain other than theirs.
func sharing(t *rig.T, count int) (srq *verbs.SRQ, owner *rig.Host, senders, receivers []*rig.End) {
	t.Helper()
	hub := t.Host()
	owner = hub.OtherDomain()
	srq = owner.SRQ(verbs.SRQAttr{WR: 8, SGE: 2})
	for range count {
		a, b := t.Host().End(verbs.QPConfig{}), hub.End(verbs.QPConfig{SRQ: srq})
		t.Connect(a, b)
		senders, receivers = append(senders, a), append(receivers, b)
	}
	return srq, owner, senders, receivers
}

func postEmpty(t *rig.T, srq *verbs.SRQ, count uint64) {
	t.Helper()
	for id := range count {
		t.Must(srq.PostRecv(verbs.RecvWR{ID: id}))
	}
}

func queuePairsShareAReceiveQueue(t *rig.T) {
	const count, size = 4, mib + 1 // long enough for the messages to interleave
	srq, owner, senders, receivers := sharing(t, count)
	var messages, buffers []*rig.Buffer
	for _, a := range senders {
		messages = append(messages, a.Buffer(size))
		a.Post(verbs.SendWR{SGL: messages[len(messages)-1].All()})
		awaitRNR(t, a, receivers[0])
	}
	for id := range uint64(count) {
		buffers = append(buffers, owner.Buffer(size))
		t.Must(srq.PostRecv(verbs.RecvWR{ID: id, SGL: buffers[id].All()}))
	}
	for i, b := range receivers {
		wc := t.Next(b.RecvCQ)
		t.Want(wc.Err == nil && wc.QPN == b.QP.Num() && wc.Len == size && wc.ID < count, "got %+v", wc)
		buffers[wc.ID].Expect(0, messages[i].Bytes())
		senders[i].Sent(0)
	}
}

func anSRQRaisesItsLimitEventOnce(t *rig.T) {
	srq, owner, senders, receivers := sharing(t, 2)
	postEmpty(t, srq, 8)
	consume := func(first, end uint64) {
		for id := first; id < end; id++ {
			senders[id%2].Do(verbs.SendWR{})
			receivers[id%2].Received(id)
		}
	}
	t.Must(srq.SetLimit(5))
	consume(0, 3)
	owner.NoEvent(verbs.EventSRQLimit)
	t.Want(srq.Attr().Limit == 5, "before the event the attributes are %+v", srq.Attr())
	consume(3, 4)
	t.Want(owner.Event(verbs.EventSRQLimit).SRQ == srq, "the event is for another object")
	t.Want(srq.Attr().Limit == 0, "after the event the attributes are %+v", srq.Attr())
	consume(4, 7)
	owner.NoEvent(verbs.EventSRQLimit)
	t.Must(srq.SetLimit(1))
	consume(7, 8)
	owner.Event(verbs.EventSRQLimit)
}

func aFailedQueuePairLeavesItsSRQToOthers(t *rig.T) {
	srq, owner, senders, receivers := sharing(t, 2)
	postEmpty(t, srq, 2)
	receivers[0].MoveTo(verbs.StateError)
	t.Want(owner.Event(verbs.EventLastWQE).QP == receivers[0].QP, "the event is for another object")
	t.Quiet(receivers[0].RecvCQ)
	senders[1].Do(verbs.SendWR{})
	receivers[1].Received(0)

	senders[1].Fails(verbs.SendWR{SGL: senders[1].Buffer(1).All()}, verbs.StatusRemoteInvalidRequest)
	receivers[1].Completes(receivers[1].RecvCQ, 1, verbs.StatusLocalLength)
	t.Want(owner.Event(verbs.EventLastWQE).QP == receivers[1].QP, "the event is for another object")
}

func anSRQRefusesWhatDoesNotFit(t *rig.T) {
	srq, owner, _, receivers := sharing(t, 1)
	attr := srq.Attr()
	t.WantError(receivers[0].QP.PostRecv(verbs.RecvWR{}), syscall.EINVAL, "SRQ|shared")
	wantRefusal(t, srq.PostRecv(verbs.RecvWR{SGL: slices.Repeat(owner.Buffer(1).All(), attr.SGE+1)}), 0, syscall.EINVAL)
	wantRefusal(t, srq.PostRecv(make([]verbs.RecvWR, attr.WR+1)...), attr.WR, verbs.ErrQueueFull)
	t.WantError(srq.SetLimit(attr.WR+1), syscall.EINVAL, "limit")
	t.WantError(srq.SetLimit(-1), syscall.EINVAL, "limit")
}

func aResizedSRQKeepsItsReceives(t *rig.T) {
	srq, owner, senders, receivers := sharing(t, 1)
	var buffers []*rig.Buffer
	post := func(count int) {
		for range count {
			dst := owner.Buffer(100)
			t.Must(srq.PostRecv(verbs.RecvWR{ID: uint64(len(buffers)), SGL: slices.Concat(dst.Part(0, 30), dst.Part(30, 70))}))
			buffers = append(buffers, dst)
		}
	}
	consume := func(first, end uint64) {
		for id := first; id < end; id++ {
			src := senders[0].Buffer(100)
			senders[0].Do(verbs.SendWR{SGL: src.All()})
			receivers[0].Received(id)
			buffers[id].Expect(0, src.Bytes())
		}
	}
	post(8)
	consume(0, 5)
	post(5) // round the end of the ring
	t.WantError(srq.Resize(7), syscall.EINVAL, "holds 8")
	t.WantError(srq.Resize(owner.Device.Attr().MaxWR+1), syscall.EINVAL, "WR")
	t.Must(srq.Resize(20))
	post(12)
	consume(5, 22)

	t.Must(srq.SetLimit(4))
	t.WantError(srq.Resize(3), syscall.EINVAL, "limit")
	t.Must(srq.SetLimit(0))
	t.Must(srq.Resize(3))
	t.Want(srq.Attr() == verbs.SRQAttr{WR: 3, SGE: 2}, "the attributes are %+v", srq.Attr())
	wantRefusal(t, srq.PostRecv(verbs.RecvWR{}), 0, verbs.ErrQueueFull)
	consume(22, 25)
}
