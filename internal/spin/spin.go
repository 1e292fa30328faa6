// Package spin decides how long a goroutine polls before it parks.
//
// Parking costs over 10 µs a wake-up, against 0.1 µs for a polled ring, so a
// waiter polls first. But polling is pure loss when the peer needs the very CPU
// that the waiter holds, so a Waiter learns from each wait how to do the next.
package spin

import (
	"runtime"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/hosted"
)

const (
	// Budget is the longest that one wait polls.
	Budget = 50 * time.Microsecond

	pollsPerClockRead = 4
	maxSkip           = 256

	// The waiter offers its CPU to the kernel this often. A yield that takes
	// longer than switchTime ran something else, and if the awaited event is
	// there straight afterwards, that something was the peer.
	yieldEvery  = 4 * time.Microsecond
	switchTime  = time.Microsecond
	maxSwitches = 4

	// While other goroutines are ready to run, a waiter polls only this briefly,
	// and has the processor for one turn at most.
	briefSpin = time.Microsecond
	turn      = 20 * time.Microsecond

	// A yield this slow gave a whole time slice to an unrelated program, which a
	// parked waiter would have preempted. If that happens to more than one yield
	// in slowPenalty, yielding stops for a while: four times longer each time.
	slowYield    = time.Millisecond
	slowPenalty  = 16
	maxSlowScore = 4 * slowPenalty
	maxYieldBan  = time.Second
)

// A Waiter remembers how recent waits went. The zero value is ready. One
// goroutine uses it at a time.
type Waiter struct {
	skip, backoff int // waits left to pass without polling, and the last such count
	peerOnMyCPU   bool
	slowScore     int
	turnEnds      time.Duration
	noYieldUntil  time.Duration
}

// Wait calls poll until it returns true, and reports false when the caller
// should park instead. It may give up without calling poll at all.
func (w *Waiter) Wait(poll func() bool) bool {
	if w.skip > 0 {
		w.skip--
		return false
	}
	if w.spin(poll) {
		w.backoff = 0
		return true
	}
	w.backoff = min(max(2*w.backoff, 1), maxSkip)
	w.skip = w.backoff - 1
	return false
}

// WaitUnlocked is Wait for a caller that holds no lock that others need. While
// other goroutines are ready to run, it takes turns with them.
func (w *Waiter) WaitUnlocked(poll func() bool) bool {
	now := clock.Now()
	ready := othersAreReady(now)
	if ready == 0 {
		return w.Wait(poll)
	}
	for end := min(now+briefSpin, w.turnEnds); now < end; now = clock.Now() {
		if poll() {
			return true
		}
	}
	for range maxSwitches {
		now = stepAside(now, ready)
		if w.turnEnds = now + turn; poll() {
			return true
		}
	}
	return false
}

func (w *Waiter) spin(poll func() bool) bool {
	now := clock.Now()
	deadline, nextYield := now+Budget, now+yieldEvery
	if w.peerOnMyCPU {
		nextYield = now
	}
	for switches := 0; now < deadline && switches < maxSwitches; now = clock.Now() {
		if now >= nextYield && now >= w.noYieldUntil {
			took := w.yield(now)
			if w.peerOnMyCPU = took > switchTime; poll() {
				return true
			}
			if w.peerOnMyCPU {
				switches, deadline = switches+1, deadline+took // that time was not ours
				continue
			}
			nextYield = now + yieldEvery
		}
		for range pollsPerClockRead {
			if poll() {
				w.peerOnMyCPU = false
				return true
			}
		}
	}
	return false
}

// yield offers the CPU to the kernel, and returns how long it was gone.
func (w *Waiter) yield(start time.Duration) time.Duration {
	yieldThread()
	took := clock.Now() - start
	if took <= slowYield {
		w.slowScore = max(w.slowScore-1, 0)
	} else if w.slowScore = min(w.slowScore+slowPenalty, maxSlowScore); w.slowScore > slowPenalty {
		w.noYieldUntil = start + min(took<<(2*w.slowScore/slowPenalty), maxYieldBan)
	}
	return took
}

// Yield lets other goroutines and threads run, for a caller that polls without
// end and has found nothing for a while. With timers, Go's timers run too.
func Yield(timers bool) {
	// A C program's thread takes two thread switches to step aside, and leaves processors spare.
	if !hosted.Active() {
		yieldProcessor(timers)
	}
	yieldThread()
}

func yieldProcessor(timers bool) {
	now := clock.Now()
	if ready := othersAreReady(now); ready > 0 {
		stepAside(now, ready)
	} else if timers {
		runtime.Gosched()
	}
}

func yieldThread() { _, _, _ = syscall.RawSyscall(syscall.SYS_SCHED_YIELD, 0, 0, 0) } // cannot fail on Linux
