package shm

import (
	"time"

	"github.com/weft-rdma/weft/internal/clock"
)

const (
	// So many small Sends, with none the other way, make a stream. It is one for as
	// long as a lead brings at least a few more.
	streamLength = 64
	streamLead   = 2 * time.Microsecond
	minAfterLead = 8
)

// A stream keeps a reader that has caught up with a fast one-way stream off the ring
// for a moment. On the writer's heels, it and its processor's prefetching would pull
// away each cache line that is about to be written.
type stream struct {
	length     int
	leadEnds   time.Duration // 0 unless the writer is being given one
	afterPause bool
}

// resting reports whether to leave the ring alone.
func (s *stream) resting() bool {
	if s.leadEnds != 0 && clock.Now() >= s.leadEnds {
		s.leadEnds, s.afterPause = 0, true
	}
	return s.leadEnds != 0
}

// took notes a look at the ring, which found count Sends.
func (s *stream) took(count int, oneWay, caughtUp bool) {
	if s.length += count; !oneWay || s.afterPause && caughtUp && count < minAfterLead {
		s.length = 0
	}
	if s.afterPause = false; caughtUp && s.length >= streamLength {
		s.leadEnds = clock.Now() + streamLead
	}
}
