//go:build interop

package rdsagent

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// From linux/rds.h.
const (
	rdsCongMonitor    = 6 // socket option
	rdsCmsgCongUpdate = 5 // control message
)

// A linuxSocket is a blocking AF_RDS socket with the congestion monitor on.
type linuxSocket struct{ fd int }

func bindLinux(addr netip.AddrPort, opts Options) (socket, error) {
	fd, err := unix.Socket(unix.AF_RDS, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	const buffer = 4 << 20 // as Weft's; Linux's default refuses a 1 MiB datagram
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, buffer),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, cmp.Or(opts.ReceiveBuffer, buffer)),
		unix.SetsockoptInt(fd, unix.SOL_RDS, rdsCongMonitor, 1),
		os.NewSyscallError("bind", unix.Bind(fd, toSockaddr(addr))),
	)
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return linuxSocket{fd}, nil
}

func (s linuxSocket) write(p []byte, dst netip.AddrPort) error { return s.send(p, dst, 0) }

func (s linuxSocket) tryWrite(p []byte, dst netip.AddrPort) error {
	return s.send(p, dst, unix.MSG_DONTWAIT)
}

func (s linuxSocket) send(p []byte, dst netip.AddrPort, flags int) error {
	for {
		if err := unix.Sendto(s.fd, p, flags, toSockaddr(dst)); !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("sendto", err)
		}
	}
}

func (s linuxSocket) read(p []byte, wait time.Duration) (int, netip.AddrPort, error) {
	for {
		if n, from, cleared, err := s.recv(p, wait); cleared == 0 {
			return n, from, err
		}
	}
}

func (s linuxSocket) waitCleared(wait time.Duration) (uint64, error) {
	_, from, cleared, err := s.recv(nil, wait)
	switch {
	case errors.Is(err, unix.ETIMEDOUT):
		return 0, nil
	case err == nil && cleared == 0:
		return 0, fmt.Errorf("got a datagram from %v, want a congestion update", from)
	}
	return cleared, err
}

// recv returns either a datagram or a notification of cleared port groups.
func (s linuxSocket) recv(p []byte, wait time.Duration) (n int, from netip.AddrPort, cleared uint64, err error) {
	timeout := unix.NsecToTimeval(wait.Nanoseconds())
	if err := unix.SetsockoptTimeval(s.fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &timeout); err != nil {
		return 0, from, 0, os.NewSyscallError("setsockopt", err)
	}
	oob := make([]byte, unix.CmsgSpace(8))
	n, oobn, _, sa, err := unix.Recvmsg(s.fd, p, oob, 0)
	switch {
	case errors.Is(err, unix.EINTR):
		return s.recv(p, wait)
	case err != nil || oobn == 0:
		return n, fromSockaddr(sa), 0, os.NewSyscallError("recvmsg", err)
	}
	h, data, _, err := unix.ParseOneSocketControlMessage(oob[:oobn])
	if err != nil || h.Level != unix.SOL_RDS || h.Type != rdsCmsgCongUpdate || len(data) != 8 {
		return 0, from, 0, fmt.Errorf("unexpected control message %x", oob[:oobn])
	}
	return 0, from, binary.NativeEndian.Uint64(data), nil
}

// flush has nothing to wait on: Linux never tells a sender what arrived.
func (linuxSocket) flush() error { return nil }

func (s linuxSocket) ping(addr netip.Addr) error {
	node := netip.AddrPortFrom(addr, 0)
	if err := s.write(nil, node); err != nil {
		return err
	}
	n, from, err := s.read(make([]byte, 1), stall)
	if err == nil && (n != 0 || from != node) {
		return fmt.Errorf("got %d bytes from %v, want an empty reply from %v", n, from, node)
	}
	return err
}

func (s linuxSocket) close() error { return unix.Close(s.fd) }

func toSockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}

func fromSockaddr(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr), uint16(sa.Port))
	}
	return netip.AddrPort{}
}
