//go:build !amd64

package spin

import "sync/atomic"

// Fence orders earlier stores before later loads, which Go's atomic stores and loads already are.
func Fence(*uint32) {}

// OrderStores orders earlier stores before later ones.
func OrderStores() {
	var word atomic.Uint32
	word.Swap(0)
}
