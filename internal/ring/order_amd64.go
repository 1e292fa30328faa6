package ring

import (
	"sync/atomic"
	"unsafe"
)

// storeRelease is a plain store: amd64 keeps stores in order, and so does Go's
// compiler. An atomic store would wait for the payload's cache misses, which a
// batch should do once, not once per message.
func storeRelease(p *atomic.Uint64, v uint64) { *(*uint64)(unsafe.Pointer(p)) = v }

// fence orders earlier stores before later loads, as any locked instruction does.
func fence(private *uint32) { atomic.SwapUint32(private, 0) }
