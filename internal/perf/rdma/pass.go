package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft-rdma/weft/internal/perf"
)

// A warm-up runs straight into the measurement, with no control message between
// them, so that the links are connected and both ends are awake on their own processors.
const (
	warmUpTime  = 20 * time.Millisecond
	warmUpBytes = 32 << 20
	warmUpSteps = 4 // of a ping-pong, after each of which the ends may be moved apart
)

// A pass is a stretch of traffic between two meetings on the control connection.
// A size takes one, and one more after each lost ping. When the data is verified, a
// pass has no more messages than slots, which are filled before it and checked afterwards.
type pass struct {
	Number   uint16        `json:"number"`
	Size     int           `json:"size"`
	Count    uint64        `json:"count"`    // on each lane
	Duration time.Duration `json:"duration"` // if not 0, it ends the pass early
	WarmUp   bool          `json:"warm_up"`
}

// A tally is one end's account of a pass.
type tally struct {
	Sent       uint64        `json:"sent"`
	WarmUp     uint64        `json:"warm_up"` // sent before those
	Unanswered uint64        `json:"unanswered"`
	Elapsed    time.Duration `json:"elapsed"`
	Peak       float64       `json:"peak"` // messages a second

	// Of an unreliable stream: what came from the peer, and the time from first to last.
	Received  uint64        `json:"received"`
	Receiving time.Duration `json:"receiving"`
}

// marker returns the last byte of a Write in a ping-pong. It is never 0, and differs
// from that of the message before, and from those of recent passes.
func (p *pass) marker(index uint64) byte { return byte(p.Number)<<2 | byte(1+index%2) }

// lossPatience returns how long an unreliable message may take before it counts as lost.
func (s *Session) lossPatience() time.Duration {
	const perByte = 100 * time.Nanosecond
	return 200*time.Millisecond + time.Duration(s.pass.Size)*perByte
}

// mostPerPass returns the limit on a pass's Count.
func (s *Session) mostPerPass() uint64 {
	if s.Options.Verify {
		return uint64(s.memory.slots)
	}
	return 1 << (laneShift - 1)
}

func (s *Session) checkPass(p pass) error {
	o := &s.Options
	err := cmp.Or(
		within("its size", p.Size, 1, o.largest()),
		within("its count", p.Count, 1, s.mostPerPass()),
		within("its duration", p.Duration, 0, o.Duration),
	)
	if err == nil && o.Verify && (p.WarmUp || p.Duration > 0) {
		err = errors.New("it cannot be verified")
	}
	if err != nil {
		return fmt.Errorf("%s asked for a pass that was not agreed: %w", s.control.peer, err)
	}
	return nil
}

func (s *Session) initiates() bool { return s.Client || s.Options.Bidirectional }
func (s *Session) isTarget() bool  { return !s.Client || s.Options.Bidirectional }

// prepare readies this end for a pass, which the peer may start as soon as it is told.
func (s *Session) prepare(p pass) error {
	s.pass, s.received, s.firstArrival, s.lastArrival = p, 0, 0, 0
	for i := range s.lanes {
		s.prepareLane(&s.lanes[i])
	}
	if s.Options.Verb == Write && s.Options.Latency {
		for slot := range s.memory.slots {
			s.memory.slot(sink, 0, slot)[p.Size-1] = 0
		}
	}
	s.fillSources()
	return s.replenish()
}

// play runs this end's part of the prepared pass. A client's latencies go into times.
func (s *Session) play(times *perf.Histogram) (ours tally, err error) {
	c := s.control
	peerBusy, peerDone := context.WithCancel(c.ctx)
	var theirs tally
	reported := make(chan error, 1)
	go func() {
		defer peerDone()
		reported <- c.receive(kindSent, &theirs)
	}()
	if s.initiates() {
		if ours, err = s.initiate(c.ctx, times); err != nil {
			return ours, err
		}
		c.send(kindSent, ours)
	}
	if err := s.respond(peerBusy); err != nil && !errors.Is(err, context.Canceled) {
		return ours, err
	}
	if err := <-reported; err != nil {
		return ours, err
	}
	if !s.initiates() {
		c.send(kindSent, ours)
	}
	if s.receivesStream() {
		if err := s.settle(c.ctx, theirs); err != nil {
			return ours, err
		}
		ours.Received, ours.Receiving = s.received, s.lastArrival-s.firstArrival
	}
	return ours, s.verifyPass(ours, theirs)
}

func (s *Session) receivesStream() bool {
	return s.isTarget() && s.Options.usesReceives() && !s.Options.Latency
}

// respond does what the peer's requests need of this end, until ctx ends.
func (s *Session) respond(ctx context.Context) error {
	switch {
	case s.receivesStream():
		return s.absorb(ctx)
	case s.isTarget() && s.Options.pingPong():
		return s.echo(ctx)
	}
	return nil
}

func (s *Session) initiate(ctx context.Context, times *perf.Histogram) (tally, error) {
	steps := 1
	if s.Options.pingPong() {
		steps = warmUpSteps
	}
	var sent uint64
	for i := 0; s.pass.WarmUp && i < steps; i++ {
		var step tally
		var err error
		perf.KeepApart(func() {
			step, err = s.drive(ctx, s.warmUpCount(s.pass.Size), warmUpTime/time.Duration(steps), new(perf.Histogram))
		})
		if sent += step.Sent; err != nil || step.Unanswered > 0 {
			return tally{}, err
		}
	}
	measured, err := s.drive(ctx, s.pass.Count, s.pass.Duration, times)
	measured.WarmUp = sent
	return measured, err
}

func (s *Session) warmUpCount(size int) uint64 {
	return uint64(max(warmUpBytes/(size*len(s.lanes)), 1))
}

// drive runs the tool's measuring loop for count requests on each lane, or for duration if that is not 0.
func (s *Session) drive(ctx context.Context, count uint64, duration time.Duration, times *perf.Histogram) (tally, error) {
	until := ctx
	if duration > 0 {
		var cancel context.CancelFunc
		until, cancel = context.WithTimeout(ctx, duration)
		defer cancel()
	}
	switch {
	case s.Options.pingPong():
		return s.timeRoundTrips(ctx, until, count, times)
	case s.Options.Latency:
		return s.timeFetches(ctx, until, count, times)
	}
	return s.stream(ctx, until, count)
}
