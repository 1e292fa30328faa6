package region

import (
	"math"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
)

// Patience is how long a peer may be in the middle of a copy before it is taken to be stopped.
const Patience = 5 * time.Second

// So many goroutines can copy to one peer at once. Any more take the slower path.
const laneCount = 16

// Lanes are the marks of one peer, in memory that both share. Each holds a key, a gate
// and a count, which is odd while a copy is under way.
type Lanes [laneCount]struct {
	mark atomic.Uint64
	_    [120]byte
}

// Marks are some of the copies that are under way.
type Marks [laneCount]uint64

const (
	countBits = 18
	countMask = 1<<countBits - 1
)

func newMark(key uint32, gate int, count uint64) uint64 {
	return uint64(key)<<32 | uint64(gate)<<countBits | count&countMask
}

// A Filter selects copies.
type Filter struct{ mask, value uint64 }

// WithKey selects the copies that use a key.
func WithKey(key uint32) Filter { return Filter{newMark(math.MaxUint32, 0, 1), newMark(key, 0, 1)} }

// ThroughGate selects the copies that came through a gate.
func ThroughGate(gate int) Filter { return Filter{newMark(0, Gates-1, 1), newMark(0, gate, 1)} }

// Marks returns those that f selects.
func (l *Lanes) Marks(f Filter) (marks Marks) {
	for i := range l {
		if mark := l[i].mark.Load(); mark&f.mask == f.value {
			marks[i] = mark
		}
	}
	return marks
}

// Any reports whether there are any.
func (m *Marks) Any() bool { return *m != Marks{} }

// Keep drops the copies that are not among later, and so have ended.
func (m *Marks) Keep(later Marks) {
	for i := range m {
		if m[i] != later[i] {
			m[i] = 0
		}
	}
}

// AwaitCopies reports whether the copies that look finds at first have ended in time.
func AwaitCopies(look func() Marks, giveUpAt time.Duration) bool {
	marks := look()
	if !marks.Any() {
		return true
	}
	for start := clock.Now(); marks.Any(); marks.Keep(look()) {
		switch now := clock.Now(); {
		case now > giveUpAt:
			return false
		case now-start < time.Millisecond:
			runtime.Gosched()
		default:
			time.Sleep(time.Millisecond)
		}
	}
	return true
}
