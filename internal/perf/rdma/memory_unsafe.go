package rdma

import (
	"sync/atomic"
	"unsafe"
)

// loadByte reads a byte that the device may be writing. Go has no atomic load of one
// byte, so it loads the aligned word around it, which a slot always includes.
func loadByte(slot []byte, i int) byte {
	word := atomic.LoadUint32((*uint32)(unsafe.Pointer(&slot[i&^3])))
	return (*[4]byte)(unsafe.Pointer(&word))[i&3]
}
