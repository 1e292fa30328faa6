package rdma

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/perf"
	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/internal/watchdog"
)

const (
	// eagerLoads outlast a round trip of direct Writes.
	eagerLoads = 64

	// A wait for a Write that has lasted napAfter gives up its processor between looks.
	napAfter = 5 * time.Millisecond
	nap      = 50 * time.Microsecond
)

var errLost = errors.New("no answer came")

// timeFetches times Reads or atomics, from posting each to its completion. A direct
// one is over when it has been posted, and takes little longer than reading the clock,
// so the cost of that is taken off.
func (s *Session) timeFetches(ctx, until context.Context, count uint64, times *perf.Histogram) (tally, error) {
	l, overhead := &s.lanes[0], clockOverhead()
	result, begin := tally{}, clock.Now()
	for more := true; more; more = result.Sent < count && until.Err() == nil {
		start := clock.Now()
		err := s.post(l, 1, true)
		for err == nil && l.completed < l.posted {
			err = s.wait(ctx)
		}
		end := clock.Now()
		if err != nil {
			result.Elapsed = start - begin
			return result, err
		}
		times.Record(max(end-start-overhead, 1))
		result.Sent++
	}
	result.Elapsed = clock.Now() - begin
	return result, ctx.Err()
}

// clockOverhead returns the least time that two readings of the clock put around nothing.
func clockOverhead() time.Duration {
	var gaps [32]time.Duration
	for i := range gaps {
		start := clock.Now()
		gaps[i] = clock.Now() - start
	}
	return slices.Min(gaps[:])
}

// timeRoundTrips plays ping-pong, and records half of each round trip. It stops at the first loss.
func (s *Session) timeRoundTrips(ctx, until context.Context, count uint64, times *perf.Histogram) (result tally, err error) {
	progress := func() {}
	if !s.Options.reliable() {
		var dog *watchdog.Watchdog
		ctx, dog = watchdog.Start(ctx, s.lossPatience(), errLost)
		defer dog.Stop(nil)
		progress = dog.Progress
	}
	l, earlier, begin := &s.lanes[0], times.Count(), clock.Now()
	err = s.ping(ctx)
	// All bookkeeping, the clock included, follows a post, and so is done while the
	// message travels. A sample is therefore a wait and the next post; the last takes the first post.
	previous := clock.Now()
	firstPost := previous - begin
	for more := true; more && err == nil; {
		result.Sent++
		progress()
		more = result.Sent < count && until.Err() == nil
		if err = s.awaitMessage(ctx, l.index()-1); err != nil {
			break
		}
		if more {
			err = s.ping(ctx)
		} else {
			previous -= firstPost
		}
		now := clock.Now()
		times.Record((now - previous) / 2)
		previous = now
	}
	result.Elapsed = previous - begin
	if errors.Is(context.Cause(ctx), errLost) && errors.Is(err, context.Canceled) {
		result.Unanswered, err = min(result.Sent, 1), nil
	} else if err != nil {
		result.Sent = times.Count() - earlier // the ping in flight is neither answered nor lost
	}
	return result, err
}

// echo answers each message, until ctx ends.
func (s *Session) echo(ctx context.Context) error {
	for l := &s.lanes[0]; ctx.Err() == nil; {
		if err := s.awaitMessage(ctx, l.index()); err != nil {
			return err
		}
		if s.Options.Verify && l.index() >= s.pass.Count {
			return errors.New("the client sent more messages than it announced")
		}
		if err := s.ping(ctx); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// ping posts the next message of a ping-pong.
func (s *Session) ping(ctx context.Context) error {
	l := &s.lanes[0]
	for l.room() == 0 {
		if err := s.wait(ctx); err != nil {
			return err
		}
	}
	if s.Options.Verb == Write {
		s.pingPongSlot(source, l.index())[s.pass.Size-1] = s.pass.marker(l.index())
	}
	return s.post(l, 1, false)
}

func (s *Session) pingPongSlot(a area, index uint64) []byte {
	if !s.Options.Verify {
		index = 0
	}
	return s.memory.slot(a, 0, int(min(index, uint64(s.memory.slots-1))))
}

// awaitMessage waits for the peer's message with the given index.
func (s *Session) awaitMessage(ctx context.Context, index uint64) error {
	if s.Options.Verb == Write {
		return s.awaitWrite(ctx, index)
	}
	err := s.replenish()
	for err == nil && s.received <= index {
		err = s.wait(ctx)
	}
	// Replenishing can wait until after the next post, unless the answer to that would find no receive.
	if err == nil && len(s.used) == s.receiveCount {
		err = s.replenish()
	}
	return err
}

// awaitWrite spins until the last byte of the sink changes to the message's marker.
func (s *Session) awaitWrite(ctx context.Context, index uint64) (err error) {
	slot, last, marker := s.pingPongSlot(sink, index), s.pass.Size-1, s.pass.marker(index)
	if s.lanes[0].room() == 0 {
		if _, err := s.poll(); err != nil {
			return err
		}
	}
	for range eagerLoads {
		if loadByte(slot, last) == marker {
			return nil
		}
		spin.Relax()
	}
	// Polling shows a failed request, and drives the links on which Writes are not direct.
	done := func() bool {
		if _, err = s.poll(); err == nil {
			err = ctx.Err()
		}
		return err != nil || loadByte(slot, last) == marker
	}
	for start := clock.Now(); !done() && !s.spinner.Wait(done); {
		if clock.Now()-start > napAfter {
			time.Sleep(nap)
		} else {
			runtime.Gosched()
			_, _, _ = syscall.Syscall(syscall.SYS_SCHED_YIELD, 0, 0, 0) // cannot fail on Linux
		}
	}
	return err
}
