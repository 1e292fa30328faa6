package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/weft-rdma/weft/verbs"
)

// queueSizes gives the receive queue four times the send queue's depth, as perftest does.
func queueSizes(j job) verbs.QPCap {
	return verbs.QPCap{SendWR: j.depth(), RecvWR: 4 * j.depth()}.WithDefaults()
}

// A queues posts to one queue pair and takes its completions. Every request is
// built before the clock starts.
type queues struct {
	qp   *verbs.QP
	cq   *verbs.CQ
	wait bool

	// sends is posted round and round. Only its last request is signalled, and
	// that one's ID is the number of places which its completion frees.
	sends       []verbs.SendWR
	next        int // in sends, for postOne
	depth, room int // of the send queue

	recvs    []verbs.RecvWR
	recvLen  uint32
	spent    int    // receives to post again
	received uint64 // messages, apart from end marks
	ended    bool   // an end mark has come

	completions [2 * batchLen]verbs.WC
}

// newQueues fills the receive queue with receives into in.
func newQueues(qp *verbs.QP, j job, request verbs.SendWR, in *verbs.MR) (*queues, error) {
	config := qp.Config()
	listLen := min(max(j.depth()/4, 1), batchLen)
	q := &queues{
		qp: qp, cq: config.SendCQ, wait: j.Verbs.Wait,
		sends: slices.Repeat([]verbs.SendWR{request}, listLen), depth: j.depth(), room: j.depth(),
		recvs:   slices.Repeat([]verbs.RecvWR{{SGL: in.SGL(in.Bytes())}}, listLen),
		recvLen: uint32(len(in.Bytes())), spent: config.Cap.RecvWR,
	}
	for i := range listLen - 1 {
		q.sends[i].Flags |= verbs.Unsignalled
	}
	q.sends[listLen-1].ID = uint64(listLen)
	return q, q.repost(1)
}

// reap takes the completions that are ready.
func (q *queues) reap() (err error) {
	var n int
	if q.wait {
		n, err = q.cq.Wait(context.Background(), q.completions[:])
	} else {
		n, err = q.cq.Poll(q.completions[:])
	}
	for i := range n {
		switch wc := &q.completions[i]; {
		case wc.Err != nil:
			return wc.Err
		case wc.Op != verbs.OpRecv:
			q.room += int(wc.ID)
		case wc.Len == q.recvLen:
			q.received++
			q.spent++
		case wc.Len == 0:
			q.ended = true
			q.spent++
		default:
			return fmt.Errorf("received %d bytes, want %d", wc.Len, q.recvLen)
		}
	}
	return err
}

// repost posts spent receives again, in lists of at least least.
func (q *queues) repost(least int) error {
	for q.spent >= least {
		n := min(q.spent, len(q.recvs))
		if err := q.qp.PostRecv(q.recvs[:n]...); err != nil {
			return err
		}
		q.spent -= n
	}
	return nil
}

// awaitRoom returns once the send queue has n free places.
func (q *queues) awaitRoom(n int) error {
	for q.room < n {
		if err := q.reap(); err != nil {
			return err
		}
	}
	return nil
}

// postLists posts sends n times, with perCall requests in each call.
func (q *queues) postLists(n, perCall int) error {
	for range n {
		if err := q.awaitRoom(len(q.sends)); err != nil {
			return err
		}
		for list := q.sends; len(list) > 0; list = list[perCall:] {
			if err := q.qp.PostSend(list[:perCall]...); err != nil {
				return err
			}
		}
		q.room -= len(q.sends)
	}
	return nil
}

// postOne posts the next request. It then gets ready for the one after, while this one travels.
func (q *queues) postOne() error {
	if err := q.qp.PostSend(q.sends[q.next : q.next+1]...); err != nil {
		return err
	}
	q.room--
	if q.next++; q.next == len(q.sends) {
		q.next = 0
	}
	if err := q.repost(1); err != nil {
		return err
	}
	return q.awaitRoom(1)
}

// postEndMark posts an empty Send.
func (q *queues) postEndMark() error {
	if err := q.awaitRoom(1); err != nil {
		return err
	}
	q.room--
	return q.qp.PostSend(verbs.SendWR{ID: 1})
}

// receiveToEndMark returns the number of messages that came before the next end mark.
func (q *queues) receiveToEndMark() (count uint64, err error) {
	for !q.ended {
		if err := q.reap(); err != nil {
			return 0, err
		}
		if err := q.repost(len(q.recvs)); err != nil {
			return 0, err
		}
	}
	count, q.received, q.ended = q.received, 0, false
	return count, nil
}
