package conformance

import (
	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var windowTests = []test{
	aWindowGrantsOnlyItsRangeAndRights, aWindowsKeyCanBeRevoked, aType1WindowServesItsDomainAndAType2ItsQueuePair,
	aType2WindowTakesAKeyAndOffsets, aSendRightAfterABindMayCarryItsKey, badBindsFail, onlyAType2WindowCanBeInvalidated,
	aRetriedSendDoesNotRepeatTheBindsBehindIt, aBindCompletesBehindAnUnsignalledSend, aRetriedSendIsNotBlamedForWhatIsBehindIt,
}

const windowAt, windowLen = 64, 128

// A window is bound at b, for Writes from a, to part of a region that has no remote rights of its own.
type window struct {
	t      *rig.T
	a, b   *rig.End
	region *rig.Buffer
	mw     *verbs.MW
	key    uint32
}

func newWindow(t *rig.T, kind verbs.MWType) *window {
	t.Helper()
	w := &window{t: t}
	w.a, w.b = usedPair(t)
	w.region = w.b.BufferWith(256, verbs.LocalWrite|verbs.WindowBind)
	w.mw = w.b.MW(kind)
	return w
}

func boundWindow(t *rig.T, kind verbs.MWType) *window {
	t.Helper()
	w := newWindow(t, kind)
	w.bind(w.usual())
	w.wantWritable(w.write(w.a, 0, windowLen), 0)
	return w
}

func (w *window) usual() verbs.Bind {
	return verbs.Bind{ID: 7, Buf: w.region.Bytes()[windowAt:][:windowLen], Access: verbs.RemoteWrite}
}

func (w *window) bind(bind verbs.Bind) {
	w.t.Helper()
	key, err := w.b.QP.PostBind(w.mw, w.region.MR, bind)
	w.t.Must(err)
	wc := w.b.Sent(bind.ID)
	w.t.Want(wc.Op == verbs.OpBind && key == w.mw.RKey(), "a bind gave key %#x of %#x and completed as %+v", key, w.mw.RKey(), wc)
	w.key = key
}

func (w *window) write(from *rig.End, offset, size int) verbs.SendWR {
	wr := w.region.Request(verbs.OpWrite, windowAt+offset, from.Buffer(size).All())
	wr.RKey = w.key
	return wr
}

func (w *window) wantWritable(wr verbs.SendWR, offset int) {
	w.t.Helper()
	w.a.Do(wr)
	w.region.Expect(windowAt+offset, wr.SGL[0].Buf)
}

func (w *window) wantDenied(wr verbs.SendWR, mention string) {
	w.t.Helper()
	w.a.Fails(wr, verbs.StatusRemoteAccess, mention)
	w.region.Check()
}

var windowTypes = []verbs.MWType{verbs.MWType1, verbs.MWType2}

func aWindowGrantsOnlyItsRangeAndRights(t *rig.T) {
	for _, kind := range windowTypes {
		for _, offset := range []int{-1, windowLen - 7} {
			w := boundWindow(t, kind)
			w.wantDenied(w.write(w.a, offset, 8), saysRange)
		}
		w := boundWindow(t, kind)
		t.WantError(w.region.Deregister(), verbs.ErrBusy, "window")
		read := w.write(w.a, 0, 8)
		w.wantWritable(read, 0)
		read.Op = verbs.OpRead
		w.wantDenied(read, saysRight)

		w = newWindow(t, kind)
		w.key = w.mw.RKey()
		w.wantDenied(w.write(w.a, 0, 8), saysKey)
	}
}

func aWindowsKeyCanBeRevoked(t *rig.T) {
	closeIt := func(w *window) { w.t.Must(w.mw.Close()) }
	for _, way := range []struct {
		name   string
		kind   verbs.MWType
		revoke func(*window)
	}{
		{"close type 1", verbs.MWType1, closeIt},
		{"close type 2", verbs.MWType2, closeIt},
		{"unbind", verbs.MWType1, func(w *window) { w.bind(verbs.Bind{}) }},
		{"unbind with no region", verbs.MWType1, func(w *window) {
			t.Must(rig.ErrOf(w.b.QP.PostBind(w.mw, nil, verbs.Bind{})))
			w.b.Sent(0)
		}},
		{"bind again", verbs.MWType1, func(w *window) {
			w.bind(w.usual())
			w.wantWritable(w.write(w.a, 8, 8), 8)
		}},
		{"invalidate and bind again", verbs.MWType2, func(w *window) {
			w.b.Do(verbs.SendWR{Op: verbs.OpLocalInvalidate, RKey: w.key})
			w.bind(w.usual())
			w.wantWritable(w.write(w.a, 8, 8), 8)
		}},
		{"Send with Invalidate", verbs.MWType2, func(w *window) {
			src, dst := w.a.Buffer(100_000), w.b.Buffer(100_000)
			w.b.Recv(1, dst.All())
			w.a.Do(verbs.SendWR{Op: verbs.OpSendInvalidate, RKey: w.key, SGL: src.All()})
			wc := w.b.Received(1)
			w.t.Want(wc.Op == verbs.OpRecv && wc.Flags == verbs.WithInvalidate && wc.Imm == w.key, "got %+v for key %#x", wc, w.key)
			dst.Expect(0, src.Bytes())
			w.t.Must(w.region.Deregister()) // no window holds it now
		}},
	} {
		t.Run(way.name, func(t *rig.T) {
			w := boundWindow(t, way.kind)
			stale := w.write(w.a, 0, 8)
			way.revoke(w)
			w.wantDenied(stale, saysKey)
		})
	}
}

func aType1WindowServesItsDomainAndAType2ItsQueuePair(t *rig.T) {
	for _, kind := range windowTypes {
		w := boundWindow(t, kind)
		w.a, w.b = w.a.End(verbs.QPConfig{}), w.b.End(verbs.QPConfig{})
		t.Connect(w.a, w.b)
		if wr := w.write(w.a, 0, 8); kind == verbs.MWType1 {
			w.wantWritable(wr, 0)
		} else {
			w.wantDenied(wr, "queue pair")
		}
	}
}

func aType2WindowTakesAKeyAndOffsets(t *rig.T) {
	w := newWindow(t, verbs.MWType2)
	bind := w.usual()
	bind.ZeroBased, bind.RKey, bind.Access = true, w.mw.RKey()^0x5A, verbs.RemoteAccess
	w.bind(bind)
	t.Want(w.key == bind.RKey, "the key is %#x, want %#x", w.key, bind.RKey)
	wr := w.write(w.a, 0, 8)
	wr.RemoteAddr = 16
	w.wantWritable(wr, 16)
	for _, op := range []verbs.Opcode{verbs.OpRead, verbs.OpFetchAdd} {
		back := w.a.Buffer(8)
		w.a.Do(verbs.SendWR{Op: op, SGL: back.All(), RemoteAddr: 16, RKey: w.key})
		back.Expect(0, wr.SGL[0].Buf)
	}
	w.wantDenied(w.write(w.a, 0, 8), saysRange)
}

func aSendRightAfterABindMayCarryItsKey(t *rig.T) {
	for _, kind := range windowTypes {
		w := newWindow(t, kind)
		bind := w.usual()
		bind.Flags = verbs.Unsignalled
		key, err := w.b.QP.PostBind(w.mw, w.region.MR, bind)
		t.Must(err)
		w.b.Post(verbs.SendWR{ID: 1, Op: verbs.OpSendImm, Imm: key})
		w.a.Recv(0, nil)
		w.key = w.a.Received(0).Imm
		w.wantWritable(w.write(w.a, 0, 8), 0)
		w.b.Sent(1)
	}
}

func badBindsFail(t *rig.T) {
	regionWith := func(access verbs.Access) func(*window, *verbs.Bind) {
		return func(w *window, bind *verbs.Bind) {
			w.region = w.b.BufferWith(256, access)
			*bind = w.usual()
		}
	}
	for _, bad := range []struct {
		name, mention string
		kind          verbs.MWType
		spoil         func(*window, *verbs.Bind)
	}{
		{"region forbids windows", "WindowBind|right", verbs.MWType1, regionWith(verbs.LocalWrite)},
		{"region is not writable", saysRight, verbs.MWType2, regionWith(verbs.WindowBind)},
		{"outside the region", saysRange, verbs.MWType1, func(w *window, bind *verbs.Bind) { bind.Buf = w.region.Part(250, 8)[0].Buf }},
		{"other domain", saysDomain, verbs.MWType1, func(w *window, _ *verbs.Bind) { w.mw = w.b.OtherDomain().MW(verbs.MWType1) }},
		{"type 1 from zero", "type", verbs.MWType1, func(_ *window, bind *verbs.Bind) { bind.ZeroBased = true }},
		{"closed window", "closed", verbs.MWType1, func(w *window, _ *verbs.Bind) { w.t.Must(w.mw.Close()) }},
		{"closed region", "closed|deregistered", verbs.MWType2, func(w *window, _ *verbs.Bind) { w.t.Must(w.region.Deregister()) }},
		{"local rights", saysRight, verbs.MWType1, func(_ *window, bind *verbs.Bind) { bind.Access = rig.AllAccess }},
		{"type 1 with a key", saysKey, verbs.MWType1, func(w *window, bind *verbs.Bind) { bind.RKey = w.mw.RKey() ^ 1 }},
		{"type 2 empty", "empty", verbs.MWType2, func(_ *window, bind *verbs.Bind) { bind.Buf = nil }},
		{"still bound", "bound", verbs.MWType2, func(w *window, bind *verbs.Bind) { w.bind(*bind) }},
		{"another's key", saysKey, verbs.MWType2, func(w *window, bind *verbs.Bind) { bind.RKey = w.region.RKey() }},
	} {
		t.Run(bad.name, func(t *rig.T) {
			w := newWindow(t, bad.kind)
			bind := w.usual()
			bad.spoil(w, &bind)
			// An adapter may find the fault at once, or when the request's turn comes.
			if _, err := w.b.QP.PostBind(w.mw, w.region.MR, bind); err != nil {
				t.WantText(err, bad.mention)
				w.b.Reaches(w.a)
				return
			}
			w.b.Completes(w.b.SendCQ, bind.ID, verbs.StatusBindError, bad.mention)
			w.b.WantState(verbs.StateError)
		})
	}
}

func onlyAType2WindowCanBeInvalidated(t *rig.T) {
	for _, keyOf := range []func(*window) uint32{
		func(w *window) uint32 { return w.key },
		func(w *window) uint32 { return w.region.RKey() },
		func(w *window) uint32 { return ^w.key },
	} {
		w := boundWindow(t, verbs.MWType1)
		w.b.Recv(0, nil)
		w.a.Post(verbs.SendWR{Op: verbs.OpSendInvalidate, RKey: keyOf(w)})
		t.WantText(t.Next(w.a.SendCQ).Err, "invalidate")
		t.WantText(t.Next(w.b.RecvCQ).Err)

		w = boundWindow(t, verbs.MWType1)
		w.b.Post(verbs.SendWR{Op: verbs.OpLocalInvalidate, RKey: keyOf(w)})
		t.WantText(t.Next(w.b.SendCQ).Err, saysKey)
		w.b.WantState(verbs.StateError)
	}
}

func aRetriedSendDoesNotRepeatTheBindsBehindIt(t *rig.T) {
	w := boundWindow(t, verbs.MWType2)
	w.b.Post(verbs.SendWR{ID: 5}, verbs.SendWR{ID: 6, Op: verbs.OpLocalInvalidate, RKey: w.key})
	key, err := w.b.QP.PostBind(w.mw, w.region.MR, w.usual())
	t.Must(err)
	awaitRNR(t, w.b, w.a)
	t.Quiet(w.b.SendCQ)
	w.a.Recv(0, nil)
	for _, id := range []uint64{5, 6, w.usual().ID} {
		w.b.Sent(id)
	}
	w.key = key
	w.wantWritable(w.write(w.a, 0, 8), 0)
}

func aBindCompletesBehindAnUnsignalledSend(t *rig.T) {
	w := newWindow(t, verbs.MWType2)
	w.a.Recv(0, nil)
	w.b.Post(verbs.SendWR{Flags: verbs.Unsignalled})
	w.bind(w.usual())
}

func aRetriedSendIsNotBlamedForWhatIsBehindIt(t *rig.T) {
	w := newWindow(t, verbs.MWType2)
	w.b.Post(verbs.SendWR{ID: 5}, verbs.SendWR{ID: 6, Op: verbs.OpLocalInvalidate, RKey: w.mw.RKey()})
	awaitRNR(t, w.b, w.a)
	w.a.Recv(0, nil)
	w.b.Sent(5)
	w.b.Completes(w.b.SendCQ, 6, verbs.StatusBindError)
}
