package pingpong

import (
	"errors"
	"fmt"
	"slices"

	"github.com/weft-rdma/weft/verbs"
)

const qkey = 0x11111111 // the original's

// queues holds one end's verbs objects.
type queues struct {
	Options
	port  verbs.PortAttr
	pd    *verbs.PD
	cq    *verbs.CQ
	srq   *verbs.SRQ // nil unless Shared
	lanes []lane
	owned []func() error // what close undoes, oldest first
}

// A lane is a queue pair, on which one message goes back and forth.
type lane struct {
	qp   *verbs.QP
	send verbs.SendWR

	sending  bool // a Send has not completed
	awaiting bool // it is the peer's turn
}

func openQueues(o Options, config verbs.Config) (*queues, error) {
	q := &queues{Options: o}
	if err := q.open(config); err != nil {
		return nil, errors.Join(err, q.close())
	}
	return q, nil
}

func (q *queues) open(config verbs.Config) error {
	device, err := config.Open(q.Device)
	if err != nil {
		return err
	}
	q.own(device.Close)
	if q.port, err = device.Port(q.Port); err != nil {
		return err
	}
	if err := q.suit(device.Attr(), q.port); err != nil {
		return err
	}
	if q.pd, err = device.NewPD(); err != nil {
		return err
	}
	q.own(q.pd.Close)
	if q.cq, err = device.NewCQ(q.RecvDepth + q.QueuePairs); err != nil {
		return err
	}
	q.own(q.cq.Close)
	size := verbs.QPCap{SendWR: 1, RecvWR: q.RecvDepth, SendSGE: 1, RecvSGE: 1}
	if q.Shared {
		if q.srq, err = q.pd.NewSRQ(verbs.SRQAttr{WR: q.RecvDepth, SGE: 1}); err != nil {
			return err
		}
		q.own(q.srq.Close)
		size.RecvWR = 0
	}
	for range q.QueuePairs {
		qp, err := q.pd.NewQP(verbs.QPConfig{Type: q.Type, SendCQ: q.cq, SRQ: q.srq, Cap: size})
		if err != nil {
			return err
		}
		q.lanes = append(q.lanes, lane{qp: qp})
	}
	return nil
}

func (q *queues) own(undo func() error) { q.owned = append(q.owned, undo) }

// close starts with the queue pairs, which use everything else.
func (q *queues) close() (err error) {
	for _, l := range q.lanes {
		err = errors.Join(err, l.qp.Close())
	}
	for _, undo := range slices.Backward(q.owned) {
		err = errors.Join(err, undo())
	}
	return err
}

// register returns a request's name for buf, in a region that close deregisters.
func (q *queues) register(buf []byte) (verbs.SGE, error) {
	mr, err := q.pd.Register(buf, verbs.LocalWrite)
	if err != nil {
		return verbs.SGE{}, err
	}
	q.own(mr.Deregister)
	return mr.SGE(buf), nil
}

// endpoints returns what the peer is told.
func (q *queues) endpoints() (local []verbs.Endpoint) {
	for _, l := range q.lanes {
		e := l.qp.Endpoint()
		if e.LID, e.GID = q.port.LID, (verbs.GID{}); q.GIDIndex >= 0 {
			e.GID = q.port.GIDs[q.GIDIndex]
		}
		local = append(local, e)
	}
	return local
}

// connect brings each queue pair up toward its counterpart, and gives it its Send of message.
func (q *queues) connect(remote []verbs.Endpoint, message verbs.SGE) error {
	if len(remote) != len(q.lanes) {
		return fmt.Errorf("it has %d queue pairs and this end has %d; give both the same -q", len(remote), len(q.lanes))
	}
	for i := range q.lanes {
		l := &q.lanes[i]
		attr := l.qp.AttrFor(remote[i])
		attr.Port, attr.MTU, attr.QKey, attr.Access = q.Port, q.MTU, qkey, 0
		attr.Dest.GIDIndex = max(q.GIDIndex, 0)
		if err := l.qp.BringUp(attr); err != nil {
			return err
		}
		l.send = verbs.SendWR{SGL: []verbs.SGE{message}}
		if q.Size <= l.qp.Config().Cap.Inline {
			l.send.Flags = verbs.Inline
		}
		if q.Type == verbs.UD {
			ah, err := q.pd.NewAH(attr.Dest)
			if err != nil {
				return err
			}
			q.own(ah.Close)
			l.send.AH, l.send.RemoteQPN, l.send.QKey = ah, remote[i].QPN, qkey
		}
	}
	return nil
}

func (q *queues) postRecv(wr verbs.RecvWR) error {
	if q.Shared {
		return q.srq.PostRecv(wr)
	}
	return q.lanes[0].qp.PostRecv(wr)
}
