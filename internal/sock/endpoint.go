package sock

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
)

// An Endpoint is the local end of TCP connections, with its options.
type Endpoint struct {
	Addr   netip.AddrPort
	V6Only bool // the unspecified IPv6 address does not stand for IPv4 too
	TOS    uint8
}

// Listen is [ListenTCP] with the options.
func (e Endpoint) Listen() (*net.TCPListener, error) { return listen(e.Addr, e.setOptions) }

// Dial is [DialTCP] with the options. The port may be one that [Reserve] holds.
func (e Endpoint) Dial(ctx context.Context, to netip.AddrPort) (*net.TCPConn, error) {
	return dial(ctx, e.Addr, to, e.setOptions)
}

func (e Endpoint) setOptions(network, _ string, raw syscall.RawConn) error {
	var err error
	notOpen := raw.Control(func(fd uintptr) {
		set := func(wanted bool, level, name, value int) {
			if wanted && err == nil {
				err = unix.SetsockoptInt(int(fd), level, name, value)
			}
		}
		is6 := network == "tcp6"
		set(e.Addr.Port() != 0, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		set(e.V6Only && is6, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 1)
		set(e.TOS != 0, unix.IPPROTO_IP, unix.IP_TOS, int(e.TOS))
		set(e.TOS != 0 && is6, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(e.TOS))
	})
	return cmp.Or(notOpen, os.NewSyscallError("setsockopt", err))
}

// A Reservation keeps the kernel from picking a TCP port for anybody else.
type Reservation struct {
	fd   int
	Port uint16
}

// Reserve holds the endpoint's port, or a free one if that is 0. It fails if something listens there.
func (e Endpoint) Reserve() (_ *Reservation, err error) {
	ip, port := e.Addr.Addr(), int(e.Addr.Port())
	family := unix.AF_INET6
	var name unix.Sockaddr = &unix.SockaddrInet6{Addr: ip.As16(), Port: port, ZoneId: ZoneIndex(ip)}
	if ip.Is4() {
		family, name = unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4(), Port: port}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	hosted.Mark(fd)
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) // cannot fail
	if e.V6Only && ip.Is6() {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 1) // likewise
	}
	if err = unix.Bind(fd, name); err == nil {
		name, err = unix.Getsockname(fd)
	}
	if err != nil {
		unix.Close(fd)
		return nil, os.NewSyscallError("bind", err)
	}
	switch bound := name.(type) {
	case *unix.SockaddrInet4:
		port = bound.Port
	case *unix.SockaddrInet6:
		port = bound.Port
	}
	return &Reservation{fd, uint16(port)}, nil
}

// Close gives the port up. It must be called once.
func (r *Reservation) Close() { unix.Close(r.fd) }

// ZoneIndex returns the index of the interface that an address's zone names, or 0.
func ZoneIndex(ip netip.Addr) uint32 {
	if index, err := strconv.ParseUint(ip.Zone(), 10, 32); err == nil || ip.Zone() == "" {
		return uint32(index)
	}
	if device, err := net.InterfaceByName(ip.Zone()); err == nil {
		return uint32(device.Index)
	}
	return 0
}

// SourceFor returns the address from which the routing table would reach to. It sends nothing.
func SourceFor(to netip.Addr) (netip.Addr, error) {
	const discard = 9
	c, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(to, discard)))
	if err != nil {
		return netip.Addr{}, err
	}
	defer c.Close()
	return c.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), nil
}
