package perf

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/wire/stress"
)

const (
	sampleInterval = time.Second
	pollInterval   = 5 * time.Millisecond // before and after measuring, when waking up costs nothing

	// A flow that cannot connect fails after the same timeout as a silent lane, and can say why.
	connectGrace = time.Second

	// The warm-up starts once every lane has been heard from. Oracle's end
	// discards its first two seconds, and both ends should measure the same ones.
	weftWarmUp   = 100 * time.Millisecond
	oracleWarmUp = 2 * time.Second
)

// A phase is a stage of a run. They follow in this order, though a run that is stopped early skips some.
type phase uint8

const (
	connecting phase = iota // some lane has not been heard from
	warmingUp
	measuring
	draining // no new requests; some of ours await their acks
	drained  // the peer's may still do, and our transfers may be under way
	settled  // the peer's transfers may be
	finished
)

// A controlEvent is a notice from the peer, or the reason why none will come.
type controlEvent struct {
	notice stress.Notice
	err    error
}

// A supervisor takes a run through its phases, samples its tasks and gives the verdict.
type supervisor struct {
	*Stress
	report     func(*StressSample)
	taskErrors chan error
	fromPeer   chan controlEvent

	phase                           phase
	startedAt, enteredAt, sampledAt time.Duration
	peerDrained, peerSettled        bool
	peerClosed                      bool
	unsent                          []stress.Notice // over RDS
	cpu                             CPUMeter
	result                          StressResult
}

func newSupervisor(s *Stress, report func(*StressSample)) *supervisor {
	if s.control.weft {
		s.tasks[0].notices = make(chan stress.Notice, closingNotices)
	}
	now := clock.Now()
	return &supervisor{
		Stress: s, report: report, taskErrors: make(chan error), fromPeer: make(chan controlEvent),
		startedAt: now, enteredAt: now, sampledAt: now,
		peerDrained: !s.control.weft, // Oracle's tool never says
		peerSettled: !hasRDMA(s.Options),
	}
}

func (s *supervisor) supervise(ctx context.Context) error {
	_, err := s.takeSample() // starts the CPU meter
	interrupt := ctx.Done()
	for err == nil && s.phase != finished {
		select {
		case <-interrupt:
			interrupt = nil
			err = s.stop()
		case err = <-s.taskErrors:
		case event := <-s.fromPeer:
			err = s.hear(event)
		case notice := <-s.tasks[0].notices:
			err = s.hear(controlEvent{notice: notice})
		case <-time.After(s.untilTick()):
			err = s.tick()
		}
	}
	if s.phase < draining {
		_, _ = s.takeSample() // a failed run still shows how far it came
	}
	if err == nil {
		s.lingerForNotices()
	}
	return err
}

func (s *supervisor) untilTick() time.Duration {
	if s.phase != measuring {
		return pollInterval
	}
	return sampleInterval - (clock.Now()-s.enteredAt)%sampleInterval
}

func (s *supervisor) enter(next phase) { s.phase, s.enteredAt = next, clock.Now() }

func (s *supervisor) tick() error {
	if err := s.checkSilence(); err != nil {
		return err
	}
	s.extendWriteDeadlines()
	s.sendNotices()
	inPhase := clock.Now() - s.enteredAt
	switch s.phase {
	case connecting:
		if s.allHeard() {
			s.enter(warmingUp)
		}
	case warmingUp:
		if inPhase >= oracleWarmUp || s.control.weft && inPhase >= weftWarmUp {
			_, err := s.takeSample()
			s.result.Measured = StressSample{}
			s.enter(measuring)
			return err
		}
	case measuring:
		sample, err := s.takeSample()
		if err != nil {
			return err
		}
		s.report(sample)
		if s.active && s.runTime() > 0 && inPhase >= s.runTime() {
			return s.stop()
		}
	case draining:
		if _, waiting := s.findLane(func(l *lane) bool { return l.ours.length > 0 }); !waiting {
			s.announce(stress.Drained)
			s.enter(drained)
		}
	case drained, settled:
		if !s.conclude() && inPhase > s.cfg.Timeout {
			return fmt.Errorf("the peer did not confirm the end of the run within %v", s.cfg.Timeout)
		}
	case finished:
	}
	return nil
}

