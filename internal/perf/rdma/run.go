package rdma

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/perf"
	"github.com/weft-rdma/weft/verbs"
)

const (
	// A peer's end breaks its queue pairs and its control connection together, and
	// the latter says why. This is how long a failed request waits for that news.
	explanationPatience = 250 * time.Millisecond

	// So many passes in a row that deliver nothing mean that there is no path.
	maxBarrenPasses = 25
)

// Run measures each size, and reports it at both ends. If either end fails or
// its context ends, both return the reason. A client whose context ends may first
// report a [Result.Partial].
func (s *Session) Run(report func(Result)) error {
	if runtime.GOMAXPROCS(0) < 2 {
		runtime.GOMAXPROCS(2) // the device and the control connection need one beside the measuring loop
	}
	run := s.follow
	if s.Client {
		run = s.lead
	}
	var cpu perf.CPUMeter
	if s.config.MeasureCPU {
		_, _ = cpu.Percent() // an error recurs below
	}
	err := run(func(r Result) error {
		r.Link, r.CPUPercent = s.lanes[0].qp.Link(), nil
		if s.config.MeasureCPU {
			percent, err := cpu.Percent()
			if err != nil {
				return err
			}
			r.CPUPercent = &percent
		}
		report(r)
		return nil
	})
	if err == nil {
		return nil
	}
	if _, failedRequest := errors.AsType[verbs.Status](err); failedRequest {
		select {
		case <-s.control.ctx.Done():
		case <-time.After(explanationPatience):
		}
	}
	return fmt.Errorf("%w (local QP %#06x, remote QP %#06x)", s.control.fail(err), s.Local[0].QPN, s.Remote[0].QPN)
}

// lead is the client's side of a run.
func (s *Session) lead(report func(Result) error) error {
	for _, size := range s.Options.sizes() {
		result, err := s.measure(size)
		if result.Partial {
			return errors.Join(err, report(result))
		}
		if err != nil {
			return err
		}
		s.control.send(kindResult, result)
		if err := report(result); err != nil {
			return err
		}
	}
	s.control.send(kindFinish, nil)
	return nil
}

// measure returns a partial result with its error if the client is interrupted, and its own count is the whole story.
func (s *Session) measure(size int) (Result, error) {
	o, times := &s.Options, new(perf.Histogram)
	receiverCounts := o.usesReceives() && !o.reliable() && !o.Latency
	warmUp := !o.Verify
	if warmUp && receiverCounts {
		// The usual warm-up would leave a backlog, for which the measured messages would be dropped.
		count := min(s.warmUpCount(size), uint64(o.receiveDepth()))
		if _, _, err := s.leadPass(pass{Number: s.pass.Number + 1, Size: size, Count: count}, nil); err != nil {
			return Result{}, err
		}
		warmUp = false
	}
	var out, back flow
	deadline, barren := clock.Now()+o.Duration, 0
	for ; barren < maxBarrenPasses; warmUp = false {
		p := pass{Number: s.pass.Number + 1, Size: size, Count: s.mostPerPass(), WarmUp: warmUp}
		left := deadline - clock.Now()
		if o.Duration == 0 {
			p.Count = min(p.Count, o.Iterations-out.sent/uint64(o.QueuePairs))
		} else if !o.Verify {
			p.Duration = max(left, 1)
		}
		if p.Count == 0 || o.Duration > 0 && left <= 0 && out.sent > 0 {
			break
		}
		ours, theirs, err := s.leadPass(p, times)
		before := out.delivered
		out.add(ours, theirs, receiverCounts)
		if err != nil {
			if !s.control.interrupted() || receiverCounts || o.Bidirectional || out.delivered == 0 {
				return Result{}, err
			}
			result := s.summarise(size, out, flow{}, times)
			result.Partial = true
			return result, err
		}
		back.add(theirs, ours, receiverCounts)
		if barren++; out.delivered > before {
			barren = 0
		}
	}
	if out.delivered == 0 || barren == maxBarrenPasses {
		return Result{}, fmt.Errorf("%s messages of %d bytes are all being lost on the way to or from %s; check that no firewall drops the device's traffic", o.Connection, size, s.control.peer)
	}
	return s.summarise(size, out, back, times), nil
}

func (s *Session) summarise(size int, out, back flow, times *perf.Histogram) Result {
	result := resultOf(size, out, back)
	if s.Options.Latency {
		result.Latency, result.Times = latencyOf(times), times
	}
	return result
}

func (s *Session) leadPass(p pass, times *perf.Histogram) (ours, theirs tally, err error) {
	if err = s.prepare(p); err == nil {
		s.control.send(kindPass, p)
		err = s.control.receive(kindReady, new(any))
	}
	if err == nil {
		ours, err = s.play(times)
	}
	if err == nil {
		err = s.control.receive(kindChecked, &theirs)
	}
	return ours, theirs, err
}

// follow is the server's side of a run.
func (s *Session) follow(report func(Result) error) error {
	for due := len(s.Options.sizes()); due > 0; {
		m, err := s.control.next()
		if err != nil {
			return err
		}
		if m.kind == kindResult {
			due--
			err = s.followResult(m, report)
		} else {
			err = s.followPass(m)
		}
		if err != nil {
			return err
		}
	}
	return s.control.receive(kindFinish, new(any))
}

func (s *Session) followResult(m message, report func(Result) error) error {
	var result Result
	if err := s.control.decode(m, kindResult, &result); err != nil {
		return err
	}
	if result.Size != s.pass.Size || result.Size == 0 || s.Options.Latency != (result.Latency != nil) {
		return fmt.Errorf("%s sent a result that is not of this run", s.control.peer)
	}
	return report(result)
}

func (s *Session) followPass(m message) error {
	var p pass
	if err := s.control.decode(m, kindPass, &p); err != nil {
		return err
	}
	if err := s.checkPass(p); err != nil {
		return err
	}
	if err := s.prepare(p); err != nil {
		return err
	}
	s.control.send(kindReady, nil)
	ours, err := s.play(nil)
	if err == nil {
		s.control.send(kindChecked, ours)
	}
	return err
}
