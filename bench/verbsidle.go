package main

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"sync"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/verbs"
)

// visitLen is the longest message of an idle peer. It fits a default queue pair inline.
const visitLen = 64

// A verbsHub gives each idle peer a queue pair of the default size, on its end's
// PD and CQ, and keeps a receive posted on it.
type verbsHub struct {
	end *verbsEnd
	ln  *cm.Listener
	// One buffer serves every receive, because peers visit one at a time, and
	// so the memory that is measured is the library's.
	mailbox *verbs.MR

	accepting context.Context // ends with the reason why no more peers are accepted
	conns     []*cm.Conn      // accept's until then

	mu  sync.Mutex
	qps []*verbs.QP // by their receives' ID
}

func (e *verbsEnd) startHub() (_ *verbsHub, err error) {
	h := &verbsHub{end: e}
	if h.mailbox, err = e.region(visitLen); err != nil {
		return nil, err
	}
	// Each receive is flushed when its peer goes.
	if err := e.cq.Resize(e.cq.Size() + e.spec.Job.IdlePeers); err != nil {
		return nil, err
	}
	if h.ln, err = e.listenCM(); err != nil {
		return nil, err
	}
	e.onClose(h.close)
	var stop context.CancelCauseFunc
	h.accepting, stop = context.WithCancelCause(context.Background())
	go func() {
		for h.accepting.Err() == nil {
			if err := h.accept(); err != nil {
				stop(err)
			}
		}
	}()
	return h, nil
}

func (h *verbsHub) accept() error {
	request, err := h.ln.Next(h.accepting)
	if err != nil {
		return err
	}
	qp, err := h.end.pd.NewQP(verbs.QPConfig{SendCQ: h.end.cq})
	if err != nil {
		return err
	}
	h.mu.Lock()
	id := uint64(len(h.qps))
	h.qps = append(h.qps, qp)
	h.mu.Unlock()
	conn, err := request.Accept(h.accepting, cm.Params{QP: qp, Prepare: func(*cm.Conn) error { return postRecv(qp, id, h.mailbox) }})
	if err == nil {
		h.conns = append(h.conns, conn)
	}
	return err
}

func (h *verbsHub) echo(buf []byte) error {
	wc, err := h.end.cq.Next(h.accepting)
	if err != nil {
		return errors.Join(err, context.Cause(h.accepting))
	}
	h.mu.Lock()
	qp := h.qps[wc.ID]
	h.mu.Unlock()
	n := copy(buf, h.mailbox.Bytes()[:wc.Len])
	return errors.Join(h.end.checkLink(qp), postRecv(qp, wc.ID, h.mailbox), postInline(qp, buf[:n]))
}

func (h *verbsHub) close() error {
	err := h.ln.Close()
	<-h.accepting.Done()
	for _, conn := range h.conns {
		err = errors.Join(err, conn.Close())
	}
	for _, qp := range h.qps {
		err = errors.Join(err, qp.Close())
	}
	return err
}

func postRecv(qp *verbs.QP, id uint64, mr *verbs.MR) error {
	return qp.PostRecv(verbs.RecvWR{ID: id, SGL: mr.SGL(mr.Bytes())})
}

// postInline leaves no completion behind for a busy queue pair on the same CQ to find.
func postInline(qp *verbs.QP, p []byte) error {
	return qp.PostSend(verbs.SendWR{Flags: verbs.Inline | verbs.Unsignalled, SGL: []verbs.SGE{{Buf: p}}})
}

// A verbsVisitor is an idle peer: a connection to each hub, which carries one message each way.
type verbsVisitor struct {
	config cm.Config
	conns  []*cm.Conn // the last is in use
	inbox  []byte     // its receive buffer
}

func openVerbsVisitor(s spec) (endpoint, error) {
	addr, err := netip.ParseAddr(s.Hosts[0])
	return &verbsVisitor{config: cm.Config{LocalAddr: addr}}, err
}

func (v *verbsVisitor) Addr() string { return v.config.LocalAddr.String() }

func (v *verbsVisitor) Connect(hub string) error {
	_, hub, _ = strings.Cut(hub, ",")
	inbox := make([]byte, visitLen)
	conn, err := v.config.Dial(context.Background(), hub, cm.Params{Prepare: func(c *cm.Conn) error {
		mr, err := c.Register(inbox, verbs.LocalWrite)
		if err != nil {
			return err
		}
		return postRecv(c.QP, 0, mr)
	}})
	if err == nil {
		v.conns, v.inbox = append(v.conns, conn), inbox
	}
	return err
}

func (v *verbsVisitor) Send(p []byte) error { return postInline(v.conns[len(v.conns)-1].QP, p) }

func (v *verbsVisitor) Recv(p []byte) (int, error) {
	wc, err := v.conns[len(v.conns)-1].CQ.Next(context.Background())
	if err != nil {
		return 0, err
	}
	return copy(p, v.inbox[:wc.Len]), nil
}

func (v *verbsVisitor) Close() (err error) {
	for _, conn := range v.conns {
		err = errors.Join(err, conn.Close())
	}
	return err
}
