// Package clock reads the monotonic clock as a plain number, which is cheaper
// than time.Now and is what the clock-free protocol code takes as an argument.
package clock

import "time"

var start = time.Now()

// Now returns the time since the process started.
func Now() time.Duration { return time.Since(start) }
