//go:build !amd64

package fastcopy

const canBypass = false

func copyBypassing(dst, src []byte) { copy(dst, src) }

// PrefetchForWrite does nothing here.
func PrefetchForWrite([]byte) {}
