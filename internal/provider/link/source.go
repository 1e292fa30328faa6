package link

import (
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/hosted"
	"github.com/weft-rdma/weft/internal/noescape"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/spin"
)

const (
	// Callers claim a source by finding work on it this often within one review,
	// and keep it while they find some at a quarter of that rate.
	findsToClaim = 16
	findsToKeep  = 4

	// They also claim one by polling it in vain for this long, at so many misses a review or
	// more, and keep it likewise. Else each rare message would wake the engine, to get in their way.
	vigil        = 4 * spin.Budget
	missesToKeep = 64

	// A drain also writes what has gathered, so most visits only keep the claim.
	visitsPerDrain = 16

	// If callers left work waiting, their program computes or watches memory
	// between polls, and gets no claim for this long.
	shyTime = 250 * time.Millisecond

	// While an input holds packets, acknowledgements wait for so many completions. Each
	// costs a system call, but the sender must not run dry.
	ackEvery = 512
)

// An Input is the receiving half of a link. Its methods are called with its source's lock held.
type Input interface {
	// Drain passes packets that have arrived to their owners, and does any sending
	// that was put off. It stops when r is full, and after a bounded amount of
	// work. It reports whether it did anything, and whether it holds packets that
	// it has already taken from the kernel, which only a full r may cause.
	Drain(r *Round) (found, buffered bool)

	// Watch arranges for [Source.Serve] to be called when there is more to drain.
	// It reports false if there already is, and no such call would come. It is
	// called after each Serve, so it must be cheap to repeat.
	Watch() bool

	// Unwatch spares the peer and the kernel that trouble, since callers are polling.
	// It reports false if the input is not ready for that.
	Unwatch() bool
}

// A Round is one pass over a source. It may lie on a stack, so nothing may keep it.
type Round struct {
	// While CQ is empty, its completions may go straight into Out.
	CQ  any
	Out []provider.WC
	N   int

	OneSided  bool // an owner has served a request that gave it no completion
	Completed bool // an owner has added a completion

	// For a source that no caller polls: how much was done, roughly in bytes, and for
	// how long the peer has asked it to be polled.
	Load    int
	Invited time.Duration

	source *Source
}

// Full reports whether the caller has all that it asked for, and will be back for the rest.
func (r *Round) Full() bool { return r.N == len(r.Out) && r.N > 0 && r.Claimed() }

// Claimed reports whether callers are polling the source, so that a drain may leave packets for the next.
func (r *Round) Claimed() bool { return r.source.claimed }

// Source returns the source that is being drained.
func (r *Round) Source() *Source { return r.source }

// Defer reports whether the owner may put off an acknowledgement, in the hope that
// its program's answer will carry it. If so, its Acknowledge is called at the next poll.
func (r *Round) Defer(owner Owner) bool {
	s := r.source
	if s.owedCount > 0 && s.owed[s.owedCount-1] == owner {
		return s.busy
	}
	if !s.busy || s.owedCount == len(s.owed) {
		return false
	}
	s.owed[s.owedCount] = owner
	s.owedCount++
	return true
}

// A Source decides who drains an [Input]. The engine's goroutine does, when the
// kernel says so, and so does any caller that polls. While callers keep finding
// work, or keep looking, they have it claimed, and the kernel is left out.
type Source struct {
	engine *Engine
	input  Input
	costly bool
	closed atomic.Bool
	polled atomic.Bool // claimed, for those who lack the lock
	behind atomic.Bool // work has been left to the callers since their last drain
	rounds spin.Tally  // that found work

	mu        spin.Mutex
	claimed   bool
	buffered  bool
	finds     int
	findsFrom time.Duration
	busy      bool // the claim rests on finds
	visits    int
	misses    int
	missedAt  time.Duration // when they were last a multiple of missesToKeep
	vigilFrom time.Duration
	shyUntil  time.Duration
	load      int
	loadFrom  time.Duration
	owedCount int
	owedFor   int // completions handed out since the last acknowledgements
	owed      [8]Owner
}

// NewSource returns a source that is neither claimed nor watched: call Serve to
// start it. A costly input takes a system call to find nothing.
func (e *Engine) NewSource(input Input, costly bool) *Source {
	return &Source{engine: e, input: input, costly: costly}
}

// Costly reports whether polling takes a system call.
func (s *Source) Costly() bool { return s.costly }

// Activity returns a number that changes while the source finds work.
func (s *Source) Activity() uint32 { return s.rounds.Load() }

// Closed reports whether Close was called.
func (s *Source) Closed() bool { return s.closed.Load() }

// LeaveToCallers reports whether work that the next drain will find needs no [Engine.Later].
// That is for a C program, where the engine's thread would take the CPU from a caller that
// is about to do the same. If the caller does not come, the end of its claim does it.
func (s *Source) LeaveToCallers() bool {
	if !hosted.Active() {
		return false
	}
	if !s.behind.Load() {
		s.behind.Store(true)
	}
	return s.polled.Load()
}

