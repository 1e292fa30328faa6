// Package fastcopy copies data into a buffer that another core reads, and reuses.
//
// An ordinary store must first take its cache line back from the reader, which
// between cores that share no cache caps a copy at a fifth of its speed. String
// moves avoid that on some processors, and non-temporal stores, which go past the
// caches, on all; but those are the slowest way between cores that do share one.
// A virtual machine is not told which case it is in, and that changes as it
// runs, so a [Copier] keeps timing every way.
package fastcopy

import (
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
)

// MinSize is the length from which a [Copier] is worth calling.
const MinSize = 4 << 10

// One copy in so many is a trial of the next method.
const trialEvery = 128

// A method fills dst from the start of src.
type method struct {
	copy     func(dst, src []byte)
	handicap int // percent added to its time, for what a trial does not show
}

func copyPlain(dst, src []byte) { copy(dst, src) }

// A Copier chooses how to copy into one buffer. The zero value is ready.
type Copier struct {
	copies uint
	chosen int
	cost   [len(methods)]time.Duration // per MiB; 0 until tried
}

// Copy fills dst, which starts on a cache line, from the start of src. Its
// stores are ordered before any that follow.
func (c *Copier) Copy(dst, src []byte) {
	if c.copies++; c.copies%trialEvery != 0 {
		methods[c.chosen].copy(dst, src)
		return
	}
	trial := int(c.copies / trialEvery % uint(len(methods)))
	start := clock.Now()
	methods[trial].copy(dst, src)
	drainStores()
	c.record(trial, (clock.Now()-start)<<20/time.Duration(len(dst)))
}

func (c *Copier) record(trial int, cost time.Duration) {
	cost += time.Duration(int(cost) * methods[trial].handicap / 100)
	if known := c.cost[trial]; known != 0 {
		// An interrupt or a page fault must not pass for the method's cost.
		cost = (3*known + min(cost, 2*known)) / 4
	}
	c.cost[trial] = cost
	for i, cost := range c.cost {
		if cost != 0 && cost < c.cost[c.chosen] {
			c.chosen = i
		}
	}
}

// drainStores makes a trial pay for the stores that it left waiting, as any
// locked instruction does.
func drainStores() {
	var word atomic.Uint32
	word.Store(0)
}
