package udp

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A sockaddr is a sockaddr_in or a sockaddr_in6, as the kernel reads it.
type sockaddr [unix.SizeofSockaddrInet6]byte

// sockaddr names a peer that is reached from the attachment. The port is still to be set.
func (a attachment) sockaddr(peer netip.Addr) (s sockaddr) {
	if peer.Is4() {
		binary.NativeEndian.PutUint16(s[:], unix.AF_INET)
		*(*[4]byte)(s[4:]) = peer.As4()
		return s
	}
	binary.NativeEndian.PutUint16(s[:], unix.AF_INET6)
	*(*[16]byte)(s[8:]) = peer.As16()
	binary.NativeEndian.PutUint32(s[24:], uint32(a.index)) // counts only for a link-local peer
	return s
}

func (s *sockaddr) setPort(port uint16) { binary.BigEndian.PutUint16(s[2:], port) }

func (s *sockaddr) String() string { return s.addrPort().String() }

func (s *sockaddr) addrPort() netip.AddrPort {
	addr := netip.AddrFrom16([16]byte(s[8:]))
	if binary.NativeEndian.Uint16(s[:]) == unix.AF_INET {
		addr = netip.AddrFrom4([4]byte(s[4:]))
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(s[2:]))
}

// A message is the kernel's mmsghdr.
type message struct {
	header unix.Msghdr
	length uint32
}

// An envelope holds what a message points to.
type envelope struct {
	peer sockaddr
	data unix.Iovec
}

// wrap returns a message for b, which is valid while e stays in place.
func (e *envelope) wrap(b []byte) message {
	e.data = unix.Iovec{Base: &b[0], Len: uint64(len(b))}
	return message{header: unix.Msghdr{Name: &e.peer[0], Namelen: uint32(len(e.peer)), Iov: &e.data, Iovlen: 1}}
}

// transfer is sendmmsg or recvmmsg. It never blocks, and fails only if it moved no message.
func transfer(call uintptr, fd int, messages []message) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd),
		uintptr(unsafe.Pointer(&messages[0])), uintptr(len(messages)), unix.MSG_DONTWAIT, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}
