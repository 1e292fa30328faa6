//go:build !amd64

package fastcopy

var methods = [...]method{{copy: copyPlain}}

// PrefetchForWrite does nothing here.
func PrefetchForWrite(uintptr, int) {}

// Plain is copy.
func Plain(dst, src []byte) { copy(dst, src) }
