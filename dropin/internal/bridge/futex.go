package bridge

import (
	"math"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	futexWaitPrivate = 128
	futexWakePrivate = 129
)

// SleepWhile blocks a thread for as long as a futex holds value.
func SleepWhile(futex *atomic.Uint32, value uint32) {
	for futex.Load() == value {
		_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(futex)), futexWaitPrivate, uintptr(value), 0, 0, 0) // any failure means look again
	}
}

// WakeAll wakes the threads that sleep on a futex, in C or in Go.
func WakeAll(futex *atomic.Uint32) {
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(futex)), futexWakePrivate, math.MaxInt32) // the address is valid
}
