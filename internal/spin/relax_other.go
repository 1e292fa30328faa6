//go:build !amd64

package spin

// Relax does nothing here.
func Relax() {}
