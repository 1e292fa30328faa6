package rds

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/weft-rdma/weft/internal/fifo"
	"github.com/weft-rdma/weft/internal/rdshook"
	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/rds/internal/flow"
)

const (
	// maxCompletions bounds those of successes and failures alike that are unread or promised.
	// As many failures again may be unread; any more go to Flush.
	maxCompletions = 1 << 16

	// Flush lists so many failures, and counts the rest.
	maxListedFailures = 1 << 10
)

var errTooManyCompletions = explain(syscall.ENOSPC, "%d completions are unread or under way; take some with WaitCompletions", maxCompletions)

// A Status is how a transfer ended. The values are Linux's.
type Status uint8

// After the last two, the transfer and its ACK may or may not have happened.
const (
	StatusSuccess     Status = iota
	StatusRemoteError        // the region's owner refused it, and dropped its ACK
	StatusCanceled           // [Conn.Cancel] or [Conn.Shutdown] gave up on it
	StatusDropped            // its flow failed
)

func (s Status) String() string {
	if s > StatusDropped {
		return fmt.Sprintf("status %d", uint8(s))
	}
	return [...]string{"success", "remote error", "canceled", "dropped"}[s]
}

// A Completion is the outcome of a [Transfer].
type Completion struct {
	Token  uint64
	Dst    netip.AddrPort
	Status Status
	Old    uint64 // the value that an atomic found
	Err    error  // the cause of a failure
}

// A TransferError is a failure for which no completion was asked, or whose completion was not read.
type TransferError struct{ Completion }

func (e *TransferError) Error() string {
	return fmt.Sprintf("transfer %d to %v: %v: %v", e.Token, e.Dst, e.Status, e.Err)
}

// Unwrap returns the cause.
func (e *TransferError) Unwrap() error { return e.Err }

// PollCompletions fills into with the completions that are ready, oldest first,
// and returns how many. Those of one destination come in the order of their transfers.
func (c *Conn) PollCompletions(into []Completion) int {
	q := &c.flows.completions
	if q.ready.Load() == 0 && q.promised.Load() > 0 && c.enter() {
		c.node.PushDeferred()
		c.pollForAnswers()
		c.running.Done()
	}
	return q.take(into)
}

func (c *Conn) pollForAnswers() bool {
	return c.node.Busy() && c.node.Poll(nil) || c.node.Poller().Glance()
}

// WaitCompletions is [Conn.PollCompletions], after waiting for at least one. Once the
// socket has closed and none is left, it fails with [net.ErrClosed].
func (c *Conn) WaitCompletions(ctx context.Context, into []Completion) (int, error) {
	if len(into) == 0 {
		return 0, c.opError("wait", netip.AddrPort{}, invalid("there is no room for a completion"))
	}
	q := &c.flows.completions
	for {
		closed := c.closed.Err() != nil
		if n := q.take(into); n > 0 {
			return n, nil
		} else if closed {
			return 0, c.opError("wait", netip.AddrPort{}, net.ErrClosed)
		} else if ctx.Err() != nil {
			return 0, c.opError("wait", netip.AddrPort{}, context.Cause(ctx))
		}
		park := func() {
			select {
			case <-q.arrived:
			case <-ctx.Done():
			case <-c.closed.Done():
			}
		}
		// One that waits only for failures leaves the transports to the socket's readers.
		if q.promised.Load() == 0 || !c.enter() {
			park()
			continue
		}
		found := c.spinForCompletion()
		if c.running.Done(); !found {
			c.node.RelyOnPoller(park)
		}
	}
}

func (c *Conn) spinForCompletion() bool {
	q := &c.flows.completions
	if c.node.PushDeferred(); !q.spinning.TryLock() {
		return false
	}
	defer q.spinning.Unlock()
	return q.waiter.WaitUnlocked(func() bool { return q.ready.Load() > 0 || c.pollForAnswers() })
}

// A completionQueue holds the outcomes of a socket's transfers.
type completionQueue struct {
	promised atomic.Int32 // transfers with NotifyAll, until their completions are taken
	ready    atomic.Int32
	arrived  chan struct{}
	events   rdshook.Events // nil unless the socket is the drop-in's

	spinning spin.Mutex // guards waiter
	waiter   spin.Waiter

	mu       spin.Mutex // taken after any flow's lock
	queue    fifo.Queue[queuedCompletion]
	unasked  []error // for Flush
	unlisted int
}

type queuedCompletion struct {
	Completion
	promised bool
}

func (q *completionQueue) promise() error {
	if q.promised.Add(1) > maxCompletions {
		q.retract()
		return errTooManyCompletions
	}
	return nil
}

func (q *completionQueue) retract() { q.promised.Add(-1) }

// Completed implements [flow.Owner].
func (t *flowTable) Completed(f *flow.Flow, o flow.Outcome) {
	done := Completion{Token: o.Token, Dst: f.Dst, Old: o.Old}
	switch {
	case o.Refused != nil:
		done.Status, done.Err = StatusRemoteError, o.Refused
	case errors.Is(o.Lost, errCanceled) || o.Lost != nil && t.givingUp.Load():
		done.Status, done.Err = StatusCanceled, o.Lost
	case o.Lost != nil:
		done.Status, done.Err = StatusDropped, o.Lost
	case o.Notify != NotifyAll:
		return
	}
	t.completions.add(done, o.Notify)
}

func (q *completionQueue) add(done Completion, notify Notify) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case notify == NotifyAll || notify == NotifyFailures && q.queue.Len() < 2*maxCompletions:
		q.queue.Push(queuedCompletion{done, notify == NotifyAll})
		q.ready.Store(int32(q.queue.Len()))
		if spin.Signal(q.arrived); q.events != nil {
			q.events.Completed()
		}
	case errors.Is(done.Err, errCanceled):
	case q.events != nil:
		q.events.Failed(&TransferError{done})
	case len(q.unasked) < maxListedFailures:
		q.unasked = append(q.unasked, &TransferError{done})
	default:
		q.unlisted++
	}
}

func (q *completionQueue) take(into []Completion) (n int) {
	if q.ready.Load() == 0 {
		return 0
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	for ; n < len(into) && q.queue.Len() > 0; n++ {
		next := q.queue.Pop()
		if into[n] = next.Completion; next.promised {
			q.retract()
		}
	}
	if q.ready.Store(int32(q.queue.Len())); q.queue.Len() > 0 {
		spin.Signal(q.arrived) // for another waiter
	}
	return n
}

func (q *completionQueue) takeFailures() (errs []error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if errs = q.unasked; q.unlisted > 0 {
		errs = append(errs, fmt.Errorf("%d more transfers failed", q.unlisted))
	}
	q.unasked, q.unlisted = nil, 0
	return errs
}

// unreadRefusal returns the first, which stays queued. Other failures have a [DeliveryError].
func (q *completionQueue) unreadRefusal() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, queued := range q.queue.All() {
		if queued.Status == StatusRemoteError {
			return &TransferError{queued.Completion}
		}
	}
	return nil
}
