//go:build !race

package spin

// A Tally is a count that only steers polling. Goroutines may lose each other's
// updates, in exchange for which it costs no locked instruction.
type Tally struct{ n uint32 }

// Load returns the count.
func (t *Tally) Load() uint32 { return t.n }

// Store sets the count.
func (t *Tally) Store(n uint32) { t.n = n }

// Add counts one more, and returns the new count.
func (t *Tally) Add() uint32 {
	t.n++
	return t.n
}
