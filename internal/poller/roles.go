package poller

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/spin"
)

const (
	// A caller that gives up the lead is likely to be back soon, so the lead stays
	// vacant for this long, which bounds how late a handler can run.
	maxVacancy = 2 * time.Millisecond

	// Among several sleepers the lead would only be passed around, so for this
	// long after there were, callers leave it with the poller's goroutine.
	crowdMemory = 20 * time.Millisecond
)

type role uint8

const (
	background role = iota
	caller
	vacant
	closed
)

// roles decides who leads.
type roles struct {
	mu           sync.Mutex
	role         role
	followers    int // goroutines that wait for what a handler brings, and do not lead
	crowdedUntil time.Duration
	vacancy      *time.Timer
	timing       bool
	isVacant     atomic.Bool

	own    *Sleeper      // of the poller's goroutine, which leads until that is woken
	resume chan struct{} // and then waits for this
	done   chan struct{}
}

func (p *Poller) startRoles() {
	p.own, p.resume, p.done = NewSleeper(), make(chan struct{}, 1), make(chan struct{})
	p.vacancy = clock.StoppedTimer(p.endVacancy)
	go func() {
		defer close(p.done)
		for {
			p.mu.Lock()
			role := p.role
			p.mu.Unlock()
			switch role {
			case background:
				p.leadUntilWoken(p.own)
			case closed:
				return
			default:
				<-p.resume
			}
		}
	}()
}

func (p *Poller) stopRoles() {
	p.mu.Lock()
	p.vacancy.Stop()
	p.assign(closed)
	p.mu.Unlock()
	<-p.done
}

// assign needs mu.
func (r *roles) assign(next role) {
	if r.role == closed {
		return
	}
	if r.role == background {
		r.own.Wake()
	}
	r.role = next
	r.isVacant.Store(next == vacant)
	if next == background || next == closed {
		spin.Signal(r.resume)
	}
}

// Sleep waits until s is woken, running the handlers meanwhile if it can.
func (p *Poller) Sleep(s *Sleeper) {
	p.mu.Lock()
	crowded := p.role == caller || p.followers > 0
	if crowded {
		p.crowdedUntil = clock.Now() + crowdMemory
	}
	if crowded || p.role == background && clock.Now() < p.crowdedUntil {
		p.follow()
		p.mu.Unlock()
		<-s.wake
		s.woken.Store(false)
		p.Unfollow()
		return
	}
	p.assign(caller)
	p.mu.Unlock()

	p.leadUntilWoken(s)

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.followers > 0 {
		p.assign(background)
		return
	}
	if p.assign(vacant); !p.timing && p.role == vacant {
		p.timing = true
		p.vacancy.Reset(maxVacancy)
	}
}

func (r *roles) endVacancy() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.timing = false; r.role == vacant {
		r.assign(background)
	}
}

// Follow must precede any other way of waiting for what a handler brings.
func (p *Poller) Follow() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.follow()
}

func (r *roles) follow() {
	if r.followers++; r.role == vacant {
		r.assign(background)
	}
}

// Unfollow undoes Follow.
func (p *Poller) Unfollow() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.followers--
}

// Vacant reports whether nobody leads, so that a caller that polls should Glance too.
func (p *Poller) Vacant() bool { return p.isVacant.Load() }

// Glance runs the handlers that are due, unless somebody leads, and reports whether there were any.
func (p *Poller) Glance() bool {
	if !p.Vacant() || !p.lead.TryLock() {
		return false
	}
	defer p.lead.Unlock()
	return p.runHandlers()
}
