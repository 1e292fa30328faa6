package sock

import (
	"errors"
	"net"
	"net/netip"
	"slices"
)

// LocalAddrs returns the addresses of this host, in this network namespace.
func LocalAddrs() ([]netip.Addr, error) { return plainAddrs(net.InterfaceAddrs()) }

func plainAddrs(addrs []net.Addr, err error) (ips []netip.Addr, _ error) {
	for _, a := range addrs {
		if prefix, ok := a.(*net.IPNet); ok {
			ip, _ := netip.AddrFromSlice(prefix.IP)
			ips = append(ips, ip.Unmap())
		}
	}
	return ips, err
}

// IsLocal reports whether addr belongs to this host, in this network namespace.
// It asks for the list of addresses, since ip_nonlocal_bind would fool a trial bind.
func IsLocal(addr netip.Addr) (bool, error) {
	if addr.Is4() && addr.IsLoopback() {
		return true, nil
	}
	own, err := LocalAddrs()
	return slices.Contains(own, addr.Unmap().WithZone("")), err
}

// FindLocal returns the address of this host that text names: itself, a prefix that
// holds it, or its interface. IPv4 comes first, and IPv6 link-local never.
func FindLocal(text string) (netip.Addr, error) {
	var candidates []netip.Addr
	var err error
	if ip, notAddr := netip.ParseAddr(text); notAddr == nil {
		var isLocal bool
		if isLocal, err = IsLocal(ip.Unmap()); isLocal {
			candidates = append(candidates, ip.Unmap())
		}
	} else if prefix, notPrefix := netip.ParsePrefix(text); notPrefix == nil {
		candidates, err = LocalAddrs()
		candidates = slices.DeleteFunc(candidates, func(ip netip.Addr) bool { return !prefix.Contains(ip) })
	} else if device, notDevice := net.InterfaceByName(text); notDevice == nil {
		candidates, err = plainAddrs(device.Addrs())
	} else {
		err = errors.New("that is no IP address, prefix or interface; `ip address` lists this host's")
	}
	candidates = slices.DeleteFunc(candidates, func(ip netip.Addr) bool { return ip.Is6() && ip.IsLinkLocalUnicast() })
	switch {
	case err != nil:
		return netip.Addr{}, err
	case len(candidates) == 0:
		return netip.Addr{}, errors.New("this host has no such address that is not link-local; `ip address` lists them")
	}
	return candidates[max(slices.IndexFunc(candidates, netip.Addr.Is4), 0)], nil
}
