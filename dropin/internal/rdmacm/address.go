//go:build dropin

package rdmacm

// #include "engine.h"
import "C"

import (
	"encoding/binary"
	"net/netip"
	"strconv"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/dropin/internal/cmid"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/verbs"
)

const (
	port        = 1
	defaultPKey = 0xFFFF
	hopLimit    = 64
)

// networkOrder converts either way.
func networkOrder(n uint16) uint16 {
	return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, n))
}

func addrOf(c *C.struct_sockaddr) (netip.AddrPort, error) {
	switch {
	case c == nil:
		return netip.AddrPort{}, invalid("the address is NULL")
	case c.sa_family == unix.AF_INET:
		raw := (*unix.RawSockaddrInet4)(unsafe.Pointer(c))
		return netip.AddrPortFrom(netip.AddrFrom4(raw.Addr), networkOrder(raw.Port)), nil
	case c.sa_family == unix.AF_INET6:
		raw := (*unix.RawSockaddrInet6)(unsafe.Pointer(c))
		ip := netip.AddrFrom16(raw.Addr)
		if raw.Scope_id != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(strconv.FormatUint(uint64(raw.Scope_id), 10))
		}
		return netip.AddrPortFrom(ip, networkOrder(raw.Port)), nil
	case c.sa_family == unix.AF_IB:
		return netip.AddrPort{}, provider.Errorf(syscall.EOPNOTSUPP, "AF_IB is not supported, only AF_INET and AF_INET6")
	}
	return netip.AddrPort{}, invalid("the address has family %d; it must be AF_INET or AF_INET6", c.sa_family)
}

func putAddr(storage unsafe.Pointer, addr netip.AddrPort) {
	switch ip, port := addr.Addr(), networkOrder(addr.Port()); {
	case ip.Is4():
		*(*unix.RawSockaddrInet4)(storage) = unix.RawSockaddrInet4{Family: unix.AF_INET, Port: port, Addr: ip.As4()}
	case ip.Is6():
		*(*unix.RawSockaddrInet6)(storage) = unix.RawSockaddrInet6{Family: unix.AF_INET6, Port: port, Addr: ip.As16(), Scope_id: sock.ZoneIndex(ip)}
	}
}

// ahAttr has a GRH unless the destination is this very port.
func ahAttr(source, dest verbs.AHAttr) C.struct_ibv_ah_attr {
	attr := C.struct_ibv_ah_attr{dlid: C.uint16_t(dest.LID), port_num: port}
	if attr.grh.dgid = C.union_ibv_gid(dest.GID); dest != source {
		attr.is_global, attr.grh.hop_limit = 1, hopLimit
	}
	return attr
}

// ShowRoute implements [cmid.Owner].
func (id *identifier) ShowRoute(r cmid.Route) {
	c := &id.c.id
	putAddr(unsafe.Pointer(&c.route.addr.anon0), r.Local)
	putAddr(unsafe.Pointer(&c.route.addr.anon1), r.Remote)
	if !r.OnDevice {
		return
	}
	if c.verbs, c.port_num = id.c.default_pd.context, port; c.pd == nil {
		c.pd = id.c.default_pd
	}
	sgid, dgid := C.union_ibv_gid(r.Source.GID), C.union_ibv_gid(r.Dest.GID)
	*(*C.struct_rdma_ib_addr)(unsafe.Pointer(&c.route.addr.addr)) = C.struct_rdma_ib_addr{sgid: sgid, dgid: dgid, pkey: defaultPKey}
	if r.HasPath {
		const exactly = 2
		id.c.path = C.struct_ibv_sa_path_rec{
			sgid: sgid, dgid: dgid, slid: C.__be16(networkOrder(r.Source.LID)), dlid: C.__be16(networkOrder(r.Dest.LID)),
			hop_limit: ahAttr(r.Source, r.Dest).grh.hop_limit, reversible: 1, numb_path: 1, pkey: defaultPKey,
			mtu_selector: exactly, mtu: C.IBV_MTU_4096, rate_selector: exactly, rate: C.IBV_RATE_100_GBPS,
		}
		c.route.path_rec, c.route.num_paths = &id.c.path, 1
	}
}

//export weft_rdma_bind_addr
func weft_rdma_bind_addr(c *C.struct_weft_cm_id, addr *C.struct_sockaddr) C.int {
	return onID("rdma_bind_addr", c, func(id *identifier) error {
		local, err := addrOf(addr)
		if err != nil {
			return err
		}
		return id.Bind(local)
	})
}

//export weft_rdma_resolve_addr
func weft_rdma_resolve_addr(c *C.struct_weft_cm_id, from, to *C.struct_sockaddr) C.int {
	return onID("rdma_resolve_addr", c, func(id *identifier) error {
		var local netip.AddrPort
		remote, err := addrOf(to)
		if err == nil && from != nil && from.sa_family != unix.AF_UNSPEC {
			local, err = addrOf(from)
		}
		if err != nil {
			return err
		}
		return id.ResolveAddr(local, remote)
	})
}

//export weft_rdma_resolve_route
func weft_rdma_resolve_route(c *C.struct_weft_cm_id) C.int {
	return onID("rdma_resolve_route", c, (*identifier).ResolveRoute)
}

//export weft_rdma_join_multicast
func weft_rdma_join_multicast(c *C.struct_weft_cm_id, addr *C.struct_sockaddr, sendOnly C.bool, context C.uintptr_t) C.int {
	return onID("rdma_join_multicast", c, func(id *identifier) error {
		group, err := addrOf(addr)
		if err != nil {
			return err
		}
		return id.Join(group.Addr(), bool(sendOnly), uint64(context))
	})
}

//export weft_rdma_leave_multicast
func weft_rdma_leave_multicast(c *C.struct_weft_cm_id, addr *C.struct_sockaddr) C.int {
	return onID("rdma_leave_multicast", c, func(id *identifier) error {
		group, err := addrOf(addr)
		if err != nil {
			return err
		}
		return id.Leave(group.Addr())
	})
}
