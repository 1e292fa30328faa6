//go:build !race

package spin

// storeRelease is a plain store: amd64 lets no earlier load or store pass it.
func storeRelease(p *uint32, v uint32) { *p = v }
