package conformance

import (
	"math"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var faultTests = []test{
	remoteAccessErrorsFailBothEnds, aLongOverrunStaysInsideTheRegion, aMisalignedAtomicIsAnInvalidRequest,
	localProtectionErrorsReachNoPeer, aShortReceiveFailsBothEnds, aBadReceiveFailsBothEnds, aFailureSparesOtherQueuePairs,
	readsBeforeABadRequestSucceed,
}

// What the text of an error says, for each cause.
const (
	saysKey    = "key"
	saysRange  = "outside|range|bounds"
	saysRight  = "right|access|LocalWrite"
	saysDomain = "domain"
	saysLength = "longer|short|holds"
)

// usedPair has carried a request already, so that a device's fastest path is open.
func usedPair(t *rig.T) (a, b *rig.End) {
	t.Helper()
	a, b = t.RC()
	transfer(t, a, b, verbs.OpWrite, 8)
	return a, b
}

// failsInTurn posts bad, unsignalled, between two good requests. The first must
// succeed, and the last be flushed without effect.
func failsInTurn(t *rig.T, a, b *rig.End, bad verbs.SendWR, status verbs.Status, mention string) {
	t.Helper()
	src, before, after := a.Buffer(8), b.Buffer(8), b.Buffer(8)
	list := []verbs.SendWR{before.Request(verbs.OpWrite, 0, src.All()), bad, after.Request(verbs.OpWrite, 0, src.All())}
	list[1].ID, list[1].Flags, list[2].ID = 1, verbs.Unsignalled, 2
	a.Post(list...)
	a.Sent(0)
	a.Completes(a.SendCQ, 1, status, mention)
	a.Completes(a.SendCQ, 2, verbs.StatusFlushed)
	a.WantState(verbs.StateError)
	t.WantText(a.QP.Err(), mention)
	t.Want(a.Device.Counters().Errors == 1, "the counters are %+v", a.Device.Counters())
	before.Expect(0, src.Bytes())
	after.Check()
}

func wantResponderFailure(t *rig.T, b *rig.End, kind verbs.EventKind, mention string) {
	t.Helper()
	event := b.Event(kind)
	t.Want(event.QP == b.QP && event.CQ == nil && event.SRQ == nil, "the event is for another object: %+v", event)
	t.WantText(event.Err, mention)
	b.WantState(verbs.StateError)
}

func rightFor(op verbs.Opcode) verbs.Access {
	switch op {
	case verbs.OpWrite, verbs.OpWriteImm:
		return verbs.RemoteWrite
	case verbs.OpRead:
		return verbs.RemoteRead
	}
	return verbs.RemoteAtomic
}

// An accessFault is a way to misuse a region of 64 bytes with a request for 8.
type accessFault struct {
	name, mention                             string
	offset                                    int
	keyChange                                 uint32
	revoked, otherDomain, noRight, wrapsRound bool
}

var accessFaults = []accessFault{
	{name: "key off by one", mention: saysKey, keyChange: 1},
	{name: "wild key", mention: saysKey, keyChange: 0xA5A5A500},
	{name: "revoked key", mention: saysKey, revoked: true},
	{name: "before the start", mention: saysRange, offset: -8},
	{name: "after the end", mention: saysRange, offset: 64},
	{name: "other domain", mention: saysDomain, otherDomain: true},
	{name: "no right", mention: saysRight, noRight: true},
}

// buffer makes the region to misuse, for a request that needs right.
func (f accessFault) buffer(t *rig.T, owner *rig.Host, right verbs.Access) *rig.Buffer {
	t.Helper()
	access := rig.AllAccess
	if f.noRight {
		access &^= right
	}
	if f.otherDomain {
		owner = owner.OtherDomain()
	}
	buffer := owner.BufferWith(64, access)
	if f.revoked {
		t.Must(buffer.Deregister())
	}
	return buffer
}

// local returns a bad list that the device would have to write into.
func (f accessFault) local(t *rig.T, owner *rig.Host) (*rig.Buffer, []verbs.SGE) {
	t.Helper()
	buffer := f.buffer(t, owner, rig.AllAccess)
	sgl := buffer.Part(f.offset, 8)
	sgl[0].LKey ^= f.keyChange
	return buffer, sgl
}

func remoteAccessErrorsFailBothEnds(t *rig.T) {
	for _, fault := range append(accessFaults, accessFault{name: "address wraps", mention: saysRange, wrapsRound: true}) {
		for _, op := range oneSidedOps {
			t.Run(fault.name+"/"+op.String(), func(t *rig.T) {
				a, b := usedPair(t)
				local, remote := a.Buffer(8), fault.buffer(t, b.Host, rightFor(op))
				wr := remote.Request(op, fault.offset, local.All())
				wr.RKey ^= fault.keyChange
				wr.Compare, wr.Operand = host.Uint64(remote.Model()), 1
				if fault.wrapsRound {
					wr.RemoteAddr = math.MaxUint64 - 7
				}
				b.Recv(5, nil)
				failsInTurn(t, a, b, wr, verbs.StatusRemoteAccess, fault.mention)
				wantResponderFailure(t, b, verbs.EventQPAccessError, fault.mention)
				b.Completes(b.RecvCQ, 5, verbs.StatusFlushed)
				local.Check()
				remote.Check()
			})
		}
	}
}

// What the region itself holds afterwards is undefined, so only the guards are checked.
func aLongOverrunStaysInsideTheRegion(t *rig.T) {
	for _, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpRead} {
		for _, size := range smallAndLarge {
			a, b := usedPair(t)
			failsInTurn(t, a, b, b.Buffer(size).Request(op, 1, a.Buffer(size).All()), verbs.StatusRemoteAccess, saysRange)
		}
	}
}

