// Package fastcopy copies data that another core is about to read.
package fastcopy

// MinSize is the length from which a [Copier] is worth calling.
const MinSize = 4 << 10

// A Copier copies into one destination buffer.
type Copier struct{}

// Copy fills dst from the start of src.
func (c *Copier) Copy(dst, src []byte) { copy(dst, src) }
