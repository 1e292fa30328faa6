//go:build !amd64

package fastcopy

var methods = [...]method{plain}

// PrefetchForWrite does nothing here.
func PrefetchForWrite([]byte) {}
