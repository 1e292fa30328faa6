// Package hosted is how the library behaves as a guest in a C program, under `weft run`.
// There Go has no signal handlers, callers are threads, and the program may fork.
package hosted

import (
	"syscall"

	"golang.org/x/sys/unix"
)

var mark, sharedMark int

// Declare says that this process is such a program. It is called before any other use
// of the library. Descriptors get one of the marks as their F_SETSIG, which does nothing
// else without O_ASYNC, so that the shim can tell them from the program's.
func Declare(private, shared int) { mark, sharedMark = private, shared }

// Active reports whether Declare was called.
func Active() bool { return mark != 0 }

// Mark labels a descriptor as the library's. The program cannot close it, and a forked child loses it.
func Mark(fd int) { label(fd, mark) }

// MarkShared is Mark for a file that the program uses too, and that a forked child therefore keeps.
func MarkShared(fd int) { label(fd, sharedMark) }

func label(fd, signal int) {
	if Active() {
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETSIG, signal) // fails only for a closed descriptor
	}
}

// MarkRaw is Mark for a socket that package net is still setting up.
func MarkRaw(raw syscall.RawConn) {
	_ = raw.Control(func(fd uintptr) { Mark(int(fd)) }) // likewise
}

// Marked is Mark for what a call of package net or os has returned.
func Marked[Conn any](c Conn, err error) (Conn, error) {
	if file, ok := any(c).(syscall.Conn); ok && err == nil && Active() {
		if raw, err := file.SyscallConn(); err == nil {
			MarkRaw(raw)
		}
	}
	return c, err
}
