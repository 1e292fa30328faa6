package soft

import (
	"errors"
	"fmt"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
)

// A failure is why a queue pair goes to the error state.
type failure struct {
	cause error
	asked bool // by a program, at either end

	// What the request that is to blame completes with, if there is one. The others are flushed.
	sendStatus provider.Status
	sendAt     uint32
	recvStatus provider.Status

	event provider.EventKind
	nak   link.Packet // for the peer, if it has a Fault
}

// A completionError is a failed completion's Err.
type completionError struct {
	status provider.Status
	cause  error
}

func (e *completionError) Error() string { return e.status.Error() + ": " + e.cause.Error() }

func (e *completionError) Unwrap() []error { return []error{e.status, e.cause} }

// condemn has the queue pair fail at the end of the current step, when no batch or
// request is half done. The first cause counts.
func (q *qp) condemn(f failure) {
	if q.doom == nil && q.attr.State != provider.StateError {
		q.doom = new(f)
	}
}

// fail moves the queue pair to the error state, at once.
func (q *qp) fail(f failure) {
	q.doom, q.fault, q.reads = nil, nil, 0
	if q.attr.State == provider.StateError {
		return
	}
	q.err = fmt.Errorf("%v: %w", q, f.cause)
	q.attr.State = provider.StateError
	if !f.asked {
		q.counters.Errors++
		q.device.config.Logger.Warn("queue pair failed", "cause", q.err)
	}
	var lastWords []link.Packet
	if f.nak.Fault != 0 {
		lastWords = append(lastWords, f.nak)
	}
	if injected := q.gone() == link.InjectedFailure; q.conn != nil || injected {
		goodbye := link.Packet{Op: link.Disconnect, Seq: q.attr.SendPSN, Fault: link.ResponderFault}
		if f.asked {
			goodbye.Fault = 0
		} else if injected {
			goodbye.Fault = link.InjectedFailure
		}
		lastWords = append(lastWords, goodbye)
	}
	q.detach(lastWords...)
	q.dropReplies()

	if f.event != 0 {
		q.device.events.raise(f.event, q.owner, q.err)
	}
	q.flushErr = &completionError{provider.StatusFlushed, q.err}
	if f.recvStatus != provider.StatusSuccess {
		q.failReceive(&completionError{f.recvStatus, q.err})
	}
	q.flushSends(f.sendAt, f.sendStatus, q.err)
	q.flushReceives()
	if q.srq != nil {
		q.device.events.raise(provider.EventLastWQE, q.owner, nil)
	}
	if q.conn != nil && q.conn.ownsCQ {
		q.sendCQ.finish(q.err)
	}
	q.conn.end(q.err)
}

// flushSends empties the send queue. The request at blamed gets status, unless that is success.
func (q *qp) flushSends(blamed uint32, status provider.Status, cause error) {
	sq := &q.sq
	for ; sq.head != sq.tail; sq.head++ {
		err := q.flushErr
		if sq.head == blamed && status != provider.StatusSuccess {
			err = &completionError{status, cause}
		}
		w := sq.at(sq.head)
		w.flags &^= provider.Unsignalled
		w.position = q.push(q.sendCQ, &provider.WC{ID: w.id, Err: err, Status: err.status, Op: w.op, QPN: q.num}, true)
	}
	sq.forgetProgress()
}

func (q *qp) flushReceives() {
	for q.rq.len() > 0 {
		q.failReceive(q.flushErr)
	}
}

func (q *qp) failReceive(err *completionError) {
	w, _ := q.rq.at(q.rq.head)
	q.rq.head++
	q.push(q.recvCQ, &provider.WC{ID: w.id, Err: err, Status: err.status, Op: provider.OpRecv, QPN: q.num}, true)
}

func describe(w *sendWQE, cause error) error { return fmt.Errorf("%v: %w", w, cause) }

// failRequest fails the request at the given place in the send queue. On UC and UD
// only the send queue stops, unless the connection manager has to report it.
func (q *qp) failRequest(at uint32, status provider.Status, cause error) {
	cause = describe(q.sq.at(at), cause)
	if q.typ == provider.RC || q.conn != nil {
		q.fail(failure{cause: cause, sendStatus: status, sendAt: at})
		return
	}
	cause = fmt.Errorf("%v: %w", q, cause)
	q.counters.Errors++
	q.device.config.Logger.Warn("send queue failed", "cause", cause)
	q.attr.State, q.flushErr = provider.StateSQE, &completionError{provider.StatusFlushed, cause}
	q.flushSends(at, status, cause)
}

// Broken implements [link.Owner].
func (q *qp) Broken(from link.Link, cause *link.Break) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if from == q.link {
		q.lose(cause)
	}
}

// lose gives up the link. Like an adapter's, a queue pair that was connected by
// hand says nothing of that until it has a request outstanding.
func (q *qp) lose(cause *link.Break) {
	if cause.Orderly && q.traits.Native {
		cause = &link.Break{Status: cause.Status, Cause: cause.Cause + "; it has exited or was killed, or its queue pair is gone"}
	}
	if q.conn == nil {
		q.detach()
		q.lost, q.sq.offset = cause, 0
		q.dropReplies()
		if q.complete(nil); q.typ == provider.RC && q.sq.head != q.sq.tail {
			if cause.Status == provider.StatusRetryExceeded {
				q.failAfterGrace(cause.Status, cause.Err())
			} else {
				q.failRequest(q.sq.head, cause.Status, cause.Err())
			}
		}
		q.pump(nil)
		return
	}
	if cause.Orderly {
		q.disconnected(0)
		return
	}
	f := failure{cause: cause.Err(), event: provider.EventQPFatal}
	if q.sq.head != q.sq.tail {
		f.sendStatus, f.sendAt = cause.Status, q.sq.head
	}
	q.fail(f)
}

// disconnected handles the peer's goodbye.
func (q *qp) disconnected(fault link.Fault) {
	f := failure{cause: provider.Errorf(provider.ErrDisconnected, "the peer disconnected"), asked: true}
	if fault != 0 {
		f = failure{cause: errors.New("the peer's queue pair has failed"), event: provider.EventQPFatal}
	}
	if fault == link.InjectedFailure {
		f.cause = injected("%v", f.cause)
	}
	q.fail(f)
}
