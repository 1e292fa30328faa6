package spin

import (
	"sync/atomic"
	"unsafe"
)

// StoreRelease is a plain store: amd64 keeps stores in order, and so does Go's
// compiler. An atomic store would wait for earlier stores' cache misses, which a
// batch should do once, not once per message. It is for memory outside Go's heap.
func StoreRelease(p *atomic.Uint64, v uint64) { *(*uint64)(unsafe.Pointer(p)) = v }

// Fence orders earlier stores before later loads, as any locked instruction does.
func Fence(private *uint32) { atomic.SwapUint32(private, 0) }

// OrderStores orders earlier stores before later ones, which amd64 does anyway.
func OrderStores() {}
