package conformance

import (
	"errors"
	"slices"
	"syscall"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var postingTests = []test{
	inlineDataIsCopiedWhilePosting, requestsAreCopiedWhilePosting, unsignalledRequestsKeepTheirPlace,
	aBadRequestAloneIsRefused, aListOver32BitsIsRefused, aBadReceiveAloneIsRefused, aFullSendQueueRefusesTheRest,
}

func wantRefusal(t *rig.T, err error, index int, want error, mentions ...string) {
	t.Helper()
	t.WantError(err, want, mentions...)
	refusal, ok := errors.AsType[*verbs.PostError](err)
	t.Want(ok && refusal.Index == index, "got %#v, want a PostError for request %d", err, index)
}

func inlineDataIsCopiedWhilePosting(t *rig.T) {
	most := t.Host().Device.Attr().MaxInline
	a, b := t.Pair(verbs.QPConfig{Cap: verbs.QPCap{Inline: most}})
	for _, op := range unreliableOps {
		for _, size := range []int{0, 1, 33, most} {
			want, dst := rig.Noise(size), b.Buffer(most)
			data := slices.Clone(want)
			wr := dst.Request(op, 0, []verbs.SGE{{Buf: data[:size/3]}, {Buf: data[size/3:], LKey: 0xBAD}})
			wr.ID, wr.Flags = 2, verbs.Inline
			a.Post(verbs.SendWR{ID: 1}, wr) // the first finds no receive, and holds the second back
			clear(data)
			b.Recv(1, nil)
			b.Received(1)
			if takesReceive(op) {
				b.Recv(2, dst.All())
				wantReceive(t, b.Received(2), wr, size)
			}
			a.Sent(1)
			a.Sent(2)
			dst.Expect(0, want)
		}
	}
}

func requestsAreCopiedWhilePosting(t *rig.T) {
	a, b := t.RC()
	src, dst := a.Buffer(100), b.Buffer(100)
	sends := []verbs.SendWR{{ID: 1}, {ID: 2, SGL: src.All()}}
	a.Post(sends...)
	clear(sends[1].SGL)
	clear(sends)
	receives := []verbs.RecvWR{{ID: 3}, {ID: 4, SGL: dst.All()}}
	t.Must(b.QP.PostRecv(receives...))
	clear(receives[1].SGL)
	clear(receives)
	a.Sent(1)
	a.Sent(2)
	b.Received(3)
	b.Received(4)
	dst.Expect(0, src.Bytes())
}

func unsignalledRequestsKeepTheirPlace(t *rig.T) {
	const depth = 8
	a, b := t.Pair(verbs.QPConfig{Cap: verbs.QPCap{SendWR: depth}})
	src, dst := a.Buffer(depth), b.Buffer(depth)
	write := func(i int, flags verbs.SendFlags) verbs.SendWR {
		wr := dst.Request(verbs.OpWrite, i, src.Part(i, 1))
		wr.ID, wr.Flags = uint64(i), flags
		return wr
	}
	for range 50 {
		for i := range depth - 1 {
			a.Post(write(i, verbs.Unsignalled))
		}
		a.Do(write(depth-1, 0))
	}
	dst.Expect(0, src.Bytes())

	for i := range depth {
		a.Post(write(i, verbs.Unsignalled))
	}
	t.Quiet(a.SendCQ)
	t.WantError(a.QP.PostSend(write(0, 0)), verbs.ErrQueueFull)
}

func aBadRequestAloneIsRefused(t *rig.T) {
	a, b := t.RC()
	limits := a.QP.Config().Cap
	local, remote := a.Buffer(4*kib), b.Buffer(4*kib)
	inline := func(op verbs.Opcode, sgl []verbs.SGE) verbs.SendWR {
		wr := remote.Request(op, 0, sgl)
		wr.Flags = verbs.Inline
		return wr
	}
	for _, bad := range []struct {
		mention string
		wr      verbs.SendWR
	}{
		{"SGE|buffers", verbs.SendWR{SGL: slices.Repeat(local.Part(0, 1), limits.SendSGE+1)}},
		{"inline", inline(verbs.OpSend, local.Part(0, limits.Inline+1))},
		{"inline", inline(verbs.OpWrite, slices.Repeat(local.Part(0, limits.Inline/2+1), 2))},
		{"inline", inline(verbs.OpRead, local.Part(0, 8))},
		{"8", remote.Request(verbs.OpFetchAdd, 0, local.Part(0, 4))},
		{"8", remote.Request(verbs.OpCompareSwap, 0, nil)},
		{"8 aligned", remote.Request(verbs.OpAtomicWrite, 0, local.Part(0, 16))},
		{"8 aligned", remote.Request(verbs.OpAtomicWrite, 4, local.Part(0, 8))},
		{"receive", verbs.SendWR{Op: verbs.OpRecv}},
		{"bind", verbs.SendWR{Op: verbs.OpBind}},
		{"200", verbs.SendWR{Op: 200}},
	} {
		err := a.QP.PostSend(verbs.SendWR{ID: 1, Op: verbs.OpWrite}, bad.wr, remote.Request(verbs.OpWrite, 0, local.All()))
		wantRefusal(t, err, 1, syscall.EINVAL, bad.mention)
		a.Sent(1)
		a.Reaches(b)
	}
	local.Check()
	remote.Check()
}

func aListOver32BitsIsRefused(t *rig.T) {
	a, b := t.Pair(verbs.QPConfig{Cap: verbs.QPCap{SendSGE: 5}})
	// The memory is never touched, so it costs only addresses.
	huge := a.Register(mapMemory(t, -1, 1<<30, syscall.PROT_READ, syscall.MAP_PRIVATE|syscall.MAP_ANON), 0)
	for _, gibs := range []int{2, 4} { // the second wraps round to 1 byte
		sgl := append(slices.Repeat(huge.SGL(huge.Bytes()), gibs), huge.SGE(huge.Bytes()[:1]))
		for _, flags := range []verbs.SendFlags{0, verbs.Inline} {
			wantRefusal(t, a.QP.PostSend(verbs.SendWR{SGL: sgl, Flags: flags}), 0, syscall.EINVAL, "bytes")
		}
	}
	a.Reaches(b)
}

func aBadReceiveAloneIsRefused(t *rig.T) {
	a, b := t.Pair(verbs.QPConfig{Cap: verbs.QPCap{RecvWR: 3, RecvSGE: 2}})
	tooMany := verbs.RecvWR{ID: 9, SGL: slices.Repeat(b.Buffer(1).All(), 3)}
	wantRefusal(t, b.QP.PostRecv(verbs.RecvWR{ID: 0}, tooMany, verbs.RecvWR{ID: 9}), 1, syscall.EINVAL, "SGE|buffers")
	wantRefusal(t, b.QP.PostRecv(verbs.RecvWR{ID: 1}, verbs.RecvWR{ID: 2}, verbs.RecvWR{ID: 9}), 2, verbs.ErrQueueFull, "full")
	for id := range uint64(3) {
		a.Do(verbs.SendWR{})
		b.Received(id)
	}
	a.Reaches(b)
}

// emptySends returns Sends with the IDs from 0 up.
func emptySends(count int) []verbs.SendWR {
	list := make([]verbs.SendWR, count)
	for i := range list {
		list[i].ID = uint64(i)
	}
	return list
}

func aFullSendQueueRefusesTheRest(t *rig.T) {
	const depth = 5
	a, b := t.Pair(verbs.QPConfig{Cap: verbs.QPCap{SendWR: depth}})
	t.Must(a.QP.PostSend())
	wantRefusal(t, a.QP.PostSend(emptySends(depth+2)...), depth, verbs.ErrQueueFull, "full")
	for id := range uint64(depth) {
		b.Recv(id, nil)
		a.Sent(id)
		b.Received(id)
	}
	a.Reaches(b)
}
