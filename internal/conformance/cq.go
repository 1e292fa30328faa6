package conformance

import (
	"context"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

var cqTests = []test{
	pollingAloneMakesProgress, waitSleepsUntilACompletionOrItsContextEnds, armingAsksForOneNotification,
	watchingNotifiesOfCompletionsThatWereMissed,
	solicitedOnlyWakesForSolicitedMessagesAndErrors, resizingKeepsCompletions, oneCompletionTooManyOverflowsTheCQ,
	oneCQServesManyQueues, aReceiverThatStopsPollingStillAcknowledges,
}

// deliver completes receives at b, with IDs from first up to end, and leaves them in its CQ.
func deliver(a, b *rig.End, first, end uint64) {
	for id := first; id < end; id++ {
		b.Recv(id, nil)
		a.Do(verbs.SendWR{})
	}
}

func pollingAloneMakesProgress(t *rig.T) {
	a, b := t.RC()
	out := make([]verbs.WC, 3)
	poll := func(cq *verbs.CQ, out []verbs.WC) []verbs.WC {
		n, err := cq.Poll(out)
		t.Must(err)
		return out[:n]
	}
	t.Want(len(poll(a.SendCQ, out)) == 0, "a new CQ has a completion")
	const count = 10
	for id := range uint64(count) {
		b.Recv(id, nil)
	}
	a.Post(emptySends(count)...)
	for _, cq := range []*verbs.CQ{a.SendCQ, b.RecvCQ} {
		poll(cq, nil)
		next := uint64(0)
		t.Eventually("all are polled", func() bool {
			for _, wc := range poll(cq, out) {
				t.Want(wc.ID == next && wc.Err == nil, "got %+v, want request %d", wc, next)
				next++
			}
			return next == count
		})
	}
}

func waitSleepsUntilACompletionOrItsContextEnds(t *rig.T) {
	a, b := t.RC()
	t.WantError(rig.ErrOf(b.RecvCQ.Next(t.Briefly())), context.DeadlineExceeded)
	t.WantError(rig.ErrOf(b.RecvCQ.Wait(t.Context(), nil)), syscall.EINVAL)
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(rig.Moment, cancel)
	t.WantError(rig.ErrOf(b.RecvCQ.Next(ctx)), context.Canceled)

	// The pauses straddle the time for which a waiter spins before it sleeps.
	const rounds = 100
	t.Together(func() {
		for id := range uint64(rounds) {
			b.Received(id)
		}
	}, func() {
		for id := range uint64(rounds) {
			for start := time.Now(); time.Since(start) < time.Duration(id*id)*100; {
				continue
			}
			deliver(a, b, id, id+1)
		}
	})

	b.Recv(1, nil)
	b.MoveTo(verbs.StateError)
	wc, err := b.RecvCQ.Next(t.Context())
	t.WantError(err, verbs.StatusFlushed)
	t.Want(wc.ID == 1, "Next returned %+v with its error", wc)
}

func wantNotified(t *rig.T, cq *verbs.CQ, want bool) {
	t.Helper()
	ctx := t.Context()
	if !want {
		ctx = t.Briefly()
	}
	select {
	case <-cq.Notified():
		t.Want(want, "got a notification, want none")
	case <-ctx.Done():
		t.Want(!want, "got no notification")
	}
}

func armingAsksForOneNotification(t *rig.T) {
	a, b := t.RC()
	deliver(a, b, 0, 1)
	t.Eventually("the receive completes", func() bool { return b.Device.Counters().Receives == 1 })
	t.Must(b.RecvCQ.Arm(false))
	wantNotified(t, b.RecvCQ, false)
	deliver(a, b, 1, 2)
	wantNotified(t, b.RecvCQ, true)
	deliver(a, b, 2, 3)
	wantNotified(t, b.RecvCQ, false)

	// Nobody polls here until told to.
	for id := range uint64(100) {
		t.Must(a.SendCQ.Arm(false))
		t.Must(b.RecvCQ.Arm(false))
		b.Recv(id+3, nil)
		a.Post(verbs.SendWR{ID: id})
		wantNotified(t, a.SendCQ, true)
		wantNotified(t, b.RecvCQ, true)
		a.Sent(id)
		b.Received(id)
	}
}

func watchingNotifiesOfCompletionsThatWereMissed(t *rig.T) {
	a, b := t.RC()
	watch := func(solicitedOnly, want bool) {
		t.Must(provider.Unwrap(b.RecvCQ).Watch(solicitedOnly))
		provider.Unwrap(b.RecvCQ).Rest()
		wantNotified(t, b.RecvCQ, want)
	}
	deliver(a, b, 0, 1)
	t.Eventually("the receive completes", func() bool { return b.Device.Counters().Receives == 1 })
	watch(true, false)
	watch(false, true)
	b.Recv(1, nil)
	a.Do(verbs.SendWR{Flags: verbs.Solicited})
	t.Eventually("the solicited receive completes", func() bool { return b.Device.Counters().Receives == 2 })
	watch(true, true)
	deliver(a, b, 2, 3)
	for id := range uint64(3) {
		b.Received(id)
	}
	watch(false, false) // all have been taken
	deliver(a, b, 3, 4)
	wantNotified(t, b.RecvCQ, true)
	watch(false, false) // one is there, but it has had its notification
}

func solicitedOnlyWakesForSolicitedMessagesAndErrors(t *rig.T) {
	a, b := t.RC()
	t.Must(a.SendCQ.Arm(true))
	t.Must(b.RecvCQ.Arm(true))
	deliver(a, b, 0, 2)
	wantNotified(t, b.RecvCQ, false)
	src, dst := a.Buffer(100_000), b.Buffer(100_000)
	for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpSendImm, verbs.OpWriteImm} {
		b.Recv(0, dst.All())
		wr := dst.Request(op, 0, src.All())
		wr.Flags = verbs.Solicited
		a.Do(wr)
		wantNotified(t, b.RecvCQ, true)
		t.Must(b.RecvCQ.Arm(true))
	}
	wantNotified(t, a.SendCQ, false)

	// A request for any completion overrides one for solicited ones, in either order.
	t.Must(b.RecvCQ.Arm(false))
	t.Must(b.RecvCQ.Arm(true))
	deliver(a, b, 0, 1)
	wantNotified(t, b.RecvCQ, true)

	t.Must(b.RecvCQ.Arm(true))
	b.Recv(0, nil)
	b.MoveTo(verbs.StateError)
	wantNotified(t, b.RecvCQ, true)
}

