package rds

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	gateClosed = 1 << iota
	gateExpired
)

// A gate folds "closed" and the deadline of one direction into one word, which
// a timer sets. Reading the clock on every call would halve the message rate.
type gate struct {
	state atomic.Uint32
	wake  func() // the calls that are waiting, after the gate has shut

	mu       sync.Mutex
	deadline time.Time
	timer    *time.Timer
}

func (g *gate) isOpen() bool { return g.state.Load() == 0 }

func (g *gate) isClosed() bool { return g.state.Load()&gateClosed != 0 }

func (g *gate) err() error {
	switch state := g.state.Load(); {
	case state&gateClosed != 0:
		return net.ErrClosed
	case state&gateExpired != 0:
		return os.ErrDeadlineExceeded
	}
	return nil
}

// close reports whether this call was the one that closed the gate.
func (g *gate) close() bool {
	if g.state.Or(gateClosed)&gateClosed != 0 {
		return false
	}
	g.review()
	g.wake()
	return true
}

func (g *gate) setDeadline(t time.Time) error {
	if g.isClosed() {
		return net.ErrClosed
	}
	g.mu.Lock()
	g.deadline = t
	g.mu.Unlock()
	g.review()
	return nil
}

// review brings the state and the timer into line with the deadline.
func (g *gate) review() {
	g.mu.Lock()
	var left time.Duration
	if !g.deadline.IsZero() {
		left = time.Until(g.deadline)
	}
	expired := !g.deadline.IsZero() && left <= 0
	if expired {
		g.state.Or(gateExpired)
	} else {
		g.state.And(^uint32(gateExpired))
	}
	switch needed := left > 0 && !g.isClosed(); {
	case needed && g.timer == nil:
		g.timer = time.AfterFunc(left, g.review)
	case needed:
		g.timer.Reset(left)
	case g.timer != nil:
		g.timer.Stop()
	}
	g.mu.Unlock()
	if expired {
		g.wake()
	}
}
