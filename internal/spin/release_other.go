//go:build !amd64 || race

package spin

import "sync/atomic"

func storeRelease(p *uint32, v uint32) { atomic.StoreUint32(p, v) }

// StoreRelease stores v after all earlier loads and stores.
func StoreRelease(p *atomic.Uint64, v uint64) { p.Store(v) }
