// Package sock drives TCP sockets outside Go's netpoller.
//
// While a socket is registered there, every arriving segment wakes a runtime
// thread, even when a goroutine is already polling the socket; that adds 30% to
// the latency. So a [TCP] is a bare descriptor that never blocks, and a
// [Poller] watches it only while nobody polls.
package sock

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// keepAlive is what Linux's rds_tcp uses.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 5 * time.Second, Count: 5}

// A TCP is a connected socket. Its owner makes sure that no call overlaps Close.
type TCP struct {
	fd            int
	Local, Remote netip.AddrPort
}

// A Listener accepts [TCP] sockets.
type Listener struct{ net.Listener }

// Listen listens on exactly addr.
func Listen(addr netip.AddrPort) (Listener, error) {
	config := net.ListenConfig{KeepAliveConfig: keepAlive}
	config.SetMultipathTCP(false) // its queue lengths and TCP_INFO mean something else
	l, err := config.Listen(context.Background(), "tcp", addr.String())
	return Listener{l}, err
}

// Accept waits for the next connection.
func (l Listener) Accept() (*TCP, error) { return detach(l.Listener.Accept()) }

// Dial connects from the given address, which the peer takes as our identity.
func Dial(ctx context.Context, from netip.Addr, to netip.AddrPort) (*TCP, error) {
	dialer := net.Dialer{KeepAliveConfig: keepAlive}
	c, err := dialer.DialTCP(ctx, "tcp", netip.AddrPortFrom(from, 0), to)
	return detach(c, err)
}

// detach moves a connection out of the netpoller.
func detach(conn net.Conn, err error) (*TCP, error) {
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	c := conn.(*net.TCPConn)
	raw, err := c.SyscallConn()
	if err != nil {
		return nil, err
	}
	t := &TCP{Local: addrPort(c.LocalAddr()), Remote: addrPort(c.RemoteAddr())}
	var dupErr error
	err = raw.Control(func(fd uintptr) { t.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(err, os.NewSyscallError("dup", dupErr)); err != nil {
		return nil, err
	}
	return t, nil
}

func addrPort(a net.Addr) netip.AddrPort {
	ap := a.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}

// Read returns 0 and no error if nothing has arrived. After a reset it first
// returns all that the kernel had acknowledged. p must not be empty.
func (t *TCP) Read(p []byte) (int, error) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(t.fd),
		uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), unix.MSG_DONTWAIT, 0, 0)
	if errno == 0 && n == 0 {
		return 0, io.EOF
	}
	return result(n, errno)
}

// A Vector gathers buffers for one [TCP.Write].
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
func (t *TCP) Write(v Vector) (int, error) {
	// The kernel takes longer to fetch a vector than we take to join a short one.
	var joined [joinBelow]byte
	if n := v.join(joined[:]); n > 0 {
		sent, _, errno := syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(t.fd),
			uintptr(unsafe.Pointer(&joined)), uintptr(n), sendFlags, 0, 0)
		return result(sent, errno)
	}
	msg := unix.Msghdr{Iov: &v[0], Iovlen: uint64(len(v))}
	n, _, errno := syscall.RawSyscall(unix.SYS_SENDMSG, uintptr(t.fd), uintptr(unsafe.Pointer(&msg)), sendFlags)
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

// Unacknowledged returns how many written bytes the peer's kernel has not
// acknowledged. It still works after a reset.
func (t *TCP) Unacknowledged() (int, error) {
	n, err := unix.IoctlGetUint32(t.fd, unix.SIOCOUTQ)
	return int(n), os.NewSyscallError("ioctl SIOCOUTQ", err)
}

// Silence returns how long ago the peer's kernel was last heard, if it owes an
// answer. A peer whose process is stopped or busy owes none: its kernel
// acknowledges until its window is shut, and then answers the window probes.
func (t *TCP) Silence() (silence time.Duration, owed bool) {
	var info unix.TCPInfo // not GetsockoptTCPInfo, which allocates
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(t.fd), unix.IPPROTO_TCP, unix.TCP_INFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 || info.Unacked == 0 && info.Notsent_bytes == 0 {
		return 0, false
	}
	if windowShut := info.Unacked == 0 && info.Snd_wnd < info.Snd_mss; windowShut && info.Probes < 2 {
		return 0, false
	}
	return time.Duration(info.Last_ack_recv) * time.Millisecond, true
}

// CloseWrite tells the peer that nothing more is coming.
func (t *TCP) CloseWrite() { _ = unix.Shutdown(t.fd, unix.SHUT_WR) } // fails only once the peer is gone

// Cut stops both directions without losing a byte: the kernel acknowledges
// nothing further, and Read returns what it has acknowledged, then an error.
func (t *TCP) Cut() { _ = unix.Shutdown(t.fd, unix.SHUT_RDWR) }

// Close frees the socket. The kernel goes on sending what was written.
func (t *TCP) Close() { unix.Close(t.fd) }

// Abort frees the socket and drops what was written, so that it cannot turn up
// after a later connection's data.
func (t *TCP) Abort() {
	_ = unix.SetsockoptLinger(t.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	t.Close()
}
