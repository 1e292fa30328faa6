package conformance

import (
	"bytes"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var orderTests = []test{
	aSendArrivesAfterTheWriteBeforeIt, aWriteWaitsForTheSendBeforeIt, aReadSeesTheWriteBeforeIt, aFenceWaitsForReads,
	aWritesLastByteLandsLastWhileTheTargetSpins, readsBeyondTheLimitWait, aSenderThatOutrunsReceivesWaits,
	aSendWithNoReceiveBlocksOnlyItsOwnQueue, anAtomicWriteLandsWholeAfterTheWriteBeforeIt, aSendCompletesBeforeItsAnswer,
}

var smallAndLarge = []int{8, 5000, 100_000, 2 * mib}

func aSendArrivesAfterTheWriteBeforeIt(t *rig.T) {
	a, b := t.RC()
	for _, size := range smallAndLarge {
		src, dst := a.Buffer(size), b.Buffer(size)
		b.Recv(0, nil)
		a.Post(dst.Request(verbs.OpWrite, 0, src.All()), verbs.SendWR{ID: 1})
		b.Received(0)
		dst.Expect(0, src.Bytes())
		a.Sent(0)
		a.Sent(1)
	}
}

func aWriteWaitsForTheSendBeforeIt(t *rig.T) {
	a, b := t.RC()
	a.Reaches(b)
	sent, written, dst := a.Buffer(64*kib), a.Buffer(64*kib), b.Buffer(64*kib)
	a.Post(verbs.SendWR{ID: 1, SGL: sent.All()}, dst.Request(verbs.OpWrite, 0, written.All()))
	t.Quiet(a.SendCQ)
	dst.Check()
	b.Recv(0, dst.All())
	a.Sent(1)
	a.Sent(0)
	dst.Expect(0, written.Bytes())
}

func aReadSeesTheWriteBeforeIt(t *rig.T) {
	a, b := t.RC()
	for _, size := range smallAndLarge {
		src, remote, back := a.Buffer(size), b.Buffer(size), a.Buffer(8)
		write := remote.Request(verbs.OpWrite, 0, src.All())
		write.Flags = verbs.Unsignalled
		a.Post(write)
		a.Do(remote.Request(verbs.OpRead, size-8, back.All()))
		back.Expect(0, src.Bytes()[size-8:])
	}
}

func aFenceWaitsForReads(t *rig.T) {
	a, b := t.RC()
	for _, size := range smallAndLarge {
		local, fresh, remote, echo := a.Buffer(size), a.Buffer(size), b.Buffer(size), b.Buffer(size)
		b.Recv(0, echo.All())
		overwrite := remote.Request(verbs.OpWrite, 0, fresh.All())
		overwrite.ID, overwrite.Flags = 3, verbs.Fence
		read := remote.Request(verbs.OpRead, 0, local.All())
		a.Post(read, verbs.SendWR{ID: 1, Flags: verbs.Fence, SGL: local.All()}, read, overwrite)
		for _, id := range []uint64{0, 1, 0, 3} {
			a.Sent(id)
		}
		b.Received(0)
		echo.Expect(0, remote.Model())
		local.Expect(0, remote.Model())
		remote.Expect(0, fresh.Bytes())
	}
}

// The specification does not promise this, but adapters do it and ib_write_lat and MPI rely on it.
func aWritesLastByteLandsLastWhileTheTargetSpins(t *rig.T) {
	a, b := t.RC()
	for _, size := range []int{8, 72, 4 * kib, 40 * kib, mib} {
		src, dst := a.Buffer(size), b.Buffer(size)
		lastWord := (*atomic.Uint64)(unsafe.Pointer(&dst.Bytes()[size-8]))
		for range 10 {
			old, want := dst.Bytes()[size-1], bytes.Clone(rig.Noise(size))
			want[size-1] = old + 1
			copy(src.Bytes(), want)
			t.Together(func() { a.Do(dst.Request(verbs.OpWrite, 0, src.All())) }, func() {
				for host.AppendUint64(make([]byte, 0, 8), lastWord.Load())[7] == old && t.Context().Err() == nil {
					runtime.Gosched()
				}
				tail := max(size-256, 0) // looked at first, before a late copy can catch up
				t.Want(bytes.Equal(dst.Bytes()[tail:], want[tail:]), "the last of %d bytes came before its neighbours", size)
				dst.Expect(0, want)
			})
		}
	}
}

func anAtomicWriteLandsWholeAfterTheWriteBeforeIt(t *rig.T) {
	a, b := t.RC()
	flag := b.BufferWith(8, verbs.LocalWrite|verbs.RemoteWrite)
	word := (*atomic.Uint64)(unsafe.Pointer(&flag.Bytes()[0]))
	for _, size := range smallAndLarge {
		src, dst, value := a.Buffer(size), b.Buffer(size), a.Buffer(8)
		write, old := dst.Request(verbs.OpWrite, 0, src.All()), word.Load()
		write.Flags = verbs.Unsignalled
		t.Together(func() {
			a.Post(write)
			wc := a.Do(flag.Request(verbs.OpAtomicWrite, 0, append(value.Part(0, 3), value.Part(3, 5)...)))
			t.Want(wc.Op == verbs.OpAtomicWrite, "the completion is of a %v", wc.Op)
		}, func() {
			seen := old
			for ; seen == old && t.Context().Err() == nil; seen = word.Load() {
				runtime.Gosched()
			}
			t.Want(seen == host.Uint64(value.Bytes()), "%#x became %#x, and %x was written", old, seen, value.Bytes())
			dst.Expect(0, src.Bytes())
		})
	}
}

// manyReads posts Reads and atomics in one list, which must all succeed in order.
func manyReads(t *rig.T, a, b *rig.End) {
	t.Helper()
	const size = 20_000
	count := a.QP.Config().Cap.SendWR
	local, remote := a.Buffer(count*size), b.Buffer(count*size)
	var list []verbs.SendWR
	for i := range count {
		wr := remote.Request(verbs.OpRead, i*size, local.Part(i*size, size))
		if i%3 == 2 {
			wr = remote.Request(verbs.OpFetchAdd, i*size, local.Part(i*size, 8))
		}
		wr.ID = uint64(i)
		list = append(list, wr)
		copy(local.Model()[i*size:], remote.Model()[i*size:][:len(wr.SGL[0].Buf)])
	}
	a.Post(list...)
	for _, wr := range list {
		a.Sent(wr.ID)
	}
	local.Check()
}

func readsBeyondTheLimitWait(t *rig.T) {
	a, b := t.Pair(verbs.QPConfig{Cap: verbs.QPCap{SendWR: 3 * t.Host().Device.Attr().MaxReads}})
	manyReads(t, a, b)
}

func awaitRNR(t *rig.T, sender, receiver *rig.End) {
	t.Helper()
	t.Eventually("both ends count an RNR NAK", func() bool {
		return sender.Device.Counters().RNRNaksReceived > 0 && receiver.Device.Counters().RNRNaksSent > 0
	})
}

func aSenderThatOutrunsReceivesWaits(t *rig.T) {
	a, b := t.RC()
	const count, stride = 60, 70_000
	src, dst := a.Buffer(count*stride), b.Buffer(count*stride)
	var list []verbs.SendWR
	for i := range count {
		wr := dst.Request([]verbs.Opcode{verbs.OpSend, verbs.OpWriteImm, verbs.OpSendImm}[i%3], i*stride, src.Part(i*stride, stride>>(i%14)))
		wr.ID, wr.Imm = uint64(i), uint32(i)
		list = append(list, wr)
	}
	a.Post(list...)
	awaitRNR(t, a, b)
	t.Quiet(a.SendCQ)
	for i, wr := range list {
		b.Recv(wr.ID, dst.Part(i*stride, stride))
		wantReceive(t, b.Received(wr.ID), wr, copy(dst.Model()[i*stride:], wr.SGL[0].Buf))
		a.Sent(wr.ID)
	}
	dst.Check()
	b.Recv(0, nil)
	t.Quiet(b.RecvCQ) // a retry delivers nothing twice
}

func aSendWithNoReceiveBlocksOnlyItsOwnQueue(t *rig.T) {
	a, b := t.RC()
	c, d := a.End(verbs.QPConfig{}), b.End(verbs.QPConfig{})
	t.Connect(c, d)
	src, dst := a.Buffer(4*mib), b.Buffer(4*mib)
	a.Post(verbs.SendWR{ID: 1, SGL: src.All()})
	awaitRNR(t, a, b)
	for _, op := range dataOps {
		transfer(t, b, a, op, 100_000)
		transfer(t, c, d, op, 100_000)
	}
	b.Recv(2, dst.All())
	a.Sent(1)
	b.Received(2)
	dst.Expect(0, src.Bytes())
}

func aSendCompletesBeforeItsAnswer(t *rig.T) {
	host := t.Host()
	cq := host.CQ(2)
	a, b := host.End(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}), t.Host().End(verbs.QPConfig{})
	t.Connect(a, b)
	for id := range uint64(300) {
		a.Recv(id, nil)
		b.Recv(id, nil)
		a.Post(verbs.SendWR{ID: id})
		b.Received(id)
		b.Do(verbs.SendWR{ID: id})
		first, second := t.Next(cq), t.Next(cq)
		t.Want(first.Op == verbs.OpSend && second.Op == verbs.OpRecv, "exchange %d completed as %+v and then %+v", id, first, second)
	}
}
