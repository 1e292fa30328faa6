package rig

import (
	"context"
	"errors"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/verbs"
)

// An End is a queue pair and what goes with it.
type End struct {
	*Host
	QP             *verbs.QP
	SendCQ, RecvCQ *verbs.CQ
	Conn           *cm.Conn // if package cm connected it
}

// End makes a queue pair in RESET, with a CQ of its own for each that config leaves out.
func (h *Host) End(config verbs.QPConfig) *End {
	h.t.Helper()
	size := config.Cap.WithDefaults()
	if config.SendCQ == nil {
		config.SendCQ = h.CQ(size.SendWR)
	}
	if config.RecvCQ == nil {
		config.RecvCQ = h.CQ(size.RecvWR)
	}
	qp, err := h.PD.NewQP(config)
	h.t.Must(err)
	h.t.Own(qp.Close)
	return &End{Host: h, QP: qp, SendCQ: config.SendCQ, RecvCQ: config.RecvCQ}
}

// EndOf wraps a connection.
func (t *T) EndOf(conn *cm.Conn) *End {
	return &End{&Host{t, conn.PD.Device(), conn.PD}, conn.QP, conn.CQ, conn.QP.Config().RecvCQ, conn}
}

// AttrFor returns the default attributes toward remote, tuned.
func (e *End) AttrFor(remote verbs.Endpoint, tune ...Tuning) verbs.QPAttr {
	attr := e.QP.AttrFor(remote)
	attr.QKey = QKey
	for _, change := range tune {
		change(&attr)
	}
	return attr
}

// BringUp takes the queue pair to RTS by hand.
func (e *End) BringUp(remote verbs.Endpoint, tune ...Tuning) {
	e.t.Helper()
	e.t.Must(e.QP.BringUp(e.AttrFor(remote, tune...)))
}

// MoveTo makes a transition that takes no attributes.
func (e *End) MoveTo(state verbs.State) {
	e.t.Helper()
	e.t.Must(e.QP.Modify(verbs.QPAttr{State: state}, verbs.AttrState))
}

// WantState checks the queue pair's state.
func (e *End) WantState(want verbs.State) {
	e.t.Helper()
	got := e.QP.Attr().State
	e.t.Want(got == want, "the queue pair is in %v (%v), want %v", got, e.QP.Err(), want)
}

// Post posts requests that must be accepted.
func (e *End) Post(list ...verbs.SendWR) {
	e.t.Helper()
	e.t.Must(e.QP.PostSend(list...))
}

// Recv posts a receive that must be accepted.
func (e *End) Recv(id uint64, sgl []verbs.SGE) {
	e.t.Helper()
	e.t.Must(e.QP.PostRecv(verbs.RecvWR{ID: id, SGL: sgl}))
}

// Do posts a request and waits for its success.
func (e *End) Do(wr verbs.SendWR) verbs.WC {
	e.t.Helper()
	e.Post(wr)
	wc := e.Sent(wr.ID)
	e.t.Want(wc.Op == wr.Op, "a %v completed as a %v", wr.Op, wc.Op)
	return wc
}

// Fails posts a request and waits for its failure, whose text is checked as by [T.WantError].
func (e *End) Fails(wr verbs.SendWR, status verbs.Status, mentions ...string) {
	e.t.Helper()
	e.Post(wr)
	e.Completes(e.SendCQ, wr.ID, status, mentions...)
}

// Sent waits for the next completion of the send queue, which must be the success of request id.
func (e *End) Sent(id uint64) verbs.WC {
	e.t.Helper()
	return e.Completes(e.SendCQ, id, verbs.StatusSuccess)
}

// Received is Sent for the receive queue.
func (e *End) Received(id uint64) verbs.WC {
	e.t.Helper()
	return e.Completes(e.RecvCQ, id, verbs.StatusSuccess)
}

// Completes waits for the next completion in cq, which must be of this queue pair and as described.
func (e *End) Completes(cq *verbs.CQ, id uint64, status verbs.Status, mentions ...string) verbs.WC {
	e.t.Helper()
	wc := e.t.Next(cq)
	e.t.Want(wc.ID == id && wc.Status == status && wc.QPN == e.QP.Num(),
		"got completion %+v, want request %d of queue pair %d with status %q", wc, id, e.QP.Num(), status)
	if status == verbs.StatusSuccess {
		e.t.Must(wc.Err)
	} else {
		e.t.WantError(wc.Err, status, mentions...)
	}
	return wc
}

// Next waits for a completion with any status.
func (t *T) Next(cq *verbs.CQ) verbs.WC {
	t.Helper()
	var out [1]verbs.WC
	n, err := cq.Wait(t.ctx, out[:])
	t.Want(n == 1 && err == nil, "waiting for a completion: got %d and error %v", n, err)
	return out[0]
}

// Quiet checks that cq is empty, and stays so for a moment.
func (t *T) Quiet(cq *verbs.CQ) {
	t.Helper()
	wc, err := cq.Next(t.Briefly())
	t.Want(errors.Is(err, context.DeadlineExceeded), "got completion %+v and error %v, want neither", wc, err)
}

// SendTo returns a Send to peer, addressed if the queue pairs are UD.
func (e *End) SendTo(peer *End, sgl []verbs.SGE) verbs.SendWR {
	e.t.Helper()
	if e.QP.Config().Type != verbs.UD {
		return verbs.SendWR{SGL: sgl}
	}
	to := peer.QP.Endpoint()
	return verbs.SendWR{SGL: sgl, AH: e.AH(verbs.AHAttr{LID: to.LID, GID: to.GID}), RemoteQPN: to.QPN, QKey: QKey}
}

// Reaches checks that a message gets from e to peer.
func (e *End) Reaches(peer *End) {
	e.t.Helper()
	const size, id = 100, 0xEC40
	src, dst := e.Buffer(size), peer.Buffer(verbs.GRHLen+size)
	peer.Recv(id, dst.All())
	e.Do(e.SendTo(peer, src.All()))
	length := int(peer.Received(id).Len)
	if e.QP.Config().Type == verbs.UD {
		dst.ExpectDatagram(length, src.Bytes())
		return
	}
	e.t.Want(length == size, "received %d bytes, want %d", length, size)
	dst.Expect(0, src.Bytes())
}
