package rig

import (
	"context"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/verbs"
)

// QKey is the Q_Key of the UD queue pairs that [T.Connect] brings up.
const QKey = 0x11223344

// A Host is an opened device and a protection domain.
type Host struct {
	t      *T
	Device *verbs.Device
	PD     *verbs.PD
}

// Host opens the target's device.
func (t *T) Host() *Host {
	t.Helper()
	device, err := t.Target.Config.Open(t.Target.Device)
	t.Must(err)
	t.Own(device.Close)
	return (&Host{t: t, Device: device}).OtherDomain()
}

// OtherDomain returns the same device with a new protection domain.
func (h *Host) OtherDomain() *Host {
	h.t.Helper()
	pd, err := h.Device.NewPD()
	h.t.Must(err)
	h.t.Own(pd.Close)
	return &Host{h.t, h.Device, pd}
}

// Port describes port 1.
func (h *Host) Port() verbs.PortAttr {
	h.t.Helper()
	port, err := h.Device.Port(1)
	h.t.Must(err)
	return port
}

// CQ makes a completion queue.
func (h *Host) CQ(size int) *verbs.CQ {
	h.t.Helper()
	cq, err := h.Device.NewCQ(size)
	h.t.Must(err)
	h.t.Own(cq.Close)
	return cq
}

// SRQ makes a shared receive queue.
func (h *Host) SRQ(attr verbs.SRQAttr) *verbs.SRQ {
	h.t.Helper()
	srq, err := h.PD.NewSRQ(attr)
	h.t.Must(err)
	h.t.Own(srq.Close)
	return srq
}

// MW makes a memory window.
func (h *Host) MW(kind verbs.MWType) *verbs.MW {
	h.t.Helper()
	mw, err := h.PD.NewMW(kind)
	h.t.Must(err)
	h.t.Own(mw.Close)
	return mw
}

// AH makes an address handle.
func (h *Host) AH(attr verbs.AHAttr) verbs.AH {
	h.t.Helper()
	ah, err := h.PD.NewAH(attr)
	h.t.Must(err)
	h.t.Own(ah.Close)
	return ah
}

// Event waits for an event of one kind, and passes over others.
func (h *Host) Event(kind verbs.EventKind) verbs.Event {
	h.t.Helper()
	event, err := h.nextEvent(h.t.ctx, kind)
	h.t.Want(err == nil, "no event %q: %v", kind, err)
	return event
}

// NoEvent checks that no event of a kind is there, or comes soon.
func (h *Host) NoEvent(kind verbs.EventKind) {
	h.t.Helper()
	event, err := h.nextEvent(h.t.Briefly(), kind)
	h.t.Want(err != nil, "unwanted event %q: %v", kind, event.Err)
}

func (h *Host) nextEvent(ctx context.Context, kind verbs.EventKind) (verbs.Event, error) {
	for {
		if event, err := h.Device.NextEvent(ctx); err != nil || event.Kind == kind {
			return event, err
		}
	}
}

// Pair returns connected queue pairs, each on a device of its own.
func (t *T) Pair(config verbs.QPConfig, tune ...Tuning) (a, b *End) {
	t.Helper()
	a, b = t.Host().End(config), t.Host().End(config)
	t.Connect(a, b, tune...)
	return a, b
}

// RC is Pair with the defaults.
func (t *T) RC(tune ...Tuning) (a, b *End) {
	t.Helper()
	return t.Pair(verbs.QPConfig{}, tune...)
}

// A Tuning changes the attributes with which a queue pair is brought up by hand.
type Tuning func(*verbs.QPAttr)

// Connect brings two queue pairs up, in the target's way.
func (t *T) Connect(a, b *End, tune ...Tuning) {
	t.Helper()
	if t.Target.Listen == "" {
		a.BringUp(b.QP.Endpoint(), tune...)
		b.BringUp(a.QP.Endpoint(), tune...)
		return
	}
	t.Want(len(tune) == 0, "a test that tunes attributes needs a target that connects by hand")
	listener := b.Listen(cm.SpaceTCP, t.Target.Listen)
	t.Together(
		func() { b.Conn = t.Keep(listener.Accept(t.ctx, cm.Params{QP: b.QP})) },
		func() { a.Conn = t.Keep(cm.Dial(t.ctx, listener.Addr().String(), cm.Params{QP: a.QP})) },
	)
	t.Must(listener.Close())
}

// Listen starts a listener.
func (h *Host) Listen(space cm.PortSpace, address string) *cm.Listener {
	h.t.Helper()
	listener, err := cm.Config{Device: h.Device, Space: space}.Listen(address)
	h.t.Must(err)
	h.t.Own(listener.Close)
	return listener
}

// Keep takes the results of a dial or an accept that must succeed.
func (t *T) Keep(conn *cm.Conn, err error) *cm.Conn {
	t.Helper()
	t.Must(err)
	t.Own(conn.Close)
	return conn
}
