// Package spin decides how long a goroutine polls before it parks.
//
// Parking costs over 10 µs a wake-up, against 0.1 µs for a polled ring, so a
// waiter polls first. But polling is pure loss when the peer needs the very CPU
// that the waiter holds, so a Waiter learns from each wait how to do the next.
package spin

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/clock"
)

const (
	// Budget is the longest that one wait polls.
	Budget = 50 * time.Microsecond

	pollsPerClockRead = 4
	maxSkip           = 256

	// The waiter offers its CPU to the kernel this often. A yield that takes
	// longer than switchTime ran something else, and if the awaited event is
	// there straight afterwards, that something was the peer.
	yieldEvery = 4 * time.Microsecond
	switchTime = time.Microsecond

	// A yield this slow gave a whole time slice to an unrelated program. A
	// parked waiter would have preempted it, so yielding stops for a while.
	slowYield = 500 * time.Microsecond
	yieldBan  = 200 // times what the slow yield cost
)

// A Waiter remembers how recent waits went. The zero value is ready. One
// goroutine uses it at a time.
type Waiter struct {
	skip, backoff int // waits left to pass without polling, and the last such count
	peerOnMyCPU   bool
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

func (w *Waiter) spin(poll func() bool) bool {
	now := clock.Now()
	deadline, nextYield := now+Budget, now+yieldEvery
	if w.peerOnMyCPU {
		nextYield = now
	}
	for ; now < deadline; now = clock.Now() {
		if now >= nextYield && now >= w.noYieldUntil {
			w.peerOnMyCPU = w.yield(now)
			if poll() {
				return true
			}
			if w.peerOnMyCPU {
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

// yield offers the CPU to the kernel and reports whether another thread took it.
func (w *Waiter) yield(start time.Duration) bool {
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // cannot fail on Linux
	took := clock.Now() - start
	if took > slowYield {
		w.noYieldUntil = start + min(yieldBan*took, time.Second)
	}
	return took > switchTime
}
