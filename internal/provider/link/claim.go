package link

import (
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/hosted"
	"github.com/weft-rdma/weft/internal/spin"
)

// This file decides when callers take a source from the engine, and when it goes back.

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
)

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
	return s.claimed.Load()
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
	if s.mu.Unlock(); s.claimed.Load() {
		s.engine.reviewer.reviewIfDue()
	}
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
	if s.claimed.Load() {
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
	if !s.claimed.Load() && s.input.Unwatch() {
		s.claimed.Store(true)
		s.engine.reviewer.add(s)
	}
	s.busy = busy && s.claimed.Load()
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

// Release ends the callers' claim, because one of them is going to sleep.
func (s *Source) Release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.vigilFrom = 0; s.claimed.Load() {
		s.release()
	}
}

// release reports whether one-sided requests or unsent packets were waiting.
func (s *Source) release() (neglected bool) {
	s.busy, s.finds = false, 0
	s.claimed.Store(false)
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
	case !s.claimed.Load():
	case s.finds >= findsToKeep || s.misses >= missesToKeep:
		s.busy, s.finds, s.misses = s.finds >= findsToKeep, 0, 0
		return
	case s.release():
		s.shyUntil = clock.Now() + shyTime
	}
	s.engine.reviewer.forget(s)
}