// Close waits for a drain that is under way, and prevents any other. The caller
// may hold no lock, so an Input that finds its own end calls it on a new goroutine.
func (s *Source) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed.Store(true)
	s.acknowledge()
}

// Poll drains for a caller, unless somebody else is at it, and reports whether it found work.
func (s *Source) Poll(r *Round) (found bool) {
	if !s.mu.TryLock() {
		return false
	}
	mayReview := false
	if !s.closed.Load() {
		if found = s.drain(r); found {
			if s.finds++; !s.busy {
				s.considerClaim(1)
			}
			mayReview = s.finds%findsPerClock == 0
		} else if s.misses++; s.misses%missesToKeep == 0 {
			s.considerVigil()
			mayReview = true
		}
	}
	mayReview = mayReview && s.claimed
	if s.mu.Unlock(); mayReview {
		s.engine.reviewer.reviewIfDue()
	}
	return found
}

// Visit is Poll for a caller that is busy posting, which takes as long as many polls and counts as many.
func (s *Source) Visit() {
	if !s.mu.TryLock() {
		return
	}
	if !s.closed.Load() {
		if s.visits++; s.visits%visitsPerDrain == 0 {
			var r Round
			s.drain(&r)
		}
		if s.finds += findsToClaim / 2; !s.busy {
			s.considerClaim(findsToClaim / 2)
		}
	}
	claimed := s.claimed
	if s.mu.Unlock(); claimed {
		s.engine.reviewer.reviewIfDue()
	}
}

func (s *Source) drain(r *Round) (found bool) {
	if s.owedCount > 0 && (!s.buffered || s.owedFor >= ackEvery) {
		s.acknowledge()
	}
	if r.source = s; s.behind.Load() {
		s.behind.Store(false)
	}
	if found, s.buffered = s.input.Drain(noescape.Pointer(r)); found {
		s.rounds.Add()
		s.owedFor += r.N
	}
	return found
}

func (s *Source) acknowledge() {
	for i, owner := range s.owed[:s.owedCount] {
		owner.Acknowledge()
		s.owed[i] = nil
	}
	s.owedCount, s.owedFor = 0, 0
}

// considerClaim follows so many new finds.
func (s *Source) considerClaim(finds int) {
	now := clock.Now()
	if now-s.findsFrom > reviewEvery {
		s.finds, s.findsFrom = finds, now
	}
	if s.finds >= findsToClaim && now >= s.shyUntil {
		s.claim(true)
	}
}

func (s *Source) considerVigil() {
	if s.claimed {
		return
	}
	now := clock.Now()
	if now-s.missedAt > reviewEvery || s.vigilFrom == 0 {
		s.vigilFrom = now
	}
	if s.missedAt = now; now-s.vigilFrom >= vigil && now >= s.shyUntil {
		s.claim(false)
	}
}

func (s *Source) claim(busy bool) {
	if !s.claimed && s.input.Unwatch() {
		s.claimed = true
		s.polled.Store(true)
		s.engine.reviewer.add(s)
	}
	s.busy = busy && s.claimed
}

// Serve drains for the engine. It is the handler to give to a poller.
func (s *Source) Serve() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() {
		return
	}
	var r Round
	if s.drain(&r); !s.claimed && s.needsAttendant(&r) && !spin.Contended() && s.engine.attendant.take(s, r.Invited) {
		s.finds = findsToKeep
		s.claim(true)
	}
	s.rest()
}

func (s *Source) needsAttendant(r *Round) bool {
	if r.Completed || r.Load == 0 {
		return r.Invited > 0
	}
	if now := clock.Now(); now-s.loadFrom > loadWindow {
		s.load, s.loadFrom = 0, now
	}
	s.load += r.Load
	return s.load >= 2*HeavyLoad || r.Invited > 0
}

// rest ends a round of the engine's.
func (s *Source) rest() {
	if s.claimed {
		s.acknowledge()
	} else if !s.input.Watch() {
		s.engine.Later(s)
	}
}

// Run is Serve, for [Engine.Later].
func (s *Source) Run() { s.Serve() }

// Release ends the callers' claim, because one of them is going to sleep.
func (s *Source) Release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.vigilFrom = 0; s.claimed {
		s.release()
	}
}

// release reports whether one-sided requests or unsent packets were waiting.
func (s *Source) release() (neglected bool) {
	s.claimed, s.busy, s.finds = false, false, 0
	s.polled.Store(false)
	if s.closed.Load() {
		return false
	}
	var r Round
	behind := s.behind.Load()
	s.acknowledge()
	s.drain(&r)
	s.rest()
	return r.OneSided || behind
}

// review ends a claim that callers no longer use.
func (s *Source) review() {
	if !s.mu.TryLock() {
		return
	}
	defer s.mu.Unlock()
	switch {
	case !s.claimed:
	case s.finds >= findsToKeep || s.misses >= missesToKeep:
		s.busy, s.finds, s.misses = s.finds >= findsToKeep, 0, 0
		return
	case s.release():
		s.shyUntil = clock.Now() + shyTime
	}
	s.engine.reviewer.forget(s)
}
