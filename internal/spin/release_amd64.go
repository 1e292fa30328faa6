//go:build !race

package spin

import (
	"sync/atomic"
	"unsafe"
)

// storeRelease is a plain store: amd64 lets no earlier load or store pass it.
func storeRelease(p *uint32, v uint32) { *p = v }

// StoreRelease is a plain store: amd64 keeps stores in order, and so does Go's
// compiler. An atomic store would wait for earlier stores' cache misses, which a
// batch should do once, not once per message.
func StoreRelease(p *atomic.Uint64, v uint64) { *(*uint64)(unsafe.Pointer(p)) = v }
