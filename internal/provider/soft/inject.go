package soft

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/inject"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
)

// This file carries out the faults that package inject decides on. A request meets its
// fate before any way to the peer is chosen, so the faults are the same on all of them.
// A queue pair that has faults takes none of the short cuts, which so need no test of their own.

// An injector is the state of a queue pair's faults.
type injector struct {
	stream inject.Stream
	fates  []inject.Fate // one for each place in the send queue

	timer *time.Timer
	dueAt time.Duration // what the timer was last set for

	peerDead  bool
	deadUntil time.Duration // when the retries for a dead peer run out
}

func (q *qp) newInjector(adapter *inject.Adapter) *injector {
	return &injector{stream: adapter.NewStream(q.typ), fates: make([]inject.Fate, len(q.sq.wqes)), timer: clock.StoppedTimer(q.Resume)}
}

func (in *injector) reset() {
	in.stream.Reset()
	in.timer.Stop()
	in.dueAt, in.peerDead = 0, false
}

// reached reports whether a time has come. If not, the queue pair is resumed then.
func (in *injector) reached(t time.Duration) bool {
	left := t - clock.Now()
	if left > 0 && t != in.dueAt && t != inject.Never {
		in.dueAt = t
		clock.ResetPunctually(in.timer, left)
	}
	return left <= 0
}

func injected(format string, args ...any) error {
	return fmt.Errorf("%s (%w)", fmt.Sprintf(format, args...), inject.ErrInjected)
}

// logFault takes the word that asked for the fault.
func (q *qp) logFault(word string, args ...any) {
	if log := q.device.config.Logger; log.Enabled(context.Background(), slog.LevelInfo) {
		log.Info("fault injected", append([]any{"fault", word, "qp", q.String()}, args...)...)
	}
}

// decideFate is for the request that is being posted.
func (q *qp) decideFate(w *sendWQE) {
	if opcodes[w.op].packet == 0 {
		return
	}
	now := clock.Now()
	fate := q.faults.stream.Post(now, q.patience())
	q.faults.fates[q.sq.place(q.sq.tail)] = fate
	switch {
	case q.attr.State >= provider.StateSQE: // it is flushed
	case fate.Held || fate.Outcome == inject.PortIsDown:
		q.logFault("port-down", "request", w.id)
	case fate.Outcome == inject.Lost:
		q.logFault("loss", "request", w.id)
	case fate.Outcome == inject.Delivered && fate.Due > now:
		q.logFault("delay", "request", w.id, "by", fate.Due-now)
	}
}

// faultTakes reports whether a fault holds, loses or fails the request at next. It is inlined.
func (q *qp) faultTakes(w *sendWQE) bool { return q.faults != nil && q.meetFate(w) }

func (q *qp) meetFate(w *sendWQE) (taken bool) {
	in := q.faults
	fate := &in.fates[q.sq.place(q.sq.next)]
	switch {
	case opcodes[w.op].packet == 0:
		return false
	case !in.reached(fate.Due):
		return true
	case fate.Outcome == inject.Delivered:
		return false
	case fate.Outcome == inject.QPFails:
		q.stumble(provider.StatusFlushed, injected("the queue pair has had a fatal error"))
		return true
	case fate.Outcome == inject.PeerIsDead && !in.peerDead:
		q.logFault("peer-death", "request", w.id)
		if in.peerDead, in.deadUntil = true, inject.Never; q.patience() != 0 {
			in.deadUntil = clock.Now() + q.patience()
		}
		q.updateGate(false)
	}
	if q.typ != provider.RC {
		return q.vanish(w)
	}
	why := "the port is down"
	if fate.Outcome == inject.PeerIsDead {
		if why = "the peer is dead"; !in.reached(in.deadUntil) {
			return true
		}
	}
	q.stumble(provider.StatusRetryExceeded, injected("%s, and no answer has come in %v", why, q.patience().Round(time.Microsecond)))
	return true
}

// vanish completes a UC or UD request without sending it. One that is wrong goes on, to fail as it would have.
func (q *qp) vanish(w *sendWQE) bool {
	if q.typ == provider.UD && w.length > mtu || q.check(q.sq.buffers(q.sq.next), 0, q.domain) != nil {
		return false
	}
	w.state = done
	q.advance()
	return true
}

// failByInjection is the fatal error for which no request is to blame.
func (q *qp) failByInjection(cause error) {
	q.logFault("qp-error", "request", q.sq.at(q.sq.head).id)
	q.fail(failure{cause: cause, event: provider.EventQPFatal})
}

// cutOff returns why nothing reaches the queue pair, or 0.
func (q *qp) cutOff() link.Fault {
	switch {
	case q.faults == nil:
	case q.faults.peerDead:
		return link.InjectedDeath
	case q.device.adapter.PortDown():
		return link.InjectedPortDown
	}
	return 0
}

// obstacle returns the injected fault for which to turn a request down, or 0.
func (q *qp) obstacle(p *link.Packet) link.Fault {
	if !q.traits.Native {
		return 0 // such a peer cannot be told to try again
	}
	first := p.Flags&link.First != 0
	if fault := q.cutOff(); fault != 0 && first {
		return fault
	}
	needsReceive := p.Op == link.Send && first || p.Op == link.Write && p.Flags&(link.Last|link.HasImm) == link.Last|link.HasImm
	if needsReceive && q.acked && q.faults.stream.NotReady(q.counters.Receives) {
		q.logFault("rnr", "message", q.counters.Receives+1)
		return link.InjectedRNR
	}
	return 0
}

// gone is what a queue pair that has failed or was closed says to its peer's requests.
func (q *qp) gone() link.Fault {
	if errors.Is(q.err, inject.ErrInjected) {
		return link.InjectedFailure
	}
	return link.Gone
}

// PortChanged implements [inject.PortWatcher].
func (d *device) PortChanged(up bool) {
	for i := range d.qps {
		if q := d.qps[i].Load(); q != nil {
			q.mu.Lock()
			q.updateGate(true)
			q.mu.Unlock()
		}
	}
	word, event := "port-up", provider.Event{Kind: provider.EventPortActive, Owner: d, Port: 1}
	if !up {
		word, event.Kind, event.Err = "port-down", provider.EventPortError, injected("port 1 is down")
	}
	d.config.Logger.Info("fault injected", "fault", word, "port", event.Port)
	d.events.add(event)
}
