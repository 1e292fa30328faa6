// Package hosted is how the library behaves as a guest in a C program, under `weft run`.
// There Go has no signal handlers, callers are threads, and the program may fork.
package hosted

import (
	"syscall"

	"golang.org/x/sys/unix"
)

var mark int

// Declare says that this process is such a program. It is called before any other use
// of the library. Sockets get descriptorMark as their F_SETSIG, which does nothing else
// without O_ASYNC, so that a forked child can tell them from the program's.
func Declare(descriptorMark int) { mark = descriptorMark }

// Active reports whether Declare was called.
func Active() bool { return mark != 0 }

// Mark labels a socket as the library's.
func Mark(fd int) {
	if Active() {
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETSIG, mark) // fails only for a closed descriptor
	}
}

// Marked is Mark for what a call of package net has returned.
func Marked[Conn any](c Conn, err error) (Conn, error) {
	if socket, ok := any(c).(syscall.Conn); ok && err == nil && Active() {
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { Mark(int(fd)) }) // likewise
		}
	}
	return c, err
}
