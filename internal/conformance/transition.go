package conformance

import (
	"bytes"
	"runtime"
	"time"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

// These change a queue pair's state while traffic is under way.
var transitionTests = []test{
	thePeerGetsReadyInTheMiddleOfAMessage, thePeerClosesInTheMiddleOfATransfer, aBusySendQueueSaysWhenItHasDrained,
	anOldConnectionAcknowledgesNothingOfANewOne,
}

func thePeerGetsReadyInTheMiddleOfAMessage(t *rig.T) {
	near, far := t.Host(), t.Host()
	src, dst := near.Buffer(8*mib), far.Buffer(8*mib)
	for round := range 20 {
		a, b := near.End(verbs.QPConfig{}), far.End(verbs.QPConfig{})
		t.Must(b.QP.Init())
		b.Recv(1, dst.All())
		a.BringUp(b.QP.Endpoint())
		t.Together(func() { a.Post(verbs.SendWR{SGL: src.All()}) }, func() {
			time.Sleep(time.Duration(round) * 20 * time.Microsecond)
			b.BringUp(a.QP.Endpoint())
		})
		a.Sent(0)
		b.Received(1)
	}
	dst.Expect(0, src.Bytes())
}

// The request must end, either way, and the closed end's memory must stay as it is.
func thePeerClosesInTheMiddleOfATransfer(t *rig.T) {
	near, far := t.Host(), t.Host()
	local, remote := near.Buffer(8*mib), far.Buffer(8*mib)
	for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpRead} {
		a, b := near.End(verbs.QPConfig{}), far.End(verbs.QPConfig{})
		t.Connect(a, b)
		a.Reaches(b)
		b.Recv(0, remote.All())
		from, to := local.Bytes(), remote.Bytes()
		if op == verbs.OpRead {
			from, to = to, from
		}
		clear(to)
		from[0], from[len(from)-1] = 1, 1
		var lastAtClose byte
		t.Together(func() { a.Post(remote.Request(op, 0, local.All())) }, func() {
			for bytes.IndexByte(to[:1], 1) < 0 && t.Context().Err() == nil { // a call, so that it is read each time
				runtime.Gosched()
			}
			t.Must(b.QP.Close())
			lastAtClose = remote.Bytes()[len(to)-1]
		})
		wc := t.Next(a.SendCQ)
		t.Want(wc.Status == verbs.StatusRetryExceeded || wc.Err == nil && to[len(to)-1] == 1, "a %v completed as %+v", op, wc)
		t.Want(remote.Bytes()[len(to)-1] == lastAtClose, "a %v went on after Close", op)
	}
	copy(local.Model(), local.Bytes())
	copy(remote.Model(), remote.Bytes())
}

// converse trades small Sends quickly enough for acknowledgements to ride on the answers.
func converse(t *rig.T, a, b *rig.End, rounds int, afterLastSend func()) {
	bufA, bufB := a.Buffer(8), b.Buffer(8)
	spinOn := func(cq *verbs.CQ) {
		var out [1]verbs.WC
		for n := 0; n == 0 && t.Context().Err() == nil; {
			n, _ = cq.Poll(out[:])
		}
		t.Must(out[0].Err)
	}
	for round := range rounds {
		a.Recv(0, bufA.All())
		b.Recv(0, bufB.All())
		if a.Post(verbs.SendWR{SGL: bufA.All()}); round == rounds-1 {
			afterLastSend()
		}
		spinOn(b.RecvCQ)
		b.Post(verbs.SendWR{SGL: bufB.All(), Flags: verbs.Unsignalled})
		spinOn(a.RecvCQ)
		spinOn(a.SendCQ)
	}
	bufB.Expect(0, bufA.Bytes())
}

func aBusySendQueueSaysWhenItHasDrained(t *rig.T) {
	a, b := t.RC()
	converse(t, a, b, 100, func() {
		t.Must(a.QP.Modify(verbs.QPAttr{State: verbs.StateSQD}, verbs.AttrState|verbs.AttrNotifyDrained))
	})
	a.Event(verbs.EventSQDrained)
}

func anOldConnectionAcknowledgesNothingOfANewOne(t *rig.T) {
	a, b := t.RC()
	converse(t, a, b, 100, func() {})
	reconnect := func() {
		a.MoveTo(verbs.StateReset)
		b.MoveTo(verbs.StateReset)
		t.Connect(a, b)
	}
	reconnect()
	b.Recv(1, nil)
	a.Post(verbs.SendWR{Flags: verbs.Unsignalled})
	b.Received(1)
	reconnect()
	a.Post(verbs.SendWR{ID: 2})
	t.Quiet(a.SendCQ)
	b.Recv(3, nil)
	a.Sent(2)
}
