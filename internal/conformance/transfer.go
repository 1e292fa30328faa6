package conformance

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var transferTests = []test{
	trafficTakesTheTargetsPath, everyOpcodeMovesEverySize, emptyRequestsNeedNoKey, unevenListsMoveTheSameBytes,
	atomicsReturnTheOldValue, writeWithImmediateLeavesTheReceivesBuffersAlone, queuePairsOfOneDeviceConnect,
}

const kib, mib = 1 << 10, 1 << 20

var (
	unreliableOps = []verbs.Opcode{verbs.OpSend, verbs.OpSendImm, verbs.OpWrite, verbs.OpWriteImm}
	dataOps       = append(slices.Clip(unreliableOps), verbs.OpRead)
	oneSidedOps   = []verbs.Opcode{verbs.OpWrite, verbs.OpRead, verbs.OpFetchAdd, verbs.OpCompareSwap}

	// An atomic's operand is an integer in the host's byte order.
	host = binary.NativeEndian
)

func isSend(op verbs.Opcode) bool       { return op == verbs.OpSend || op == verbs.OpSendImm }
func hasImm(op verbs.Opcode) bool       { return op == verbs.OpSendImm || op == verbs.OpWriteImm }
func takesReceive(op verbs.Opcode) bool { return isSend(op) || hasImm(op) }

// around returns each edge with its two neighbours.
func around(edges ...int) (sizes []int) {
	for _, edge := range edges {
		sizes = append(sizes, edge-1, edge, edge+1)
	}
	return sizes
}

func gather(sgl []verbs.SGE) (data []byte) {
	for _, sge := range sgl {
		data = append(data, sge.Buf...)
	}
	return data
}

// wantReceive checks the completion of the receive that wr consumed.
func wantReceive(t *rig.T, wc verbs.WC, wr verbs.SendWR, size int) {
	t.Helper()
	op := verbs.OpRecv
	if wr.Op == verbs.OpWriteImm {
		op = verbs.OpRecvWriteImm
	}
	gotImm := wc.Flags&verbs.WithImm != 0
	t.Want(wc.Op == op && int(wc.Len) == size && gotImm == hasImm(wr.Op) && (!gotImm || wc.Imm == wr.Imm) &&
		wc.Flags&verbs.WithInvalidate == 0, "a %v of %d bytes with immediate %#x was received as %+v", wr.Op, size, wr.Imm, wc)
}

// transfer moves size bytes between odd offsets of two new buffers, and checks all that results.
func transfer(t *rig.T, a, b *rig.End, op verbs.Opcode, size int) {
	t.Helper()
	const localAt, remoteAt = 3, 5
	local, remote := a.Buffer(size+8), b.Buffer(size+8)
	wr := remote.Request(op, remoteAt, local.Part(localAt, size))
	wr.ID, wr.Imm = math.MaxUint64-uint64(size), 0xF1020304+uint32(size)
	if takesReceive(op) {
		b.Recv(wr.ID-1, remote.Part(remoteAt, size+size%2)) // an exact fit, or room to spare
	}
	wc := a.Do(wr)
	if takesReceive(op) {
		wantReceive(t, b.Received(wr.ID-1), wr, size)
	} else if a.QP.Config().Type == verbs.UC {
		a.Reaches(b) // a UC completion does not mean that the data is there
	}
	if op == verbs.OpRead {
		t.Want(int(wc.Len) == size, "a Read of %d bytes completed with length %d", size, wc.Len)
		copy(local.Model()[localAt:], remote.Model()[remoteAt:][:size])
	} else {
		copy(remote.Model()[remoteAt:], local.Model()[localAt:][:size])
	}
	local.Check()
	remote.Check()
}

func trafficTakesTheTargetsPath(t *rig.T) {
	a, b := t.RC()
	a.Reaches(b)
	b.Reaches(a)
	t.Want(a.QP.Link() == t.Target.Link && b.QP.Link() == t.Target.Link,
		"the links are %q and %q, want %q", a.QP.Link(), b.QP.Link(), t.Target.Link)

	const rounds, size = 10, 256 * kib
	local, remote := a.Buffer(size), b.Buffer(size)
	for range rounds {
		time.Sleep(5 * time.Millisecond) // the kernel is asked only while the target's device is not polling
		a.Do(remote.Request(verbs.OpWrite, 0, local.All()))
		a.Do(remote.Request(verbs.OpRead, 0, local.All()))
		a.Do(remote.Request(verbs.OpFetchAdd, 0, local.Part(0, 8)))
	}
	got := a.Device.Counters()
	t.Want(got.Sends == 1 && got.Writes == rounds && got.Reads == rounds && got.Atomics == rounds && got.Receives == 1 &&
		got.BytesPosted >= 2*rounds*size && got.BytesReceived == 100 && got.Errors+got.Dropped == 0, "the counters are %+v", got)
	for path, count := range map[rig.Copy]uint64{rig.ByMapping: got.MappedCopies, rig.ByProcessVM: got.CrossProcessCopies} {
		if path == t.Target.Copy {
			t.Want(count > rounds || path == rig.ByProcessVM && count > 0, "the requests missed the direct path: %+v", got)
		} else {
			t.Want(count == 0, "requests took a path that the target does not have: %+v", got)
		}
	}
}

