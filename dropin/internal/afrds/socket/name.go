package socket

import (
	"encoding/binary"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	pingPort  = 0
	probePort = 1

	maxName = 128 // sockaddr_storage
)

var native = binary.NativeEndian

// nameErrors are one call's errnos for what is not the address of one host.
type nameErrors struct{ family, wildcard4, notUnicast6 syscall.Errno }

var (
	bindErrors    = &nameErrors{unix.EINVAL, unix.EINVAL, unix.EINVAL}
	sendErrors    = bindErrors
	connectErrors = &nameErrors{unix.EAFNOSUPPORT, unix.EDESTADDRREQ, unix.EPROTOTYPE}
)

// parseName decodes a sockaddr_in or a sockaddr_in6, and unmaps it.
func parseName(name []byte, errs *nameErrors) (netip.AddrPort, error) {
	if len(name) < 2 || len(name) > maxName {
		return netip.AddrPort{}, unix.EINVAL
	}
	var ip netip.Addr
	switch family := native.Uint16(name); {
	case family == unix.AF_INET && len(name) >= unix.SizeofSockaddrInet4:
		switch ip = netip.AddrFrom4([4]byte(name[4:])); {
		case ip.IsUnspecified():
			return netip.AddrPort{}, errs.wildcard4
		case isGroup(ip):
			return netip.AddrPort{}, unix.EINVAL
		}
	case family == unix.AF_INET6 && len(name) >= unix.SizeofSockaddrInet6:
		switch ip = netip.AddrFrom16([16]byte(name[8:])).Unmap(); {
		case ip.IsUnspecified() || isGroup(ip):
			return netip.AddrPort{}, errs.notUnicast6
		case ip.Is6() && ip.IsLinkLocalUnicast() && native.Uint32(name[24:]) == 0:
			return netip.AddrPort{}, unix.EINVAL
		}
	case family == unix.AF_INET, family == unix.AF_INET6:
		return netip.AddrPort{}, unix.EINVAL
	default:
		return netip.AddrPort{}, errs.family
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(name[2:])), nil
}

func isGroup(ip netip.Addr) bool {
	return ip.IsMulticast() || ip == netip.AddrFrom4([4]byte{255, 255, 255, 255})
}

// parseNameByLength is for RDS_CANCEL_SENT_TO, which does not look at the family.
func parseNameByLength(name []byte) (netip.AddrPort, error) {
	var ip netip.Addr
	switch {
	case len(name) < unix.SizeofSockaddrInet4:
		return netip.AddrPort{}, unix.EINVAL
	case len(name) < unix.SizeofSockaddrInet6:
		ip = netip.AddrFrom4([4]byte(name[4:]))
	default:
		ip = netip.AddrFrom16([16]byte(name[8:])).Unmap()
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(name[2:])), nil
}

// putName fills as much of name as fits, and returns the sockaddr's length. The zero address is AF_UNSPEC.
func putName(name []byte, addr netip.AddrPort) int {
	var whole [unix.SizeofSockaddrInet6]byte
	size := unix.SizeofSockaddrInet4
	binary.BigEndian.PutUint16(whole[2:], addr.Port())
	switch ip := addr.Addr(); {
	case ip.Is4():
		native.PutUint16(whole[:], unix.AF_INET)
		*(*[4]byte)(whole[4:]) = ip.As4()
	case ip.Is6():
		native.PutUint16(whole[:], unix.AF_INET6)
		*(*[16]byte)(whole[8:]) = ip.As16()
		size = unix.SizeofSockaddrInet6
	}
	copy(name, whole[:size])
	return size
}

// A flatAddr is a netip.AddrPort with no pointer in it.
type flatAddr struct {
	isSet bool
	ip    [16]byte
	port  uint16
}

func (a flatAddr) addrPort() netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16(a.ip).Unmap(), a.port)
}
