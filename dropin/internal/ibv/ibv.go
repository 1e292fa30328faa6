//go:build dropin

// Package ibv is libibverbs on package verbs: it translates C's structures, and holds no
// RDMA logic. Each exported function is named after the call that it serves, and returns
// 0 or an errno.
package ibv

// #include <stdlib.h>
// #include "engine.h"
import "C"

import (
	"errors"
	"math/bits"
	"syscall"
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
)

// allocate returns a zeroed structure in C's heap.
func allocate[T any]() *T { return &allocateArray[T](1)[0] }

func allocateArray[T any](count int) []T {
	var zero T
	size := uintptr(count) * unsafe.Sizeof(zero)
	p := C.malloc(C.size_t(size))
	clear(unsafe.Slice((*byte)(p), size))
	return unsafe.Slice((*T)(p), count)
}

// release takes a structure out of its table, and frees it.
func release[T, S any](table *bridge.Table[T], handle C.uint32_t, c *S) {
	if table.Remove(uint32(handle), unsafe.Pointer(c)) {
		C.free(unsafe.Pointer(c))
	}
}

// enter puts a structure in its table, and returns its handle.
func enter[T, S any](table *bridge.Table[T], c *S, object *T) C.uint32_t {
	return C.uint32_t(table.Add(unsafe.Pointer(c), object))
}

func refuse(call string, err error) C.int  { return C.int(bridge.Refuse(call, err)) }
func decline(call string, err error) C.int { return C.int(bridge.Decline(call, err)) }
func unknown(call string) C.int            { return refuse(call, bridge.ErrUnknownObject) }

func invalid(format string, args ...any) error {
	return provider.Errorf(syscall.EINVAL, format, args...)
}

func unsupported(format string, args ...any) error {
	return provider.Errorf(errors.ErrUnsupported, format, args...)
}

// Weft runs on little-endian machines, so these convert to and from network order.
func swap16(v uint16) uint16 { return bits.ReverseBytes16(v) }
func swap32(v uint32) uint32 { return bits.ReverseBytes32(v) }
func swap64(v uint64) uint64 { return bits.ReverseBytes64(v) }

// setText fills a zeroed array of C's.
func setText(array []C.char, text string) {
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&array[0])), len(array)-1), text)
}

// abandon takes a structure out of its table if its object has closed, and leaves it allocated.
func abandon[T, S any](table *bridge.Table[T], handle C.uint32_t, c *S, closeErr error) error {
	if closeErr == nil {
		table.Remove(uint32(handle), unsafe.Pointer(c))
	}
	return closeErr
}
