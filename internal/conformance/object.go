package conformance

import (
	"context"
	"math"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var objectTests = []test{
	queriesDescribeTheDevice, advertisedLimitsHold, badRegionsAreRefused, objectsOfAnotherDeviceAreRefused,
	closingInTheWrongOrderFails, closedObjectsRefuseEveryUse, closingEndsWaits, eventsWaitForTheirReaderAndGoWithTheirObject,
}

func queriesDescribeTheDevice(t *rig.T) {
	h := t.Host()
	attr, port := h.Device.Attr(), h.Port()
	t.Want(slices.Contains(verbs.Devices(), attr.Name) && attr.GUID != 0 && attr.MaxMRSize >= 1<<31 &&
		min(attr.Ports, attr.MaxQP, attr.MaxCQ, attr.MaxSRQ, attr.MaxPD, attr.MaxAH, attr.MaxMR, attr.MaxWR, attr.MaxSGE,
			attr.MaxInline, attr.MaxCQE, attr.MaxReads, attr.MaxMulticastGroups) > 0, "the device is %+v", attr)
	t.Want(port.State == verbs.PortActive && slices.Contains([]int{256, 512, 1024, 2048, 4096}, port.MTU) &&
		port.MaxMessage >= 1<<30 && len(port.GIDs) > 0 && port.GIDs[0] != verbs.GID{} && !port.GIDs[0].IsMulticast() &&
		slices.Contains(port.PKeys, 0xFFFF), "the port is %+v", port)
	unicastLID := port.LID > 0 && port.LID < 0xC000
	t.Want(port.LinkLayer == "Ethernet" || port.LinkLayer == "InfiniBand" && unicastLID, "the port is %+v", port)
	for _, bad := range []int{-1, 0, attr.Ports + 1} {
		t.WantError(rig.ErrOf(h.Device.Port(bad)), syscall.EINVAL, "port")
	}

	port.GIDs[0], port.PKeys[0] = verbs.GID{}, 0
	t.Want(h.Port().GIDs[0] != verbs.GID{} && h.Port().PKeys[0] != 0, "a caller can change the port's tables")
}

func advertisedLimitsHold(t *rig.T) {
	h := t.Host()
	limits, cq := h.Device.Attr(), h.CQ(1)
	newQP := func(size verbs.QPCap) error { return closed(h.PD.NewQP(verbs.QPConfig{SendCQ: cq, Cap: size})) }
	for _, size := range []struct {
		most int
		try  func(n int) error
	}{
		{limits.MaxCQE, func(n int) error { return closed(h.Device.NewCQ(n)) }},
		{limits.MaxWR, func(n int) error { return newQP(verbs.QPCap{SendWR: n}) }},
		{limits.MaxWR, func(n int) error { return newQP(verbs.QPCap{RecvWR: n}) }},
		{limits.MaxSGE, func(n int) error { return newQP(verbs.QPCap{SendSGE: n}) }},
		{limits.MaxSGE, func(n int) error { return newQP(verbs.QPCap{RecvSGE: n}) }},
		{limits.MaxInline, func(n int) error { return newQP(verbs.QPCap{Inline: n}) }},
		{limits.MaxWR, func(n int) error { return closed(h.PD.NewSRQ(verbs.SRQAttr{WR: n})) }},
		{limits.MaxSGE, func(n int) error { return closed(h.PD.NewSRQ(verbs.SRQAttr{SGE: n})) }},
	} {
		t.Must(size.try(1))
		t.Must(size.try(size.most))
		for _, bad := range []int{-1, size.most + 1, math.MaxInt} {
			t.WantError(size.try(bad), syscall.EINVAL, strconv.Itoa(size.most))
		}
	}
	t.WantError(closed(h.Device.NewCQ(0)), syscall.EINVAL)
	t.WantError(closed(h.PD.NewQP(verbs.QPConfig{})), syscall.EINVAL, "CQ")
	t.WantError(closed(h.PD.NewQP(verbs.QPConfig{SendCQ: cq, Type: 9})), syscall.EINVAL, "type")
	t.WantError(closed(h.PD.NewMW(3)), syscall.EINVAL, "type")
}

// closed takes the results of a constructor, and closes the object if there is one.
func closed[Object interface{ Close() error }](object Object, err error) error {
	if err != nil {
		return err
	}
	return object.Close()
}

func badRegionsAreRefused(t *rig.T) {
	pd, memory := t.Host().PD, t.Memory(64)
	t.WantError(rig.ErrOf(pd.Register(memory, verbs.RemoteWrite)), syscall.EINVAL, "LocalWrite")
	t.WantError(rig.ErrOf(pd.Register(memory, verbs.RemoteAtomic)), syscall.EINVAL, "LocalWrite")
	t.WantError(rig.ErrOf(pd.Register(memory, 1<<15)), syscall.EINVAL, saysRight)
	t.WantError(rig.ErrOf(pd.RegisterAt(memory, math.MaxUint64-8, 0)), syscall.EINVAL, "address")

	page := unix.Getpagesize()
	holed := mapMemory(t, -1, 3*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	t.Must(unix.Mprotect(holed[page:2*page], unix.PROT_NONE))
	t.WantError(rig.ErrOf(pd.Register(holed, 0)), syscall.EFAULT)
}

func objectsOfAnotherDeviceAreRefused(t *rig.T) {
	a, b := t.RC()
	for _, config := range []verbs.QPConfig{
		{SendCQ: b.SendCQ}, {SendCQ: a.SendCQ, RecvCQ: b.RecvCQ}, {SendCQ: a.SendCQ, SRQ: b.SRQ(verbs.SRQAttr{})},
	} {
		t.WantError(closed(a.PD.NewQP(config)), syscall.EINVAL, "device")
	}
	ours, theirs := a.Buffer(8), b.Buffer(8)
	t.WantError(rig.ErrOf(a.QP.PostBind(b.MW(verbs.MWType1), ours.MR, verbs.Bind{Buf: ours.Bytes()})), syscall.EINVAL)
	t.WantError(rig.ErrOf(a.QP.PostBind(a.MW(verbs.MWType1), theirs.MR, verbs.Bind{Buf: theirs.Bytes()})), syscall.EINVAL)
	t.WantError(rig.ErrOf(a.QP.PostBind(a.MW(verbs.MWType1), nil, verbs.Bind{Buf: ours.Bytes()})), syscall.EINVAL, "needs a region")
	t.WantError(rig.ErrOf(a.QP.PostBind(a.MW(verbs.MWType2), nil, verbs.Bind{})), syscall.EINVAL, "needs a region")
	t.WantError(rig.ErrOf(a.QP.PostBind(nil, nil, verbs.Bind{})), syscall.EINVAL)
}

func closingInTheWrongOrderFails(t *rig.T) {
	h := t.Host()
	cq := h.CQ(1)
	for _, open := range []func(*rig.Host) (closeIt func() error){
		func(h *rig.Host) func() error { return h.Buffer(8).Deregister },
		func(h *rig.Host) func() error { return h.MW(verbs.MWType1).Close },
		func(h *rig.Host) func() error { return h.AH(verbs.AHAttr{GID: h.Port().GIDs[0]}).Close },
		func(h *rig.Host) func() error { return h.SRQ(verbs.SRQAttr{}).Close },
		func(h *rig.Host) func() error { return h.End(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}).QP.Close },
	} {
		domain := h.OtherDomain()
		closeIt := open(domain)
		t.WantError(domain.PD.Close(), verbs.ErrBusy)
		t.Must(closeIt())
		t.WantError(closeIt(), verbs.ErrClosed)
		t.Must(domain.PD.Close())
	}
	t.Must(h.PD.Close())
	t.WantError(h.Device.Close(), verbs.ErrBusy, "CQ|completion")

	a, b := t.RC()
	srq := a.SRQ(verbs.SRQAttr{})
	a.End(verbs.QPConfig{SRQ: srq})
	for _, closeIt := range []func() error{a.Device.Close, a.PD.Close, a.SendCQ.Close, a.RecvCQ.Close, srq.Close} {
		t.WantError(closeIt(), verbs.ErrBusy)
	}
	a.Reaches(b)
	b.Reaches(a)
}

func closedObjectsRefuseEveryUse(t *rig.T) {
	a, b := t.RC()
	a.Reaches(b)
	gone := t.Host()
	cq, srq, live, pd := a.CQ(1), a.SRQ(verbs.SRQAttr{}), a.Buffer(8), a.OtherDomain().PD
	for _, closeIt := range []func() error{a.QP.Close, cq.Close, srq.Close, pd.Close, gone.PD.Close, gone.Device.Close} {
		t.Must(closeIt())
		t.WantError(closeIt(), verbs.ErrClosed)
	}
	for use, err := range map[string]error{
		"QP.PostSend":      a.QP.PostSend(verbs.SendWR{}),
		"QP.PostRecv":      a.QP.PostRecv(verbs.RecvWR{}),
		"QP.PostBind":      rig.ErrOf(a.QP.PostBind(a.MW(verbs.MWType1), live.MR, verbs.Bind{Buf: live.Bytes()})),
		"QP.Modify":        a.QP.Modify(verbs.QPAttr{}, verbs.AttrState),
		"CQ.Poll":          rig.ErrOf(cq.Poll(make([]verbs.WC, 1))),
		"CQ.Next":          rig.ErrOf(cq.Next(t.Context())),
		"CQ.Arm":           cq.Arm(false),
		"CQ.Resize":        cq.Resize(2),
		"SRQ.PostRecv":     srq.PostRecv(verbs.RecvWR{}),
		"SRQ.SetLimit":     srq.SetLimit(1),
		"PD.Register":      rig.ErrOf(pd.Register(live.Bytes(), 0)),
		"PD.NewMW":         closed(pd.NewMW(verbs.MWType1)),
		"PD.NewAH":         closed(pd.NewAH(verbs.AHAttr{GID: a.Port().GIDs[0]})),
		"PD.NewSRQ":        closed(pd.NewSRQ(verbs.SRQAttr{})),
		"PD.NewQP":         closed(pd.NewQP(verbs.QPConfig{SendCQ: a.SendCQ})),
		"NewQP with a CQ":  closed(a.PD.NewQP(verbs.QPConfig{SendCQ: a.SendCQ, RecvCQ: cq})),
		"NewQP with a SRQ": closed(a.PD.NewQP(verbs.QPConfig{SendCQ: a.SendCQ, SRQ: srq})),
		"Device.NewPD":     closed(gone.Device.NewPD()),
		"Device.NewCQ":     closed(gone.Device.NewCQ(1)),
		"Device.NextEvent": rig.ErrOf(gone.Device.NextEvent(t.Context())),
	} {
		t.Run(use, func(t *rig.T) { t.WantError(err, verbs.ErrClosed) })
	}
}

func closingEndsWaits(t *rig.T) {
	h := t.Host()
	cq := h.CQ(1)
	next := func() { t.WantError(rig.ErrOf(cq.Next(t.Context())), verbs.ErrClosed) }
	event := func() { t.WantError(rig.ErrOf(h.Device.NextEvent(t.Context())), verbs.ErrClosed) }
	t.Together(next, next, event, event, func() { wantNotified(t, cq, true) }, func() {
		time.Sleep(rig.Moment)
		for _, closeIt := range []func() error{cq.Close, h.PD.Close, h.Device.Close} {
			t.Must(closeIt())
		}
	})
}

func eventsWaitForTheirReaderAndGoWithTheirObject(t *rig.T) {
	h := t.Host()
	srq := h.SRQ(verbs.SRQAttr{})
	var ends []*rig.End
	for range 3 {
		e := h.End(verbs.QPConfig{SRQ: srq})
		t.Must(e.QP.Init())
		e.MoveTo(verbs.StateError)
		ends = append(ends, e)
	}
	t.Must(ends[1].QP.Close())
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for _, e := range []*rig.End{ends[0], ends[2]} {
		event, err := h.Device.NextEvent(ended)
		t.Want(err == nil && event.Kind == verbs.EventLastWQE && event.QP == e.QP, "got event %+v and error %v", event, err)
	}
	t.WantError(rig.ErrOf(h.Device.NextEvent(ended)), context.Canceled)
}
