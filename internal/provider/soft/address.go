package soft

import (
	"encoding/binary"
	"hash/fnv"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/sock"
)

// vendorID is an organisation identifier from the range that IEEE leaves to local use.
const vendorID = 0x025746

// LIDs up to lastIPLID stand for IP addresses, and the other unicast ones for hosts that have none.
const (
	lastIPLID      = provider.LastIPLID
	lastUnicastLID = 0xBFFF
)

// An identity is a device's addresses.
type identity struct {
	host uint64     // the same for all processes that can share memory by abstract sockets
	ip   netip.Addr // not valid unless Config.Addr gives one
	guid uint64
	lid  uint16
	gid  provider.GID

	hostLID uint16 // what lid and gid are without ip
	hostGID provider.GID
}

func newIdentity(ip netip.Addr) identity {
	// Without /proc, the host name still tells most hosts apart.
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/thread-self/ns/net")
	if len(boot) == 0 {
		namespace, _ = os.Hostname()
	}
	hash := fnv.New64a()
	hash.Write(append(boot, namespace...))

	id := identity{host: hash.Sum64(), ip: ip, hostGID: provider.GID{0xFE, 0x80}}
	id.guid = vendorID<<40 | id.host>>24
	id.hostLID = lastIPLID + 1 + uint16(id.host%(lastUnicastLID-lastIPLID))
	binary.BigEndian.PutUint64(id.hostGID[8:], id.guid)
	if id.lid, id.gid = id.hostLID, id.hostGID; ip.IsValid() {
		id.lid, id.gid = provider.LIDOf(ip), provider.GIDOf(ip)
	}
	return id
}

// neighbour returns the address near ours that has the given LID.
func (id *identity) neighbour(lid uint16) netip.Addr {
	gid := id.gid
	binary.BigEndian.PutUint16(gid[14:], binary.BigEndian.Uint16(gid[14:])&lastIPLID|(lid-1))
	return gid.Addr()
}

// resolve returns the IP address of a port, or none if shared memory reaches it.
func (d *device) resolve(dest provider.AHAttr) (netip.Addr, error) {
	id := &d.self
	var ip netip.Addr
	switch byGID := dest.GID != (provider.GID{}); {
	case byGID && dest.GID.IsMulticast():
		return ip, invalid("%v is a multicast group, which only UD can send to", dest.GID)
	case byGID && dest.GID == id.hostGID, !byGID && dest.LID == id.hostLID:
		return d.ownHost()
	case byGID && dest.GID.Addr().Is6() && dest.GID.Addr().IsLinkLocalUnicast():
		return ip, invalid("GID %v is not this host's, %v; to reach other hosts, set WEFT_ADDR at both ends", dest.GID, id.gid)
	case byGID:
		ip = dest.GID.Addr()
	case dest.LID == 0 || dest.LID > lastUnicastLID:
		return ip, invalid("the destination has no GID, and %#x is not a unicast LID; this port has LID %#x and GID %v", dest.LID, id.lid, id.gid)
	case dest.LID > lastIPLID:
		return ip, invalid("LID %#x is not this host's, %#x; to reach other hosts, set WEFT_ADDR at both ends", dest.LID, id.lid)
	case id.ip.IsValid():
		ip = id.neighbour(dest.LID)
	default:
		own, _ := sock.LocalAddrs()
		if slices.ContainsFunc(own, func(a netip.Addr) bool { return provider.LIDOf(a) == dest.LID }) {
			return d.ownHost()
		}
		return ip, invalid("LID %#x is on another host; to reach it, set WEFT_ADDR to an address of this one", dest.LID)
	}
	return d.routeTo(ip)
}

func (d *device) ownHost() (netip.Addr, error) {
	if d.config.DisableSharedMemory {
		return netip.Addr{}, invalid("the peer uses shared memory, and WEFT_SHM is off here; it must be the same at both ends")
	}
	return netip.Addr{}, nil
}

func (d *device) routeTo(ip netip.Addr) (netip.Addr, error) {
	own := d.self.ip
	switch {
	case !d.config.DisableSharedMemory && (ip == own || isLocal(ip)):
		return netip.Addr{}, nil
	case !own.IsValid():
		return ip, invalid("%v is another host; to reach it, set WEFT_ADDR to an address of this one", ip)
	case ip.Is4() != own.Is4() || ip.IsUnspecified() || ip.IsMulticast():
		return ip, invalid("%v cannot be reached from this device's address, %v", ip, own)
	case own.IsLoopback() && !isLocal(ip):
		return ip, invalid("%v is another host, and this device's address is %v; set WEFT_ADDR to one that reaches it", ip, own)
	}
	return ip, nil
}

func isLocal(ip netip.Addr) bool {
	local, _ := sock.IsLocal(ip) // the network reaches it anyway
	return local
}

func (d *device) checkSource(dest provider.AHAttr) error {
	if dest.GIDIndex != 0 && dest.GID != (provider.GID{}) {
		return invalid("port 1 of %s has no GID at index %d; its only one is %v, at index 0", Name, dest.GIDIndex, d.self.gid)
	}
	return nil
}

// An addressHandle does not change, so a posted request may outlive its Close.
type addressHandle struct {
	object
	pd   *pd
	attr provider.AHAttr
	link link.Link // nil for shared memory, where the queue pair's number picks the channel
	grh  [provider.GRHLen]byte
	shut atomic.Bool
}

func (p *pd) NewAH(attr provider.AHAttr) (provider.AH, error) {
	d := p.device
	if err := d.checkSource(attr); err != nil {
		return nil, err
	}
	ah := &addressHandle{pd: p, attr: attr}
	if attr.GID != (provider.GID{}) {
		const version, nextHeaderIB, hopLimit = 6 << 4, 0x1B, 64
		ah.grh = [provider.GRHLen]byte{0: version, 6: nextHeaderIB, 7: hopLimit}
		copy(ah.grh[provider.GRHSource:], d.self.gid[:])
		copy(ah.grh[provider.GRHDestination:], attr.GID[:])
	}
	if err := d.open(&ah.object, kindAH, &p.object); err != nil {
		return nil, err
	}
	var err error
	if ah.link, err = d.datagramLink(attr); err != nil {
		_ = ah.close() // nothing can be using it
		return nil, err
	}
	return ah, nil
}

func (d *device) datagramLink(dest provider.AHAttr) (link.Link, error) {
	if dest.GID.IsMulticast() {
		return d.udp.ToGroup(dest.GID)
	}
	ip, err := d.resolve(dest)
	if err != nil || !ip.IsValid() {
		return nil, err
	}
	return d.udp.To(ip), nil
}

func (ah *addressHandle) Attr() provider.AHAttr { return ah.attr }

func (ah *addressHandle) Close() error {
	ah.shut.Store(true)
	return ah.close()
}