// conclude moves on from the last two phases if it can. A Read is checked after its
// ack has gone, so only a further notice tells the peer that the last ones were right.
func (s *supervisor) conclude() (moved bool) {
	_, transferring := s.findLane(func(l *lane) bool { return l.rdma != nil && l.rdma.underWay > 0 })
	switch {
	case !s.peerDrained || transferring:
		return false
	case s.phase == drained && hasRDMA(s.Options):
		s.announce(stress.Settled)
		s.enter(settled)
	case s.peerSettled:
		s.enter(finished)
	default:
		return false
	}
	return true
}

// extendWriteDeadlines bounds the calls of RDMA, which may wait. One that does
// holds its task's lock, and so keeps the supervisor from coming here again.
func (s *supervisor) extendWriteDeadlines() {
	if hasRDMA(s.Options) {
		for _, t := range s.tasks {
			_ = t.conn.SetWriteDeadline(time.Now().Add(sampleInterval).Add(s.cfg.Timeout))
		}
	}
}

func (s *supervisor) runTime() time.Duration { return time.Duration(s.Options.Seconds) * time.Second }

// checkSilence catches the loss that no later datagram reveals: that of the last one in flight.
func (s *supervisor) checkSilence() error {
	limit := clock.Now() - s.cfg.Timeout
	if s.phase == connecting {
		limit -= connectGrace
	}
	if dst, silent := s.findLane(func(l *lane) bool {
		return max(l.heardAt, s.startedAt) < limit && (s.phase < draining || l.ours.length > 0)
	}); silent {
		return fmt.Errorf("nothing came from %v for %v: a datagram is lost, or the peer is stuck or unreachable", dst, s.cfg.Timeout)
	}
	return nil
}

func (s *supervisor) allHeard() bool {
	_, unheard := s.findLane(func(l *lane) bool { return !l.heard })
	return !unheard
}

func (s *supervisor) findLane(match func(*lane) bool) (dst netip.AddrPort, found bool) {
	for _, t := range s.tasks {
		if dst, found = t.findLane(match); found {
			break
		}
	}
	return dst, found
}

// takeSample returns what happened since the previous one, and adds it to the result.
func (s *supervisor) takeSample() (sample *StressSample, err error) {
	sample = new(StressSample)
	for _, t := range s.tasks {
		t.collect(sample)
	}
	now := clock.Now()
	sample.Elapsed, s.sampledAt = now-s.sampledAt, now
	if s.cfg.MeasureCPU {
		sample.CPUPercent, err = s.cpu.Percent()
	}
	s.result.Measured.add(sample)
	return sample, err
}

func (s *supervisor) stop() error {
	if s.phase >= draining {
		return nil
	}
	for _, t := range s.tasks {
		t.stopRequesting()
	}
	s.announce(stress.Stop)
	s.enter(draining)
	_, err := s.takeSample()
	return err
}

func (s *supervisor) hear(event controlEvent) error {
	switch {
	case event.err != nil:
		return s.hearClosing(event.err)
	case s.control.weft && event.notice.Kind == stress.Stop:
		return s.stop()
	case s.control.weft && event.notice.Kind == stress.Drained:
		s.peerDrained = true
		return s.stop()
	case s.control.weft && event.notice.Kind == stress.Settled:
		s.peerSettled = true
		return nil
	case s.control.weft && event.notice.Kind == stress.Failed:
		return fmt.Errorf("the peer failed: %s", event.notice.Text)
	}
	return errors.New("the peer sent something unexpected on the control connection")
}

func (s *supervisor) hearClosing(cause error) error {
	s.peerClosed = true
	switch {
	case s.phase >= drained && s.peerDrained && s.peerSettled:
		return nil
	case !errors.Is(cause, io.EOF):
		return fmt.Errorf("the peer went away in mid-run: %w", cause)
	case s.control.weft || s.active || !s.allHeard() || endedEarly(s.runTime(), clock.Now()-s.startedAt):
		return errors.New("the peer went away in mid-run: it closed the control connection")
	}
	// This is how Oracle's active end stops. It acknowledges nothing more, so there is no draining.
	err := s.stop()
	s.enter(finished)
	return err
}

// endedEarly reports whether Oracle's active end left before its time, which starts four seconds late.
func endedEarly(agreed, elapsed time.Duration) bool {
	const lateStart = 3 * time.Second // with a margin
	drift := agreed / 1000            // between the two hosts' clocks
	return agreed > 0 && elapsed < lateStart+agreed-drift
}
