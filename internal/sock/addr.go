package sock

import (
	"net"
	"net/netip"
)

// IsLocal reports whether addr belongs to this host, in this network namespace.
// It asks for the list of addresses, since ip_nonlocal_bind would fool a trial bind.
func IsLocal(addr netip.Addr) (bool, error) {
	if addr.Is4() && addr.IsLoopback() {
		return true, nil
	}
	own, err := net.InterfaceAddrs()
	for _, a := range own {
		if prefix, ok := a.(*net.IPNet); ok && prefix.IP.Equal(addr.AsSlice()) {
			return true, nil
		}
	}
	return false, err
}