func everyOpcodeMovesEverySize(t *rig.T) {
	sizes := append(around(1, 8, 64, 256, 4*kib, 32*kib, 64*kib, mib), 32*kib-20, 64*kib-20, 200_000, 5*mib+3)
	for _, op := range dataOps {
		t.Run(op.String(), func(t *rig.T) {
			a, b := t.RC()
			for i, size := range sizes {
				if i%2 == 0 {
					transfer(t, a, b, op, size)
				} else {
					transfer(t, b, a, op, size)
				}
			}
		})
	}
}

// emptyRequests relies on the rule that the key and address of an empty Write or Read are not checked.
func emptyRequests(t *rig.T, a, b *rig.End) {
	t.Helper()
	for _, op := range dataOps {
		for _, sgl := range [][]verbs.SGE{nil, a.Buffer(8).Part(4, 0)} {
			wr := verbs.SendWR{Op: op, SGL: sgl, RKey: 0xBAD0BAD, RemoteAddr: math.MaxUint64, Imm: 7}
			if takesReceive(op) {
				b.Recv(1, nil)
			}
			a.Do(wr)
			if takesReceive(op) {
				wantReceive(t, b.Received(1), wr, 0)
			}
		}
	}
}

func emptyRequestsNeedNoKey(t *rig.T) {
	a, b := t.RC()
	emptyRequests(t, a, b)
}

// scattered is a list whose entries lie in regions of their own.
type scattered []*rig.Buffer

func scatter(e *rig.End, sizes []int) (s scattered, sgl []verbs.SGE) {
	for _, size := range sizes {
		s = append(s, e.Buffer(size+1))
		sgl = append(sgl, s[len(s)-1].Part(1, size)...)
	}
	return s, sgl
}

func (s scattered) expect(data []byte) {
	for _, buffer := range s {
		n := min(len(data), len(buffer.Model())-1)
		buffer.Expect(1, data[:n])
		data = data[n:]
	}
}

func unevenListsMoveTheSameBytes(t *rig.T) {
	most := t.Host().Device.Attr().MaxSGE
	for _, sizes := range [][]int{{1, 0, 7, 300}, {0, 5, 0}, {32*kib - 1, 2, 70_001, 1}, {mib + 1, 3, 99_999}, slices.Repeat([]int{4099}, most)} {
		t.Run(fmt.Sprint(len(sizes), " from ", sizes[0]), func(t *rig.T) {
			a, b := t.Pair(verbs.QPConfig{Cap: verbs.QPCap{SendSGE: most, RecvSGE: most}})
			_, sgl := scatter(a, sizes)
			data := gather(sgl)

			otherSizes := slices.Clone(sizes)
			slices.Reverse(otherSizes)
			otherSizes[0] += 9
			received, recvSGL := scatter(b, otherSizes)
			b.Recv(0, recvSGL)
			a.Do(verbs.SendWR{SGL: sgl})
			wantReceive(t, b.Received(0), verbs.SendWR{}, len(data))
			received.expect(data)

			remote := b.Buffer(len(data))
			a.Do(remote.Request(verbs.OpWrite, 0, sgl))
			remote.Expect(0, data)

			read, readSGL := scatter(a, sizes)
			a.Do(remote.Request(verbs.OpRead, 0, readSGL))
			read.expect(data)
		})
	}
}

func atomicsReturnTheOldValue(t *rig.T) {
	a, b := t.RC()
	result, words := a.Buffer(16), b.Buffer(24)
	value := host.Uint64(words.Model()[8:])
	for _, step := range []struct {
		op                     verbs.Opcode
		compare, operand, want uint64
	}{
		{verbs.OpCompareSwap, value, 0xFFFFFFFF, 0xFFFFFFFF},
		{verbs.OpFetchAdd, 0, 1, 1 << 32},
		{verbs.OpCompareSwap, 0, 5, 1 << 32},
		{verbs.OpFetchAdd, 0, 0, 1 << 32},
		{verbs.OpFetchAdd, 0, math.MaxUint64, 0xFFFFFFFF},
		{verbs.OpCompareSwap, 0xFFFFFFFF, 0x0102030405060708, 0x0102030405060708},
	} {
		wr := words.Request(step.op, 8, result.Part(3, 8))
		wr.Compare, wr.Operand = step.compare, step.operand
		wc := a.Do(wr)
		t.Want(wc.Len == 8, "an atomic completed with length %d", wc.Len)
		result.Expect(3, host.AppendUint64(nil, value))
		value = step.want
		words.Expect(8, host.AppendUint64(nil, value))
	}
}

func writeWithImmediateLeavesTheReceivesBuffersAlone(t *rig.T) {
	a, b := t.RC()
	src, dst, posted := a.Buffer(100), b.Buffer(100), b.Buffer(10)
	b.Recv(1, posted.All())
	wr := dst.Request(verbs.OpWriteImm, 0, src.All())
	a.Do(wr)
	wantReceive(t, b.Received(1), wr, 100)
	dst.Expect(0, src.Bytes())
	posted.Check()
}

func queuePairsOfOneDeviceConnect(t *rig.T) {
	both := t.Host()
	a, b := both.End(verbs.QPConfig{}), both.End(verbs.QPConfig{})
	t.Connect(a, b)
	for _, op := range dataOps {
		transfer(t, a, b, op, mib+1)
		transfer(t, b, a, op, 10)
	}
}
