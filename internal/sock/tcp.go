package sock

import (
	"context"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
)

// keepAlive is what Linux's rds_tcp uses.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 5 * time.Second, Count: 5}

// A TCP is a connected TCP socket.
type TCP struct {
	Socket
	Local, Remote netip.AddrPort
}

// ListenTCP listens on addr, inside the netpoller. The unspecified IPv6 address
// stands for both families, or for IPv4 on a host that has no other.
func ListenTCP(addr netip.AddrPort) (*net.TCPListener, error) { return listen(addr, nil) }

// ListenFreely is ListenTCP on an address that may be missing for now, as an IPv6 one is while its link is down.
func ListenFreely(addr netip.AddrPort) (*net.TCPListener, error) {
	return listen(addr, func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_FREEBIND, 1) }) // bind will tell
	})
}

func listen(addr netip.AddrPort, control func(_, _ string, _ syscall.RawConn) error) (*net.TCPListener, error) {
	network, address := "tcp", addr.String()
	switch {
	case addr.Addr().Unmap().Is4():
		network = "tcp4"
	case addr.Addr().IsUnspecified():
		address = ":" + strconv.Itoa(int(addr.Port()))
	}
	config := net.ListenConfig{KeepAliveConfig: keepAlive, Control: control}
	config.SetMultipathTCP(false) // its queue lengths and TCP_INFO mean something else
	l, err := hosted.Marked(config.Listen(context.Background(), network, address))
	if err != nil {
		return nil, err
	}
	return l.(*net.TCPListener), nil
}

// DialTCP connects, inside the netpoller, from the given address, or from any if that is not valid.
func DialTCP(ctx context.Context, from netip.Addr, to netip.AddrPort) (*net.TCPConn, error) {
	return dial(ctx, netip.AddrPortFrom(from, 0), to, nil)
}

func dial(ctx context.Context, from, to netip.AddrPort, control func(_, _ string, _ syscall.RawConn) error) (*net.TCPConn, error) {
	dialer := net.Dialer{KeepAliveConfig: keepAlive, Control: func(network, address string, raw syscall.RawConn) error {
		hosted.MarkRaw(raw) // connecting can take long
		if control == nil {
			return nil
		}
		return control(network, address, raw)
	}}
	if from.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(from)
	}
	c, err := dialer.DialContext(ctx, "tcp", to.String())
	if err != nil {
		return nil, err
	}
	return c.(*net.TCPConn), nil
}

// DetachTCP takes a connection out of the netpoller. It closes c, even if it fails.
func DetachTCP(c *net.TCPConn) (*TCP, error) {
	defer c.Close()
	socket, err := Detach(c)
	if err != nil {
		return nil, err
	}
	return &TCP{socket, AddrPort(c.LocalAddr()), AddrPort(c.RemoteAddr())}, nil
}

// AddrPort converts a TCP address, giving an IPv4 address its short form.
func AddrPort(a net.Addr) netip.AddrPort {
	ap := a.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}

// Unacknowledged returns how many written bytes the peer's kernel has not
// acknowledged. It still works after a reset.
func (t *TCP) Unacknowledged() (int, error) {
	n, err := unix.IoctlGetUint32(t.fd, unix.SIOCOUTQ)
	return int(n), os.NewSyscallError("ioctl SIOCOUTQ", err)
}

// MSS returns how many bytes a segment holds at present.
func (t *TCP) MSS() (int, error) {
	mss, err := unix.GetsockoptInt(t.fd, unix.IPPROTO_TCP, unix.TCP_MAXSEG)
	return mss, os.NewSyscallError("getsockopt TCP_MAXSEG", err)
}

// Health is what the kernel knows of a connection's peer.
type Health struct {
	// Owed says that the peer's kernel owes an answer. That of a stopped or busy process owes
	// none: it acknowledges until its window is shut, and then answers the window probes.
	Owed       bool
	WindowShut bool
	Silence    time.Duration // since it was last heard
	RoundTrip  time.Duration
	Acked      uint64 // bytes, since the connection was made
}

// Health is the zero value if nothing is owed.
func (t *TCP) Health() Health {
	var info unix.TCPInfo // not GetsockoptTCPInfo, which allocates
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(t.fd), unix.IPPROTO_TCP, unix.TCP_INFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 || info.Unacked == 0 && info.Notsent_bytes == 0 {
		return Health{}
	}
	windowShut := info.Snd_wnd < info.Snd_mss
	if windowShut && info.Unacked == 0 && info.Probes < 2 {
		return Health{}
	}
	return Health{true, windowShut, time.Duration(info.Last_ack_recv) * time.Millisecond, time.Duration(info.Rtt) * time.Microsecond, info.Bytes_acked}
}

// CloseWrite tells the peer that nothing more is coming.
func (t *TCP) CloseWrite() { _ = unix.Shutdown(t.fd, unix.SHUT_WR) } // fails only once the peer is gone

// Cut stops both directions without losing a byte: the kernel acknowledges
// nothing further, and Read returns what it has acknowledged, then an error.
func (t *TCP) Cut() { t.Shut() }

// Abort frees the socket and drops what was written, so that it cannot turn up
// after a later connection's data.
func (t *TCP) Abort() {
	_ = unix.SetsockoptLinger(t.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	t.Close()
}
