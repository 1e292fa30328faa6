package sock

import "unsafe"

// Segment returns the vector's i-th buffer.
func (v Vector) Segment(i int) []byte { return unsafe.Slice(v[i].Base, v[i].Len) }
