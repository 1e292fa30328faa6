// Package sock drives sockets outside Go's netpoller.
//
// While a socket is registered there, every arriving segment wakes a runtime
// thread, even when a goroutine is already polling the socket; that adds 30% to
// the latency. So a [Socket] is a bare descriptor that never blocks, and a
// poller watches it only while nobody polls.
package sock

import (
	"errors"
	"io"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
)

// A Socket is a connected socket. Its owner makes sure that no call overlaps Close.
type Socket struct{ fd int }

// Detach returns a second descriptor for c. Once c is closed, the socket has left the netpoller.
func Detach(c syscall.Conn) (s Socket, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return s, err
	}
	var dupErr error
	err = raw.Control(func(fd uintptr) { s.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	return s, errors.Join(err, os.NewSyscallError("dup", dupErr))
}

// Pair returns two sockets that are connected to each other.
func Pair() (a, b Socket, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return a, b, os.NewSyscallError("socketpair", err)
	}
	hosted.Mark(fds[0])
	hosted.Mark(fds[1])
	return Socket{fds[0]}, Socket{fds[1]}, nil
}

// FD is for a poller to watch.
func (s Socket) FD() int { return s.fd }

// Close frees the socket. The kernel goes on sending what was written.
func (s Socket) Close() { unix.Close(s.fd) }

// Shut stops both directions, even while a child that is being started holds a copy of the descriptor.
func (s Socket) Shut() { _ = unix.Shutdown(s.fd, unix.SHUT_RDWR) } // fails only once the peer is gone

// Read returns 0 and no error if nothing has arrived. After a reset it first
// returns all that the kernel had acknowledged. p must not be empty.
func (s Socket) Read(p []byte) (int, error) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(s.fd),
		uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), unix.MSG_DONTWAIT, 0, 0)
	if errno == 0 && n == 0 {
		return 0, io.EOF
	}
	return result(n, errno)
}

// A Vector gathers buffers for one [Socket.Write].
type Vector []unix.Iovec

// Add appends b, unless it is empty.
func (v *Vector) Add(b []byte) {
	if len(b) > 0 {
		*v = append(*v, unix.Iovec{Base: &b[0], Len: uint64(len(b))})
	}
}

// Reset empties the vector and lets go of its buffers.
func (v *Vector) Reset() {
	clear(*v)
	*v = (*v)[:0]
}

// join copies the vector into dst and returns its length, or 0 if it does not fit.
func (v Vector) join(dst []byte) (n int) {
	for _, part := range v {
		if int(part.Len) > len(dst)-n {
			return 0
		}
		n += copy(dst[n:], unsafe.Slice(part.Base, part.Len))
	}
	return n
}

const (
	joinBelow = 512
	sendFlags = unix.MSG_DONTWAIT | unix.MSG_NOSIGNAL
)

// Write sends as much as the kernel has room for, which may be nothing. v must not be empty.
func (s Socket) Write(v Vector) (int, error) {
	// The kernel takes longer to fetch a vector than we take to join a short one.
	var joined [joinBelow]byte
	if n := v.join(joined[:]); n > 0 {
		return s.Send(joined[:n])
	}
	msg := unix.Msghdr{Iov: &v[0], Iovlen: uint64(len(v))}
	n, _, errno := syscall.RawSyscall(unix.SYS_SENDMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&msg)), sendFlags)
	return result(n, errno)
}

// Send is [Socket.Write] for a single buffer, which must not be empty.
func (s Socket) Send(p []byte) (int, error) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(s.fd),
		uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), sendFlags, 0, 0)
	return result(n, errno)
}

func result(n uintptr, errno syscall.Errno) (int, error) {
	switch errno {
	case 0:
		return int(n), nil
	case unix.EAGAIN, unix.EINTR:
		return 0, nil
	}
	return 0, errno
}
