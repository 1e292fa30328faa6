//go:build race

package rds

import "sync/atomic"

// The race detector cannot see that a write comes before the read of its
// datagram, since shared memory and raw system calls lie between them. This
// tells it, as package syscall does for its reads and writes.
var raceOrder atomic.Uint64

func raceRelease() { raceOrder.Add(1) }
func raceAcquire() { raceOrder.Load() }
