package rds

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

const network = "rds"

// An Addr is an IP address and an RDS port. RDS ports are their own space,
// apart from TCP's and UDP's.
type Addr struct{ netip.AddrPort }

// Network returns "rds".
func (Addr) Network() string { return network }

// ResolveAddr turns "host:port" into an address. A name with addresses of both
// families gives its first IPv4 one.
func ResolveAddr(address string) (Addr, error) {
	host, service, err := net.SplitHostPort(strings.TrimSpace(address))
	if err != nil {
		return Addr{}, invalid("%q is not HOST:PORT, such as 127.0.0.1:4000 or [::1]:4000", address)
	}
	port, err := strconv.ParseUint(service, 10, 16)
	if err != nil {
		return Addr{}, invalid("the port in %q must be a number from 0 to 65535", address)
	}
	ip, err := resolveHost(host)
	return Addr{netip.AddrPortFrom(ip, uint16(port))}, err
}

func resolveHost(host string) (netip.Addr, error) {
	if host == "" {
		return netip.Addr{}, errWildcard
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		return ip.Unmap(), nil
	}
	if strings.ContainsAny(host, ":/") {
		return netip.Addr{}, invalid("%q is neither an IP address nor a host name; leave out any port or prefix length", host)
	}
	ips, err := net.DefaultResolver.LookupNetIP(context.Background(), "ip", host)
	if err != nil {
		return netip.Addr{}, err
	}
	for _, ip := range ips {
		if ip.Unmap().Is4() {
			return ip.Unmap(), nil
		}
	}
	return ips[0], nil
}

var errWildcard = invalid("RDS has no wildcard address; name one address, such as 127.0.0.1")

var broadcasts = []netip.Addr{netip.AddrFrom4([4]byte{255, 255, 255, 255}), netip.AddrFrom4([4]byte{127, 255, 255, 255})}

// checkUnicast refuses what cannot be the address of one node.
func checkUnicast(ip netip.Addr) error {
	switch {
	case !ip.IsValid():
		return invalid("the address is missing")
	case ip.IsUnspecified():
		return errWildcard
	case ip.IsMulticast() || slices.Contains(broadcasts, ip):
		return invalid("RDS has no multicast or broadcast; name one host instead of %v", ip)
	case ip.Zone() != "" || ip.Is6() && ip.IsLinkLocalUnicast():
		return invalid("IPv6 link-local addresses and zones are not supported; use another address than %v", ip)
	}
	return nil
}

// toAddrPort accepts any address that is an IP address and a port, such as a *net.UDPAddr.
func toAddrPort(addr net.Addr) (netip.AddrPort, error) {
	switch a := addr.(type) {
	case Addr:
		return a.AddrPort, nil
	case *Addr:
		if a != nil {
			return a.AddrPort, nil
		}
	case interface{ AddrPort() netip.AddrPort }:
		return unmap(a.AddrPort()), nil
	}
	return netip.AddrPort{}, invalid("the destination is a %T; get one from rds.ResolveAddr", addr)
}

func unmap(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }

// cacheSlot spreads peers over a small table, whether they differ in port or in address.
func cacheSlot(a netip.AddrPort) uint8 {
	return uint8(a.Port()) + 37*a.Addr().As16()[15]
}
