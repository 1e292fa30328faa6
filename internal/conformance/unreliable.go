package conformance

import (
	"syscall"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var unreliableTests = []test{
	ucCarriesSendsAndWrites, ucDropsWhatItCannotPlace, unreliableTypesRefuseOtherOpcodes, aFailedUnreliableSendStopsOnlySending,
}

var uc, ud = verbs.QPConfig{Type: verbs.UC}, verbs.QPConfig{Type: verbs.UD}

func ucCarriesSendsAndWrites(t *rig.T) {
	a, b := t.Pair(uc)
	for _, op := range unreliableOps {
		for _, size := range append(around(1, 4*kib, 64*kib), mib+1) {
			transfer(t, a, b, op, size)
		}
	}
	b.Reaches(a)
}

// dropped sends wr, which must succeed at the sender and be counted as dropped by the receiver.
func dropped(t *rig.T, a, b *rig.End, wr verbs.SendWR) {
	t.Helper()
	before := b.Device.Counters().Dropped
	a.Do(wr)
	t.Eventually("the message is dropped", func() bool { return b.Device.Counters().Dropped > before })
}

func ucDropsWhatItCannotPlace(t *rig.T) {
	a, b := t.Pair(uc)
	for _, size := range []int{8, 200_000} {
		src, forbidden := a.Buffer(size), b.BufferWith(size, verbs.LocalWrite)
		for _, wr := range []verbs.SendWR{
			{SGL: src.All()},
			{Op: verbs.OpWrite, SGL: src.All(), RKey: ^forbidden.RKey()},
			forbidden.Request(verbs.OpWrite, 0, src.All()),
		} {
			dropped(t, a, b, wr)
			a.Reaches(b)
			forbidden.Check()
		}
	}
	counters := b.Device.Counters()
	t.Want(counters.Dropped == 6 && counters.RNRNaksSent == 0, "after 6 drops the counters are %+v", counters)
}

func unreliableTypesRefuseOtherOpcodes(t *rig.T) {
	for kind, ops := range map[verbs.QPType][]verbs.Opcode{
		verbs.UC: {verbs.OpRead, verbs.OpFetchAdd, verbs.OpCompareSwap},
		verbs.UD: append(oneSidedOps, verbs.OpWriteImm, verbs.OpSendInvalidate, verbs.OpLocalInvalidate),
	} {
		a, b := t.Pair(verbs.QPConfig{Type: kind})
		wr := a.SendTo(b, a.Buffer(8).All())
		for _, wr.Op = range ops {
			wantRefusal(t, a.QP.PostSend(wr), 0, syscall.EINVAL, kind.String(), wr.Op.String())
		}
		a.Reaches(b)
	}
}

func aFailedUnreliableSendStopsOnlySending(t *rig.T) {
	for _, config := range []verbs.QPConfig{uc, ud} {
		a, b := t.Pair(config)
		a.Reaches(b)
		good, bad := a.SendTo(b, nil), a.SendTo(b, a.Buffer(8).Part(1, 8))
		good.ID = 1
		a.Post(bad, good)
		a.Completes(a.SendCQ, 0, verbs.StatusLocalProtection, saysRange)
		a.Completes(a.SendCQ, 1, verbs.StatusFlushed)
		a.WantState(verbs.StateSQE)
		a.Fails(good, verbs.StatusFlushed)
		b.Reaches(a)
		a.MoveTo(verbs.StateRTS)
		a.Reaches(b)
	}
}
