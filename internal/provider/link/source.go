package link

import (
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/noescape"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/spin"
)

// While an input holds packets, acknowledgements wait for so many completions. Each
// costs a system call, but the sender must not run dry.
const ackEvery = 512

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
func (r *Round) Claimed() bool { return r.source.claimed.Load() }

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
	engine  *Engine
	input   Input
	costly  bool
	closed  atomic.Bool
	claimed atomic.Bool // changed under mu
	behind  atomic.Bool // work has been left to the callers since their last drain
	rounds  spin.Tally  // that found work

	mu        spin.Mutex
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
	mayReview = mayReview && s.claimed.Load()
	if s.mu.Unlock(); mayReview {
		s.engine.reviewer.reviewIfDue()
	}
	return found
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

// Serve drains for the engine. It is the handler to give to a poller.
func (s *Source) Serve() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() {
		return
	}
	var r Round
	if s.drain(&r); !s.claimed.Load() && s.needsAttendant(&r) && !spin.Contended() && s.engine.attendant.take(s, r.Invited) {
		s.finds = findsToKeep
		s.claim(true)
	}
	s.rest()
}

// rest ends a round of the engine's.
func (s *Source) rest() {
	if s.claimed.Load() {
		s.acknowledge()
	} else if !s.input.Watch() {
		s.engine.Later(s)
	}
}

// Run is Serve, for [Engine.Later].
func (s *Source) Run() { s.Serve() }
