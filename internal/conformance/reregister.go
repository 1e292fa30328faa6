package conformance

import (
	"net"
	"syscall"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var reregisterTests = []test{
	reregisteringChangesRights, reregisteringMovesAKeyToOtherMemory, reregisteringChangesTheDomain, aRefusedReregistrationChangesNothing,
}

func reregister(t *rig.T, pd *verbs.PD, old *verbs.MR, memory []byte, addr uint64, access verbs.Access) *verbs.MR {
	t.Helper()
	mr, err := pd.Reregister(old, memory, addr, access)
	t.Must(err)
	t.Own(mr.Deregister)
	t.Want(mr.RKey() == old.RKey() && mr.LKey() == old.LKey(), "key %#x became %#x", old.RKey(), mr.RKey())
	t.WantError(old.Deregister(), net.ErrClosed)
	return mr
}

func reregisteringChangesRights(t *rig.T) {
	a, b := usedPair(t)
	src, dst := a.Buffer(100), b.BufferWith(100, verbs.LocalWrite)
	open := reregister(t, b.PD, dst.MR, dst.Bytes(), dst.Addr(), rig.AllAccess)
	a.Do(dst.Request(verbs.OpWrite, 0, src.All()))
	dst.Expect(0, src.Bytes())

	reregister(t, b.PD, open, dst.Bytes(), dst.Addr(), verbs.RemoteRead)
	a.Fails(dst.Request(verbs.OpWrite, 0, a.Buffer(100).All()), verbs.StatusRemoteAccess, saysRight)
	dst.Check()
}

func reregisteringMovesAKeyToOtherMemory(t *rig.T) {
	a, b := usedPair(t)
	first, second := b.Buffer(100), b.Buffer(100)
	for _, target := range []*rig.Buffer{first, second} {
		if target == second {
			reregister(t, b.PD, first.MR, second.Bytes(), first.Addr(), rig.AllAccess)
		}
		src := a.Buffer(100)
		b.Recv(0, first.SGL(target.Bytes()))
		a.Do(verbs.SendWR{SGL: src.All()})
		b.Received(0)
		target.Expect(0, src.Bytes())
		for range 2 { // the second may go by what the first has learnt
			src = a.Buffer(100)
			a.Do(first.Request(verbs.OpWrite, 0, src.All()))
			target.Expect(0, src.Bytes())
		}
	}
	b.Recv(1, first.All())
	a.Fails(verbs.SendWR{SGL: a.Buffer(100).All()}, verbs.StatusRemoteOperation)
	b.Completes(b.RecvCQ, 1, verbs.StatusLocalProtection, saysRange)
	first.Check()
}

func reregisteringChangesTheDomain(t *rig.T) {
	a, b := usedPair(t)
	from, to := b.OtherDomain(), b.OtherDomain()
	src, dst := a.Buffer(100), from.Buffer(100)
	mr := reregister(t, b.PD, dst.MR, dst.Bytes(), dst.Addr(), rig.AllAccess)
	t.Must(from.PD.Close())
	a.Do(dst.Request(verbs.OpWrite, 0, src.All()))
	dst.Expect(0, src.Bytes())

	reregister(t, to.PD, mr, dst.Bytes(), dst.Addr(), rig.AllAccess)
	t.WantError(to.PD.Close(), verbs.ErrBusy, "region")
	a.Fails(dst.Request(verbs.OpWrite, 0, a.Buffer(100).All()), verbs.StatusRemoteAccess, saysDomain)
	dst.Check()
}

func aRefusedReregistrationChangesNothing(t *rig.T) {
	a, b := usedPair(t)
	src, dst, other := a.Buffer(100), b.Buffer(100), b.OtherDomain()
	attempt := func(pd *verbs.PD, access verbs.Access) error {
		return rig.ErrOf(pd.Reregister(dst.MR, dst.Bytes(), 0, access))
	}
	t.WantError(attempt(b.PD, verbs.RemoteWrite), syscall.EINVAL, "LocalWrite")
	t.WantError(attempt(a.PD, 0), syscall.EINVAL, "another opened device")

	mw := b.MW(verbs.MWType1)
	t.Must(rig.ErrOf(b.QP.PostBind(mw, dst.MR, verbs.Bind{Buf: dst.Bytes(), Access: verbs.RemoteRead})))
	b.Sent(0)
	t.WantError(attempt(other.PD, 0), verbs.ErrBusy, "window")
	t.Must(other.PD.Close())
	t.Must(mw.Close())

	a.Do(dst.Request(verbs.OpWrite, 0, src.All()))
	dst.Expect(0, src.Bytes())
	t.Must(dst.Deregister())
	t.WantError(attempt(b.PD, 0), net.ErrClosed)
}
