package main

import (
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A distance says whether the two CPUs share a cache. In a virtual machine the
// host moves them, and every figure moves with them.
type distance string

const (
	near       distance = "near"
	far        distance = "far"
	irrelevant distance = "one"      // both ends are on one CPU
	emulated   distance = "emulated" // not probed
)

// distance probes the CPUs that a layout uses.
func (h *harness) distance(l layout) (distance, error) {
	if l == oneCPU {
		return irrelevant, nil
	}
	t, err := probe(h.cpus)
	if h.verbose {
		logf("  probe: %v", t)
	}
	if t >= h.far {
		return far, err
	}
	return near, err
}

// probe returns how long a cache line takes to pass from one CPU to the other.
func probe(cpus [2]int) (time.Duration, error) {
	const batches, trips = 100, 100
	var line struct {
		_    [128]byte
		turn atomic.Int64
		_    [128]byte
	}
	var times [batches]time.Duration
	var errs [2]error
	var wg sync.WaitGroup
	for side, cpu := range cpus {
		wg.Go(func() {
			runtime.LockOSThread() // for good: a pinned thread must not be reused
			errs[side] = pinThread(cpu)
			mine := int64(side)
			for b := range times {
				start := time.Now()
				for range trips {
					for line.turn.Load() != mine {
						continue
					}
					line.turn.Store(mine + 1)
					mine += 2
				}
				if side == 0 {
					times[b] = time.Since(start)
				}
			}
		})
	}
	wg.Wait()
	// The median ignores batches in which a thread lost its CPU.
	slices.Sort(times[:])
	return times[batches/2] / (2 * trips), errors.Join(errs[:]...)
}
