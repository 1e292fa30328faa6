package sock

import (
	"time"

	"github.com/weft-rdma/weft/internal/clock"
)

const (
	inlineWrites = 4
	burstGap     = 10 * time.Microsecond
)

// GatherBytes is the most that should wait for one write: just under three of the
// kernel's 64 KiB segments. Just over a multiple, the short last segment costs a
// third of the throughput.
const GatherBytes = 190 << 10

// A Burst lets a lone message be written at once by its sender, and a stream be
// coalesced, with no timer. The first few messages of a burst are written inline,
// and the rest are left to another goroutine. The zero value is ready.
type Burst struct {
	length    int
	lastWrite time.Duration
	heard     bool
}

// Inline counts a message, and reports whether its sender should write it.
func (b *Burst) Inline() bool {
	// An answer from the peer ends a short burst: that is a conversation.
	if b.heard && b.length <= inlineWrites || clock.Now()-b.lastWrite > burstGap {
		b.length = 0
	}
	b.heard = false
	b.length++
	return b.length <= inlineWrites
}

// IsFirst reports whether the message that Inline has counted began its burst.
func (b *Burst) IsFirst() bool { return b.length == 1 }

// Wrote notes the end of a write, by anyone.
func (b *Burst) Wrote() { b.lastWrite = clock.Now() }

// Heard notes that the peer has spoken.
func (b *Burst) Heard() { b.heard = true }

// LastWrite returns when that was.
func (b *Burst) LastWrite() time.Duration { return b.lastWrite }
