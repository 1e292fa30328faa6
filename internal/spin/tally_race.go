//go:build race

package spin

import "sync/atomic"

// A Tally is atomic under the race detector, which cannot know that its races are harmless.
type Tally struct{ atomic.Uint32 }

// Add counts one more, and returns the new count.
func (t *Tally) Add() uint32 { return t.Uint32.Add(1) }
