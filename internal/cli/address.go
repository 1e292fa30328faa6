package cli

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/weft-rdma/weft/internal/settings"
	"github.com/weft-rdma/weft/rds"
)

func hasPort(text string) bool {
	_, _, err := net.SplitHostPort(text)
	return err == nil
}

// joinHostPort takes an IPv6 address with or without its brackets.
func joinHostPort(host string, port uint16) string {
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(int(port)))
}

// resolveAddrPort resolves HOST:PORT.
func resolveAddrPort(text string) (netip.AddrPort, error) {
	if !hasPort(text) {
		return netip.AddrPort{}, fmt.Errorf("%q has no port; write ADDR:PORT, such as 192.0.2.1:4000 or [2001:db8::1]:4000", text)
	}
	if host, _, _ := net.SplitHostPort(text); strings.Contains(host, "/") {
		return netip.AddrPort{}, fmt.Errorf("%q is not one address; leave out the / and what follows it", host)
	}
	addr, err := rds.ResolveAddr(text)
	if err != nil {
		return netip.AddrPort{}, err
	}
	if host := addr.Addr(); host.IsUnspecified() || host.IsMulticast() {
		return netip.AddrPort{}, fmt.Errorf("%q is not the address of one host; RDS needs one such as 127.0.0.1 or 192.0.2.1", text)
	}
	if addr.Addr().Zone() != "" {
		return netip.AddrPort{}, fmt.Errorf("%q has a zone; use an IPv6 address that is not link-local", text)
	}
	return addr.AddrPort, nil
}

// resolveHost resolves a name or an address that has no port.
func resolveHost(text string) (netip.Addr, error) {
	if hasPort(text) {
		return netip.Addr{}, fmt.Errorf("%q has a port; give the address alone", text)
	}
	addr, err := resolveAddrPort(joinHostPort(text, 0))
	return addr.Addr(), err
}

// resolveSource returns the local address that text names, with or without a port, or else the one for reaching dst.
func resolveSource(text string, dst netip.Addr) (source netip.AddrPort, err error) {
	var host netip.Addr
	switch {
	case text == "":
		host, err = routeSource(dst)
	case hasPort(text):
		source, err = resolveAddrPort(text)
		host = source.Addr()
	default:
		host, err = resolveHost(text)
	}
	if err == nil && host.Is4() != dst.Is4() {
		err = fmt.Errorf("%v cannot reach %v; give both as IPv4 or both as IPv6", host, dst)
	}
	return netip.AddrPortFrom(host, source.Port()), err
}

// routeSource returns the address that the routing table picks for reaching dst.
func routeSource(dst netip.Addr) (netip.Addr, error) {
	shared, err := settings.SharedMemory()
	if err != nil {
		return netip.Addr{}, err
	}
	if !shared && isLoopback4(dst) {
		// TCP joins two different addresses, each hosted by one process.
		return unusedLoopback(), nil
	}
	// Connecting a UDP socket looks up the route and sends nothing.
	probe, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(dst, rds.NodePort)))
	if err != nil {
		return netip.Addr{}, fmt.Errorf("find a route to %v: %w", dst, errors.Unwrap(err))
	}
	defer probe.Close()
	local, _ := probe.LocalAddr().(*net.UDPAddr)
	return local.AddrPort().Addr().Unmap(), nil
}

func isLoopback4(addr netip.Addr) bool { return addr.Is4() && addr.IsLoopback() }

// unusedLoopback draws one of 16 million addresses in 127/8, avoiding the 127.0.x.x that people pick.
func unusedLoopback() netip.Addr {
	octet := func() byte { return byte(1 + rand.N(254)) }
	return netip.AddrFrom4([4]byte{127, octet(), octet(), octet()})
}
