package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/verbs"
)

// A verbsEnd is weft0 with default settings, and one PD and one CQ for all its
// queue pairs. The harness chooses its transport through the environment.
type verbsEnd struct {
	baseEnd
	pd  *verbs.PD
	cq  *verbs.CQ
	hub *verbsHub // nil without idle peers
}

// A card is what an end tells the other before their queue pairs connect.
type card struct {
	Endpoint verbs.Endpoint // for UD
	Port     uint16         // of the receiver's listener, for RC
	Addr     uint64         // of the buffer that one-sided requests name
	RKey     uint32
}

const qkey = 0x11111111

var linkNames = map[transport]string{shm: "shm", tcp: "iwarp"}

func openVerbs(s spec) (party, error) {
	e := new(verbsEnd)
	if err := e.open(s); err != nil {
		return nil, err
	}
	device, err := verbs.Open("")
	if err != nil {
		return nil, err
	}
	e.onClose(device.Close)
	if e.pd, err = device.NewPD(); err != nil {
		return nil, err
	}
	e.onClose(e.pd.Close)
	size := queueSizes(s.Job)
	if e.cq, err = device.NewCQ(size.SendWR + size.RecvWR); err != nil {
		return nil, err
	}
	e.onClose(e.cq.Close)
	if s.Job.IdlePeers > 0 {
		e.hub, err = e.startHub()
	}
	return e, err
}

// Addr is the plain connection's address and, after a comma, the one for idle peers.
func (e *verbsEnd) Addr() string {
	if e.hub == nil {
		return e.netEnd.Addr()
	}
	return e.netEnd.Addr() + "," + e.hub.ln.Addr().String()
}

func (e *verbsEnd) Echo(buf []byte) error { return e.hub.echo(buf) }

func (e *verbsEnd) Join(peer string) (traffic, error) {
	j := e.spec.Job
	peer, _, _ = strings.Cut(peer, ",")
	if err := e.Connect(peer); err != nil {
		return nil, err
	}
	config := verbs.QPConfig{SendCQ: e.cq, Cap: queueSizes(j)}
	grh := 0
	if j.Verbs.Op == opDatagram {
		config.Type, grh = verbs.UD, verbs.GRHLen
	}
	out, errOut := e.region(j.Size)
	in, errIn := e.region(grh + j.Size)
	if err := errors.Join(errOut, errIn); err != nil {
		return nil, err
	}
	data := newPayload(out.Bytes(), in.Bytes()[grh:])
	qp, err := e.pd.NewQP(config)
	if err != nil {
		return nil, err
	}
	e.onClose(qp.Close)

	request, exposed := requestFor(j, out, in)
	ours := card{Endpoint: qp.Endpoint(), Addr: exposed.Addr(), RKey: exposed.RKey()}
	if config.Type == verbs.UD {
		err = e.addressDatagrams(qp, ours, &request)
	} else {
		err = e.connectRC(qp, ours, &request)
	}
	if err != nil {
		return nil, err
	}
	q, err := newQueues(qp, j, request, in)
	if err != nil {
		return nil, err
	}
	run := verbsRun{end: e, q: q, data: data}
	return run.traffic(), e.meet() // so that no Send comes before the receives are posted
}

// meet returns once the other end has called it too.
func (e *verbsEnd) meet() error { return e.swap(true, new(bool)) }

func (e *verbsEnd) region(size int) (*verbs.MR, error) {
	buf, err := e.buffer(size)
	if err != nil {
		return nil, err
	}
	mr, err := e.pd.Register(buf, verbs.LocalWrite|verbs.RemoteAccess)
	if err == nil {
		e.onClose(mr.Deregister)
	}
	return mr, err
}

// requestFor returns the job's request, less its destination, and the region that the other end's names.
func requestFor(j job, out, in *verbs.MR) (request verbs.SendWR, exposed *verbs.MR) {
	switch j.Verbs.Op {
	case opRead:
		return verbs.SendWR{Op: verbs.OpRead, SGL: in.SGL(in.Bytes())}, out
	case opFetchAdd:
		return verbs.SendWR{Op: verbs.OpFetchAdd, SGL: in.SGL(in.Bytes()), Operand: 1}, in
	case opWrite:
		request.Op = verbs.OpWrite
	default:
		request.Op = verbs.OpSend
	}
	request.SGL = out.SGL(out.Bytes())
	if j.Size <= queueSizes(j).Inline {
		request.Flags = verbs.Inline
	}
	return request, in
}

func (e *verbsEnd) listenCM() (*cm.Listener, error) {
	return cm.Config{Device: e.pd.Device()}.Listen(net.JoinHostPort(e.host, "0"))
}

// connectRC connects qp through package cm, and aims request at the other end's buffer.
func (e *verbsEnd) connectRC(qp *verbs.QP, ours card, request *verbs.SendWR) (err error) {
	var ln *cm.Listener
	if !e.spec.Sender {
		if ln, err = e.listenCM(); err != nil {
			return err
		}
		defer ln.Close()
		ours.Port = ln.Addr().Port()
	}
	var theirs card
	if err := e.swap(ours, &theirs); err != nil {
		return err
	}
	request.RemoteAddr, request.RKey = theirs.Addr, theirs.RKey

	var conn *cm.Conn
	if e.spec.Sender {
		host := e.conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()
		conn, err = cm.Dial(context.Background(), netip.AddrPortFrom(host, theirs.Port).String(), cm.Params{QP: qp})
	} else {
		conn, err = ln.Accept(context.Background(), cm.Params{QP: qp})
	}
	if err != nil {
		return err
	}
	e.onClose(conn.Close)
	return e.checkLink(qp)
}

// checkLink keeps a row from measuring the other transport unnoticed.
func (e *verbsEnd) checkLink(qp *verbs.QP) error {
	if want := linkNames[e.spec.Job.Transport]; qp.Link() != want {
		return fmt.Errorf("a queue pair's link is %q, want %q", qp.Link(), want)
	}
	return nil
}

// addressDatagrams brings up a UD queue pair, and aims request at the other end's.
func (e *verbsEnd) addressDatagrams(qp *verbs.QP, ours card, request *verbs.SendWR) (err error) {
	attr := qp.AttrFor(verbs.Endpoint{})
	attr.QKey = qkey
	if err := qp.BringUp(attr); err != nil {
		return err
	}
	var theirs card
	if err := e.swap(ours, &theirs); err != nil {
		return err
	}
	request.RemoteQPN, request.QKey = theirs.Endpoint.QPN, qkey
	if request.AH, err = e.pd.NewAH(verbs.AHAttr{LID: theirs.Endpoint.LID, GID: theirs.Endpoint.GID}); err == nil {
		e.onClose(request.AH.Close)
	}
	return err
}

func (e *verbsEnd) Close() error {
	if e.spec.Verbose {
		logf("  counters (sender: %t): %+v", e.spec.Sender, e.pd.Device().Counters())
	}
	return e.baseEnd.Close()
}
