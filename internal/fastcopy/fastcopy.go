// Package fastcopy copies data into a buffer that another core reads, and reuses.
//
// An ordinary store must first take its cache line back from the reader. Between
// cores that share a cache that is quick, and the reader then finds the data in
// that cache. Between cores that do not, it caps a copy at a fifth of the speed,
// and non-temporal stores, which go past the caches, are two to three times
// faster. A virtual machine is not told which case it is in, and that changes as
// it runs, so a [Copier] keeps timing both ways.
package fastcopy

import (
	"time"

	"github.com/weft-rdma/weft/internal/clock"
)

// MinSize is the length from which a [Copier] is worth calling.
const MinSize = 4 << 10

const (
	// Of so many copies, one is timed each way.
	trialEvery = 128

	// Bypassing the cache must win by this much, since the reader then pays too.
	marginPercent = 150
)

type method uint8

const (
	cached method = iota
	bypassing
)

// A Copier chooses how to copy into one buffer. The zero value is ready.
type Copier struct {
	copies uint32
	chosen method
	cost   [2]time.Duration // per MiB, by method
}

// Copy fills dst, which starts on a cache line, from the start of src. Its
// stores are ordered before any that follow.
func (c *Copier) Copy(dst, src []byte) {
	c.copies++
	if !canBypass || c.copies%(trialEvery/2) != 0 {
		c.chosen.copy(dst, src)
		return
	}
	m := method(c.copies / (trialEvery / 2) % 2)
	start := clock.Now()
	m.copy(dst, src)
	c.record(m, (clock.Now()-start)<<20/time.Duration(len(dst)))
}

func (m method) copy(dst, src []byte) {
	if m == bypassing {
		copyBypassing(dst, src)
	} else {
		copy(dst, src)
	}
}

func (c *Copier) record(m method, cost time.Duration) {
	if known := c.cost[m]; known != 0 {
		// An interrupt or a page fault must not pass for the method's cost.
		cost = (3*known + min(cost, 2*known)) / 4
	}
	c.cost[m], c.chosen = cost, cached
	if c.cost[bypassing] != 0 && 100*c.cost[cached] > marginPercent*c.cost[bypassing] {
		c.chosen = bypassing
	}
}
