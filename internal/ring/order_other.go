//go:build !amd64

package ring

import "sync/atomic"

func storeRelease(p *atomic.Uint64, v uint64) { p.Store(v) }

// fence has nothing to do: Go's atomic stores and loads are sequentially consistent.
func fence(*uint32) {}