// pairWithRecvCQ gives b a small CQ for its receives, and returns that CQ's true size.
func pairWithRecvCQ(t *rig.T) (a, b *rig.End, size uint64) {
	t.Helper()
	receiver := t.Host()
	a, b = t.Host().End(verbs.QPConfig{}), receiver.End(verbs.QPConfig{RecvCQ: receiver.CQ(6)})
	t.Connect(a, b)
	t.Want(b.RecvCQ.Size() >= 6, "a CQ for 6 holds %d", b.RecvCQ.Size())
	return a, b, uint64(b.RecvCQ.Size())
}

func resizingKeepsCompletions(t *rig.T) {
	a, b, size := pairWithRecvCQ(t)
	deliver(a, b, 0, 3)
	for id := range uint64(3) {
		b.Received(id)
	}
	deliver(a, b, 0, size) // full, and wrapped round
	t.Eventually("the CQ is full", func() bool { return b.Device.Counters().Receives == 3+size })
	for _, bad := range []int{int(size) - 1, 0, -1, b.Device.Attr().MaxCQE + 1} {
		t.WantError(b.RecvCQ.Resize(bad), syscall.EINVAL)
	}
	t.Must(b.RecvCQ.Resize(100))
	t.Want(b.RecvCQ.Size() >= 100, "a CQ for 100 holds %d", b.RecvCQ.Size())
	deliver(a, b, size, 100)
	for id := range uint64(100) {
		if id == 98 {
			t.Must(b.RecvCQ.Resize(2))
		}
		b.Received(id)
	}
	a.Reaches(b)
}

func oneCompletionTooManyOverflowsTheCQ(t *rig.T) {
	a, b, size := pairWithRecvCQ(t)
	deliver(a, b, 0, size)
	b.NoEvent(verbs.EventCQOverflow)
	b.Recv(size, nil)
	a.Post(verbs.SendWR{})
	event := b.Event(verbs.EventCQOverflow)
	t.Want(event.CQ == b.RecvCQ && event.Err != nil, "got event %+v", event)
	for id := range size {
		b.Received(id)
	}
	t.WantText(rig.ErrOf(b.RecvCQ.Poll(make([]verbs.WC, 1))), "overflow")
	t.WantText(rig.ErrOf(b.RecvCQ.Next(t.Context())), "overflow")
	t.Eventually("the queue pair fails", func() bool { return b.QP.Attr().State == verbs.StateError })
	b.NoEvent(verbs.EventCQOverflow)
}

func oneCQServesManyQueues(t *rig.T) {
	const peers = 5
	hub := t.Host()
	cq := hub.CQ(2 * peers)
	missing := map[verbs.WC]bool{}
	for id := range uint64(peers) {
		near, far := hub.End(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}), t.Host().End(verbs.QPConfig{})
		t.Connect(near, far)
		near.Recv(id, nil)
		far.Recv(0, nil)
		near.Post(verbs.SendWR{ID: id})
		far.Post(verbs.SendWR{})
		missing[verbs.WC{ID: id, QPN: near.QP.Num(), Op: verbs.OpSend}] = true
		missing[verbs.WC{ID: id, QPN: near.QP.Num(), Op: verbs.OpRecv}] = true
	}
	for len(missing) > 0 {
		wc := t.Next(cq)
		key := verbs.WC{ID: wc.ID, QPN: wc.QPN, Op: wc.Op, Status: wc.Status}
		t.Want(missing[key], "unexpected completion %+v", wc)
		delete(missing, key)
	}
}

// A device may leave its work to a caller that polls busily, and must take it back.
func aReceiverThatStopsPollingStillAcknowledges(t *rig.T) {
	const rounds = 1000
	a, b := t.RC()
	b.Recv(0, nil)
	t.Together(func() {
		for range rounds {
			a.Do(verbs.SendWR{})
		}
	}, func() {
		for range rounds {
			b.Recv(0, nil)
			b.Received(0)
		}
	})
	transfer(t, a, b, verbs.OpRead, 100)
	a.Do(verbs.SendWR{})
}
