// Package clock reads the monotonic clock as a plain number, which is cheaper
// than time.Now and is what the clock-free protocol code takes as an argument.
package clock

import (
	"math"
	"time"
)

var start = time.Now()

// Now returns the time since the process started.
func Now() time.Duration { return time.Since(start) }

// StoppedTimer returns a timer that calls f each time it has been Reset and runs
// out. Making it once keeps allocations off the paths that set it.
func StoppedTimer(f func()) *time.Timer {
	t := time.AfterFunc(math.MaxInt64, f)
	t.Stop()
	return t
}
