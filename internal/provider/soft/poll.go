package soft

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/spin"
)

const (
	// A CQ polls so many sources itself, of which few may cost a system call.
	maxSources = 32
	maxCostly  = 4
	coldAfter  = 2 * time.Millisecond

	// A poller may have the only processor, so now and then it does the engine's
	// work. After a long run of misses it also lets others have the processor.
	missesPerChore  = 128
	costlyMiss      = 8 // counts as so many
	findsPerChore   = 4096
	choresPerTimers = 32
)

// progress is how a CQ's pollers do the links' work themselves, so that no
// hand-off between goroutines lies on the way of a message. They poll the sources
// that have lately served its queue pairs, and leave idle ones to the kernel.
type progress struct {
	sources [maxSources]atomic.Pointer[link.Source]
	length  atomic.Int32
	latest  atomic.Pointer[link.Source] // one that is among them
	crowded atomic.Bool                 // some had to be left out

	turn, misses, finds, chores spin.Tally

	listMu   sync.Mutex // held to change sources; taken last
	activity [maxSources]uint32
	prunedAt time.Duration

	waiting atomic.Bool // a goroutine is using waiter
	waiter  spin.Waiter
	pollers spin.Pollers
}

// follow has pollers look at s, which may be nil.
func (p *progress) follow(s *link.Source) {
	if p.latest.Load() != s && s != nil {
		p.add(s)
	}
}

func (p *progress) add(s *link.Source) {
	costly := 0
	for i := range p.length.Load() {
		if known := p.sources[i].Load(); known == s {
			return
		} else if known != nil && known.Costly() {
			costly++
		}
	}
	if !p.listMu.TryLock() {
		return // the next message brings it again
	}
	defer p.listMu.Unlock()
	n := p.length.Load()
	if n == maxSources || s.Costly() && costly == maxCostly {
		p.crowded.Store(true)
		return
	}
	p.sources[n].Store(s)
	p.activity[n] = s.Activity() - 1
	p.length.Store(n + 1)
	p.latest.Store(s)
}

// prune drops the sources that have gone cold. The last one costs nobody anything.
func (p *progress) prune() {
	if !p.listMu.TryLock() {
		return
	}
	defer p.listMu.Unlock()
	now := clock.Now()
	if now-p.prunedAt < coldAfter {
		return
	}
	p.prunedAt = now
	n := p.length.Load()
	for i := n - 1; i >= 0; i-- {
		s := p.sources[i].Load()
		if activity := s.Activity(); !s.Closed() && (n == 1 || activity != p.activity[i]) {
			p.activity[i] = activity
			continue
		}
		n--
		p.sources[i].Store(p.sources[n].Load())
		p.sources[n].Store(nil)
		p.activity[i] = p.activity[n]
	}
	p.length.Store(n)
	p.latest.Store(p.sources[0].Load())
	p.crowded.Store(false)
}

// releaseSources hands them back to the engine, because a poller is going to sleep.
func (p *progress) releaseSources() {
	for i := range p.length.Load() {
		if s := p.sources[i].Load(); s != nil {
			s.Release()
		}
	}
}

// look polls once. It reports work that has brought no completion too.
func (c *cq) look(out []provider.WC) (n int, worked bool, err error) {
	if c.plain.Load() != 0 {
		if n, err = c.take(out); n > 0 || err != nil {
			return n, true, err
		}
	}
	var round link.Round // not a literal, whose copy would stall: see succeed
	round.CQ, round.Out = c, out
	length := uint32(c.length.Load())
	i, cost := c.turn.Load(), uint32(1)
	for range length {
		if i++; i >= length {
			i = 0
		}
		s := c.sources[i].Load()
		if s == nil {
			continue
		}
		if s.Poll(&round) {
			if worked = true; round.N > 0 {
				break
			}
		} else if s.Costly() {
			cost += costlyMiss
		}
	}
	if length > 1 {
		c.turn.Store(i)
	}
	if worked {
		c.found()
	} else {
		worked = c.missed(length, cost)
	}
	if round.N == 0 && worked && c.plain.Load() != 0 {
		n, err = c.take(out)
		return n, true, err
	}
	return round.N, worked, nil
}

func (c *cq) found() {
	c.misses.Store(0)
	if c.finds.Add()%findsPerChore == 0 {
		c.chore()
	}
}

func (c *cq) missed(sources, cost uint32) (worked bool) {
	if sources == 0 || c.crowded.Load() {
		worked, cost = c.device.engine.Help(), cost+costlyMiss
	}
	c.misses.Store(c.misses.Load() + cost)
	return worked
}

func (c *cq) chore() bool {
	c.prune()
	return c.device.engine.Help()
}

// choreIsDue reports whether there has been another long run of misses.
func (c *cq) choreIsDue() bool {
	if c.misses.Load() < missesPerChore {
		return false
	}
	c.misses.Store(0)
	return true
}

func (c *cq) Poll(out []provider.WC) (int, error) {
	n, worked, err := c.look(out)
	if !worked && c.choreIsDue() && !c.chore() {
		c.pollers.Yield(c.chores.Add()%choresPerTimers == 0)
	}
	return n, err
}

func (c *cq) Wait(ctx context.Context, out []provider.WC) (n int, err error) {
	if len(out) == 0 {
		return 0, invalid("Wait needs room for a completion")
	}
	poll := func() (worked bool) {
		n, worked, err = c.look(out)
		return worked || c.choreIsDue() && c.chore()
	}
	for {
		worked := poll()
		if n == 0 && err == nil {
			err = ctx.Err()
		}
		if !worked && err == nil && !c.spin(poll) {
			err = c.sleep(ctx)
		}
		if n > 0 || err != nil {
			return n, err
		}
	}
}

// spin lets one goroutine at a time poll for a while.
func (c *cq) spin(poll func() bool) bool {
	if !c.waiting.CompareAndSwap(false, true) {
		return false
	}
	defer c.waiting.Store(false)
	return c.waiter.WaitUnlocked(poll)
}

func (c *cq) sleep(ctx context.Context) (err error) {
	c.prune()
	c.releaseSources()
	c.mu.Lock()
	c.sleepers++
	c.unlock() // which leaves a wake-up if there is already cause
	select {
	case <-c.wake:
	case <-ctx.Done():
	}
	c.mu.Lock()
	if c.sleepers--; c.count == 0 && c.broken == nil {
		err = c.finished
	}
	c.unlock()
	return err
}
