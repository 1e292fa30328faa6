package flow

import (
	"fmt"
	"time"
)

// MaxRetryDelay is the longest pause between attempts to reach a destination.
const MaxRetryDelay = 250 * time.Millisecond

// A Backoff spaces out attempts. The zero value starts at a millisecond.
type Backoff struct{ last time.Duration }

// Next returns the pause before the next attempt: twice the last, up to ceiling.
func (b *Backoff) Next(ceiling time.Duration) time.Duration {
	b.last = min(max(2*b.last, time.Millisecond), ceiling)
	return b.last
}

// GaveUp is the cause of a flow that waited for its whole timeout.
func GaveUp(timeout time.Duration, obstacle error) error {
	return fmt.Errorf("gave up after %v: %w", timeout, obstacle)
}