func aMisalignedAtomicIsAnInvalidRequest(t *rig.T) {
	for _, op := range []verbs.Opcode{verbs.OpFetchAdd, verbs.OpCompareSwap} {
		a, b := usedPair(t)
		remote := b.Buffer(16)
		wr := remote.Request(op, 4, a.Buffer(8).All())
		wr.Compare, wr.Operand = host.Uint64(remote.Model()[4:]), 1
		failsInTurn(t, a, b, wr, verbs.StatusRemoteInvalidRequest, "align|multiple of 8")
		wantResponderFailure(t, b, verbs.EventQPRequestError, "align|multiple of 8")
		remote.Check()
	}
}

func localProtectionErrorsReachNoPeer(t *rig.T) {
	for _, fault := range append(accessFaults, accessFault{name: "across the end", mention: saysRange, offset: 57}) {
		for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpRead, verbs.OpFetchAdd} {
			if fault.noRight && (op == verbs.OpSend || op == verbs.OpWrite) {
				continue // reading locally needs none
			}
			t.Run(fault.name+"/"+op.String(), func(t *rig.T) {
				a, b := usedPair(t)
				local, sgl := fault.local(t, a.Host)
				remote := b.Buffer(8)
				b.Recv(0, remote.All())
				failsInTurn(t, a, b, remote.Request(op, 0, sgl), verbs.StatusLocalProtection, fault.mention)
				local.Check()
				remote.Check()
			})
		}
	}
}

func aShortReceiveFailsBothEnds(t *rig.T) {
	for _, size := range append(smallAndLarge, 1) {
		a, b := usedPair(t)
		dst := b.Buffer(size)
		b.Recv(1, dst.Part(0, size-1))
		b.Recv(2, nil)
		failsInTurn(t, a, b, verbs.SendWR{SGL: a.Buffer(size).All()}, verbs.StatusRemoteInvalidRequest, saysLength)
		b.Completes(b.RecvCQ, 1, verbs.StatusLocalLength, saysLength)
		b.Completes(b.RecvCQ, 2, verbs.StatusFlushed)
		b.WantState(verbs.StateError)
		dst.Expect(0, dst.Bytes()[:size-1])
	}
}

func aBadReceiveFailsBothEnds(t *rig.T) {
	for _, fault := range accessFaults {
		t.Run(fault.name, func(t *rig.T) {
			a, b := usedPair(t)
			dst, sgl := fault.local(t, b.Host)
			b.Recv(1, sgl)
			a.Fails(verbs.SendWR{SGL: a.Buffer(8).All()}, verbs.StatusRemoteOperation)
			b.Completes(b.RecvCQ, 1, verbs.StatusLocalProtection, fault.mention)
			b.WantState(verbs.StateError)
			dst.Check()
		})
	}
}

func aFailureSparesOtherQueuePairs(t *rig.T) {
	a, b := usedPair(t)
	c, d := a.End(verbs.QPConfig{}), b.End(verbs.QPConfig{})
	t.Connect(c, d)
	src, dst := c.Buffer(2*mib), d.Buffer(2*mib)
	d.Recv(0, dst.All())
	c.Post(verbs.SendWR{SGL: src.All()})
	a.Fails(verbs.SendWR{Op: verbs.OpWrite, SGL: src.All(), RKey: ^dst.RKey()}, verbs.StatusRemoteAccess)
	t.Must(a.QP.Close())
	t.Must(b.QP.Close())
	c.Sent(0)
	d.Received(0)
	dst.Expect(0, src.Bytes())
	d.Reaches(c)
}

// A responder answers the requests before the one that it turns down.
func readsBeforeABadRequestSucceed(t *rig.T) {
	for _, size := range smallAndLarge {
		a, b := usedPair(t)
		local, remote := a.Buffer(size), b.Buffer(size)
		read := remote.Request(verbs.OpRead, 0, local.All())
		a.Post(read, read, read, verbs.SendWR{ID: 1, Op: verbs.OpWrite, SGL: a.Buffer(8).All(), RKey: ^remote.RKey()})
		for range 3 {
			a.Sent(0)
		}
		a.Completes(a.SendCQ, 1, verbs.StatusRemoteAccess)
		local.Expect(0, remote.Model())
	}
}
