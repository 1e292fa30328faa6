package soft

import (
	"cmp"
	"fmt"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
)

const (
	firstBackoff = 100 * time.Microsecond
	maxBackoff   = 100 * time.Millisecond
	triesToWarn  = 20
	maxGrace     = 500 * time.Millisecond
)

// A retrier is the state of a requester whose peer has turned a request down for
// now. The peer discards all that follows, so the requester goes back, pauses, and
// then lets its requests out slowly, in case they are discarded again.
type retrier struct {
	paused   bool
	window   uint32 // how many requests may be unacknowledged; 0 for any number
	tries    int    // of the oldest request
	invited  bool   // the latest was at the peer's word, and does not count
	giveUpAt time.Duration

	verdict *completionError // for the oldest request, when the timer fires

	timer *time.Timer
	dueAt time.Duration // 0 while the timer is not in use
}

// rnrDelay decodes MinRNRTimer.
func rnrDelay(code uint8) time.Duration {
	const unit = 10 * time.Microsecond
	switch code %= 32; {
	case code == 0:
		return unit << 16
	case code == 1:
		return unit
	case code%2 == 0:
		return unit << (code / 2)
	}
	return 3 * unit << (code/2 - 1)
}

// patience is how long a peer has to get ready, or 0 for ever.
func (q *qp) patience() time.Duration {
	if q.attr.Timeout == 0 {
		return 0
	}
	return 4096 * time.Nanosecond << q.attr.Timeout * time.Duration(q.attr.RetryCount+1)
}

func (q *qp) setTimer(d time.Duration) {
	if q.timer == nil {
		q.timer = clock.StoppedTimer(q.timerFired)
	}
	q.dueAt = clock.Now() + d
	q.timer.Reset(d)
}

func (q *qp) stopTimer() {
	if q.paused = false; q.dueAt != 0 {
		q.dueAt = 0
		q.timer.Stop()
	}
}

func (q *qp) timerFired() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.dueAt == 0 || clock.Now() < q.dueAt {
		return // it was stopped or set again while this call waited for the lock
	}
	if q.stopTimer(); q.pending != nil {
		q.giveUpConnecting()
		return
	}
	if verdict := q.verdict; verdict != nil && q.sq.head != q.sq.tail {
		q.failRequest(q.sq.head, verdict.status, verdict.cause)
	}
	q.verdict = nil
	q.pump(nil)
}

// failAfterGrace fails the oldest request, whose peer has gone, once an adapter would
// have run out of retries, or after maxGrace. Programs such as ibv_srq_pingpong end
// with requests outstanding, and would see the error ahead of their last successes.
func (q *qp) failAfterGrace(status provider.Status, cause error) {
	if q.verdict == nil || q.dueAt == 0 {
		q.setTimer(min(cmp.Or(q.patience(), maxGrace), maxGrace))
	}
	q.verdict, q.paused = cmp.Or(q.verdict, &completionError{status, cause}), true
}

// find returns the place of the outstanding request that has a number.
func (q *qp) find(seq uint32) (at uint32, ok bool) {
	sq := &q.sq
	for at = sq.head; at != sq.tail && !before(sq.next, at); at++ {
		if w := sq.at(at); w.state == sent && w.seq == seq {
			return at, true
		}
	}
	return 0, false
}

func (q *qp) takeNak(r *link.Round, p *link.Packet) {
	if q.paused || !before(p.Seq, q.nextSeq) {
		return // it is about an earlier try
	}
	q.complete(r)
	at, ok := q.find(p.Seq)
	if !ok {
		return
	}
	var err error
	switch p.Fault {
	case link.NoReceive, link.InjectedRNR, link.InjectedPortDown, link.InjectedDeath:
		if before(p.Seq, q.ackedSeq) {
			return
		}
		if q.acknowledged(p.Seq); p.Fault.Status() == provider.StatusRNRRetryExceeded {
			err = q.afterRNR(p.Fault, p.RNRTimer)
		} else {
			err = q.afterNotReady(p.Fault)
		}
	case link.NotReady, link.OutOfSequence: // from a peer that has carried out none of what is unacknowledged
		if at, ok = q.find(q.ackedSeq); !ok {
			return
		}
		err = q.afterNotReady(p.Fault)
	case link.Gone, link.InjectedFailure:
		if p.Fault == link.Gone && q.conn == nil {
			q.failAfterGrace(p.Fault.Status(), p.Fault.Err())
			return
		}
		at, err = q.sq.head, p.Fault.Err()
	default:
		q.acknowledged(p.Seq)
		err = p.Fault.Err()
	}
	if err != nil {
		q.condemn(failure{cause: describe(q.sq.at(at), err), sendStatus: p.Fault.Status(), sendAt: at})
		return
	}
	q.rewind(at)
	q.paused, q.window = true, 1
}

func (q *qp) afterRNR(fault link.Fault, timer uint8) error {
	q.counters.RNRNaksReceived++
	forever, genuine := q.attr.RNRRetry == provider.RNRRetryForever, fault == link.NoReceive
	if !q.invited || q.tries == 0 || !genuine {
		q.tries++
	}
	switch q.invited = false; {
	case forever && genuine:
		// The peer says when to try again, so the timer is only a backstop, and costs too much to set each time.
		if q.dueAt == 0 {
			q.setTimer(maxBackoff)
		}
		if q.tries == triesToWarn {
			q.device.config.Logger.Warn("a Send is still waiting for the peer to post a receive", "qp", q.String())
		}
	case forever || q.tries <= int(q.attr.RNRRetry):
		q.setTimer(rnrDelay(timer))
	case genuine:
		return fmt.Errorf("the peer has posted no receive, after %d retries", q.attr.RNRRetry)
	default:
		return fmt.Errorf("after %d retries, %w", q.attr.RNRRetry, fault.Err())
	}
	return nil
}

func (q *qp) afterNotReady(fault link.Fault) error {
	now := clock.Now()
	if q.giveUpAt == 0 {
		q.giveUpAt = now + q.patience()
	} else if now > q.giveUpAt && q.patience() != 0 {
		return fmt.Errorf("after %v, %w", q.patience().Round(time.Microsecond), fault.Err())
	}
	// The pause doubles, since it is as long as all the earlier ones.
	q.setTimer(min(max(now-(q.giveUpAt-q.patience()), firstBackoff), maxBackoff))
	return nil
}

// rewind has the requests from at onwards sent again.
func (q *qp) rewind(at uint32) {
	sq := &q.sq
	q.nextSeq = sq.at(at).seq
	q.askedSeq = q.nextSeq
	for i := at; i != sq.tail && !before(sq.next, i); i++ {
		if w := sq.at(i); w.state == sent {
			if w.state = queued; opcodes[w.op].answered {
				q.reads--
			}
		}
	}
	sq.next, sq.offset, q.oldestRead = at, 0, sq.head
	q.fault = nil // it is met again
}

func (q *qp) takeReady() {
	if q.paused {
		q.paused, q.invited = false, true
	}
}

func (q *qp) retrySucceeded() {
	q.tries, q.giveUpAt, q.invited = 0, 0, false
	if q.window *= 2; q.window >= q.sq.size {
		q.window = 0
	}
}
