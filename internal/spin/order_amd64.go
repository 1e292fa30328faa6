package spin

import "sync/atomic"

// Fence orders earlier stores before later loads, as any locked instruction does.
func Fence(private *uint32) { atomic.SwapUint32(private, 0) }

// OrderStores orders earlier stores before later ones, which amd64 does anyway.
func OrderStores() {}
