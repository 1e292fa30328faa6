package udp

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
	"github.com/weft-rdma/weft/internal/provider"
)

// MulticastPort is the UDP port of every multicast group.
const MulticastPort = 19000

const (
	loopbackIndex = 1       // in every network namespace
	socketBuffer  = 4 << 20 // the kernel may grant less

	// With flow control, what Linux grants anybody is enough, so every host behaves alike.
	unicastBuffer = 208 << 10
)

// An attachment is an address of this host, and the interface that has it.
type attachment struct {
	addr  netip.Addr
	index int

	// The host's addresses, for an attachment on a network. If two interfaces share
	// that network, one hears the other, whose datagrams have already come by loopback.
	siblings map[provider.GID]bool
}

var loopback = attachment{addr: netip.AddrFrom4([4]byte{127, 0, 0, 1}), index: loopbackIndex}

func attachmentOf(addr netip.Addr) (attachment, error) {
	if addr.IsLoopback() {
		return attachment{addr: addr, index: loopbackIndex}, nil
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return attachment{}, err
	}
	a := attachment{addr: addr, siblings: map[provider.GID]bool{}}
	for _, iface := range interfaces {
		addrs, err := iface.Addrs()
		if err != nil {
			return attachment{}, err
		}
		inZone := addr.Zone() == "" || addr.Zone() == iface.Name || addr.Zone() == fmt.Sprint(iface.Index)
		for _, own := range addrs {
			if prefix, ok := own.(*net.IPNet); ok {
				gid := provider.GID(prefix.IP.To16())
				if a.siblings[gid] = true; gid == provider.GIDOf(addr) && inZone {
					a.index = iface.Index
				}
			}
		}
	}
	if a.index == 0 {
		return attachment{}, fmt.Errorf("no interface has that address: %w", unix.EADDRNOTAVAIL)
	}
	return a, nil
}

func (a attachment) onNetwork() bool { return a.index != loopbackIndex }

// groupAddr returns the administratively scoped IP group that carries a group:
// one in 239.192.0.0/14 or ff14::/16. Several groups may share it.
func (a attachment) groupAddr(group provider.GID) netip.Addr {
	hash := sha256.Sum256(group[:])
	if a.addr.Is4() {
		return netip.AddrFrom4([4]byte{239, 192 | hash[0]&3, hash[1], hash[2]})
	}
	hash[0], hash[1] = 0xFF, 0x14
	return netip.AddrFrom16([16]byte(hash[:]))
}

// openSender returns a socket that is bound to the attachment, and sends its multicast there.
func (a attachment) openSender(port uint16) (int, error) {
	// On the loopback interface a datagram comes back by itself, and must go no further.
	hops := 0
	if a.onNetwork() {
		hops = 1
	}
	return a.open(netip.AddrPortFrom(a.addr, port), func(fd int) error {
		if a.addr.Is4() {
			return cmp.Or(
				unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_IF, &unix.IPMreqn{Ifindex: int32(a.index)}),
				unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_TTL, hops),
				unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_LOOP, 1-hops))
		}
		return cmp.Or(
			unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_IF, a.index),
			unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, hops),
			unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_LOOP, 1-hops))
	})
}

// openMember returns a socket that hears a group on the attachment's interface,
// and nothing else, whatever other sockets have joined on other interfaces.
func (a attachment) openMember(group provider.GID) (int, error) {
	addr := a.groupAddr(group)
	return a.open(netip.AddrPortFrom(addr, MulticastPort), func(fd int) error {
		shared := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		if addr.Is4() {
			return cmp.Or(shared,
				unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_ALL, 0),
				unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP,
					&unix.IPMreqn{Multiaddr: addr.As4(), Ifindex: int32(a.index)}))
		}
		// IPv6 does not match the interface of a membership.
		confined := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, a.index)
		if errors.Is(confined, unix.EPERM) || errors.Is(confined, unix.ENOPROTOOPT) {
			confined = nil // before Linux 5.7
		}
		return cmp.Or(shared, confined,
			unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP,
				&unix.IPv6Mreq{Multiaddr: addr.As16(), Interface: uint32(a.index)}))
	})
}

// sizeForUnicast sets a socket's receive buffer, and returns how much of it to promise
// to senders. That is half: Linux frees what was read only a quarter of the buffer
// at a time, and new senders start without asking.
func sizeForUnicast(fd int) (budget uint64) {
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, unicastBuffer) // neither can fail
	size, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	return uint64(size / 2)
}

func (a attachment) open(local netip.AddrPort, setOptions func(fd int) error) (int, error) {
	family := unix.AF_INET6
	var name unix.Sockaddr = &unix.SockaddrInet6{Addr: local.Addr().As16(), Port: int(local.Port()), ZoneId: uint32(a.index)}
	if local.Addr().Is4() {
		family, name = unix.AF_INET, &unix.SockaddrInet4{Addr: local.Addr().As4(), Port: int(local.Port())}
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	hosted.Mark(fd)
	err = os.NewSyscallError("setsockopt", cmp.Or(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer),
		setOptions(fd)))
	if err == nil {
		err = os.NewSyscallError("bind", unix.Bind(fd, name))
	}
	if err != nil {
		unix.Close(fd)
		return -1, err
	}
	return fd, nil
}
