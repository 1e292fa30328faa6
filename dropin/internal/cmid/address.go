package cmid

import (
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/verbs"
)

// Bind takes a local address and a port, or any free port for 0.
func (id *ID) Bind(addr netip.AddrPort) error {
	mu.Lock()
	defer mu.Unlock()
	if id.state != idle {
		return id.wrongState("binding")
	}
	return id.bind(addr, true)
}

// bind opens the port at once if it may come to listen, so that early requests can be held.
func (id *ID) bind(addr netip.AddrPort, mayListen bool) (err error) {
	if addr.Addr().Unmap().IsMulticast() {
		return fmt.Errorf("%v is a multicast group: %w", addr.Addr(), syscall.EADDRNOTAVAIL)
	}
	var number uint16
	if id.port.Addr = unmap(addr); mayListen && !id.sharesPort {
		number, err = id.openListener()
	} else if id.reservation, err = (sock.Endpoint{Addr: id.port.Addr, V6Only: id.port.V6Only}).Reserve(); err == nil {
		number = id.reservation.Port
	}
	if err != nil {
		return fmt.Errorf("%v: %w", addr, err)
	}
	id.state, id.route.Local = bound, netip.AddrPortFrom(addr.Addr(), number)
	id.port.Addr = unmap(id.route.Local)
	id.route.OnDevice = namesDevice(unmap(addr))
	id.Owner.ShowRoute(id.route)
	return nil
}

// namesDevice reports whether binding to addr chooses the device. On Linux loopback never does,
// and libfabric, which tries it with port 0, then goes on to the addresses that other hosts can reach.
func namesDevice(addr netip.AddrPort) bool {
	if addr.Addr().IsLoopback() && addr.Port() == 0 {
		own, _ := sock.LocalAddrs() // then there may as well be none
		return !slices.ContainsFunc(own, netip.Addr.IsGlobalUnicast)
	}
	return !addr.Addr().IsUnspecified()
}

func (id *ID) releasePort() {
	if id.listener != nil {
		id.listener.close()
	}
	if id.reservation != nil {
		id.reservation.Close()
	}
	id.listener, id.reservation = nil, nil
}

// ResolveAddr chooses the source for a destination, and raises AddrResolved or AddrError.
// Unless the identifier is bound, it takes what from gives, which need not be valid.
func (id *ID) ResolveAddr(from, to netip.AddrPort) error {
	mu.Lock()
	defer mu.Unlock()
	switch id.state {
	case bound:
		from = id.route.Local
	case idle:
	default:
		return id.wrongState("resolving an address")
	}
	if from.IsValid() && from.Addr().Is4() != to.Addr().Is4() {
		return invalid("the source %v and the destination %v are of different families", from.Addr(), to.Addr())
	}
	source, dest := from.Addr(), to.Addr()
	chosen := source.IsValid() && !source.Unmap().IsUnspecified()
	if dest.Unmap().IsUnspecified() {
		if dest = loopbackLike(dest); chosen {
			dest = source
		}
	}
	routed, err := sock.SourceFor(dest.Unmap())
	switch {
	case err != nil && dest.Unmap().IsMulticast(): // within the host, a group needs no route
		routed = loopbackLike(dest)
	case err != nil:
		id.raise(Event{Kind: AddrError, Status: -int(bridge.Decline("rdma_resolve_addr", err))})
		return nil
	}
	if !chosen {
		source = inFormOf(dest, routed)
	}
	id.releasePort()
	if err := id.bind(netip.AddrPortFrom(source, from.Port()), false); err != nil {
		id.state = idle
		return err
	}
	id.state, id.route.OnDevice = addressResolved, true
	id.setRemote(netip.AddrPortFrom(dest, to.Port()))
	id.Owner.ShowRoute(id.route)
	id.raise(Event{Kind: AddrResolved})
	return nil
}

// ResolveRoute raises RouteResolved.
func (id *ID) ResolveRoute() error {
	mu.Lock()
	defer mu.Unlock()
	if id.state != addressResolved {
		return id.wrongState("resolving a route")
	}
	id.state, id.route.HasPath = routeResolved, true
	id.Owner.ShowRoute(id.route)
	id.raise(Event{Kind: RouteResolved})
	return nil
}

// setRemote takes the peer's port to be what WEFT_ADDR makes it, if that is the address in use.
func (id *ID) setRemote(remote netip.AddrPort) {
	r, ip := &id.route, remote.Addr().Unmap()
	r.Remote, r.Dest = remote, r.Source
	if ip == r.Local.Addr().Unmap() {
		return
	}
	if local, _ := sock.IsLocal(ip); !local { // if in doubt, the network reaches it anyway
		r.Dest = verbs.AHAttr{LID: provider.LIDOf(ip), GID: provider.GIDOf(ip)}
	}
}

func unmap(a netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(a.Addr().Unmap(), a.Port()) }

// inFormOf maps an IPv4 address into IPv6 if the model is so mapped.
func inFormOf(model, ip netip.Addr) netip.Addr {
	if model.Is4In6() {
		return netip.AddrFrom16(ip.As16())
	}
	return ip
}

func loopbackLike(model netip.Addr) netip.Addr {
	if model.Unmap().Is4() {
		return inFormOf(model, netip.AddrFrom4([4]byte{127, 0, 0, 1}))
	}
	return netip.IPv6Loopback()
}
