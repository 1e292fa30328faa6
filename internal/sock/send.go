package sock

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Send is [Socket.Write] for a single buffer, which must not be empty.
func (s Socket) Send(p []byte) (int, error) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(s.fd),
		uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), sendFlags, 0, 0)
	return result(n, errno)
}
