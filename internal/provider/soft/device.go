// Package soft is the software device weft0: the semantics of InfiniBand's queue
// pairs, written once, above the links that carry their packets.
//
// A queue pair is a requester, which turns its send queue into packets and
// completes requests as they are acknowledged, and a responder, which carries out
// the peer's. Links lose nothing, so a request is sent again only after a Nak.
//
// # Locks
//
// In the order in which they are taken: the multicast groups or a region that is being
// deregistered; a link's source; a queue pair; the hub; a link's sending lock; a
// channel's list of owners or a window; a CQ or an SRQ; the events or the device.
// Registered memory is touched only under a queue pair's lock.
package soft

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/weft-rdma/weft/internal/inject"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/provider/link/iwarp"
	"github.com/weft-rdma/weft/internal/provider/link/shm"
	"github.com/weft-rdma/weft/internal/provider/link/udp"
	"github.com/weft-rdma/weft/internal/region"
)

// Name is the device's name.
const Name = "weft0"

// The limits of one opened device.
const (
	maxQP      = shm.Indexes
	maxPD      = 1<<16 - 1
	maxObjects = 1 << 20 // CQs, SRQs or AHs
	maxWR      = 1 << 15
	maxSGE     = region.MaxParts
	maxInline  = 1024
	maxCQE     = 1 << 22
	maxReads   = 128
	maxGroups  = 256
	maxMessage = 1 << 31
	mtu        = 4096

	mask24 = 1<<24 - 1
)

// A device with an IP address listens on this port plus its slot.
const basePort = 19000

func portOf(qpn uint32) uint16 {
	slot, _ := shm.Split(qpn)
	return uint16(basePort + slot)
}

type device struct {
	config Config
	self   identity
	slot   int

	engine   *link.Engine
	hub      *shm.Hub
	udp      *udp.Port
	listener *net.TCPListener // for queue pairs that are connected by hand; nil without an IP address
	regions  *region.Table
	board    *region.Board   // nil if direct copies are off
	adapter  *inject.Adapter // nil without faults
	events   eventQueue
	groups   groupTable
	life     context.Context // ends with Close
	endLife  context.CancelFunc

	qps [maxQP]atomic.Pointer[qp] // changed under mu

	mu         sync.Mutex
	closed     bool
	domains    map[uint16]struct{}
	nextDomain uint16
	nextIndex  uint32
	counts     [kinds]int
	listeners  int
	retired    provider.Counters // of closed queue pairs
}

// Open opens weft0.
func Open(config Config) (provider.Device, error) {
	ip, err := config.complete()
	if err != nil {
		return nil, invalid("%v", err)
	}
	adapter, err := config.adapter()
	if err != nil {
		return nil, invalid("%v", err)
	}
	d := &device{
		config: config, adapter: adapter, self: newIdentity(ip), regions: region.NewTable(),
		domains: map[uint16]struct{}{}, nextIndex: rand.Uint32N(maxQP),
	}
	d.life, d.endLife = context.WithCancel(context.Background())
	d.events.init()
	if err := d.start(); err != nil {
		d.stop()
		return nil, fmt.Errorf("verbs: open %s: %w", Name, err)
	}
	if adapter != nil {
		adapter.Watch(d)
	}
	return d, nil
}

func (d *device) start() (err error) {
	if d.engine, err = link.NewEngine(d.config.Logger); err != nil {
		return err
	}
	hub := shm.Config{Engine: d.engine, Owner: d.ownerAt, Identity: rand.Uint64(), Disabled: d.config.DisableSharedMemory}
	if !d.config.DisableDirectCopy && !hub.Disabled {
		if d.board, err = region.NewBoard(hub.Identity); err != nil {
			return err
		}
		hub.Board = d.board
	}
	// The lowest slots keep the ports in use few. Otherwise a random one makes it
	// unlikely that a number which a peer still holds names somebody else's queue pair.
	const slots = shm.LastSlot - shm.FirstSlot + 1
	first := 0
	if !d.self.ip.IsValid() {
		first = slots/2 + rand.IntN(slots/2)
	}
	for i := range slots {
		if err = d.claim(shm.FirstSlot+(first+i)%slots, hub); !errors.Is(err, syscall.EADDRINUSE) {
			return err
		}
	}
	return fmt.Errorf("this host has it open %d times, which is the limit: %w", slots, syscall.EADDRINUSE)
}

// claim takes a slot and its ports, or nothing.
func (d *device) claim(slot int, config shm.Config) error {
	hub, err := shm.Claim(slot, config)
	if err != nil {
		return err
	}
	d.slot = slot
	if err := d.openPorts(); err != nil {
		hub.Close()
		return err
	}
	d.hub = hub
	hub.Start()
	if d.listener != nil {
		d.serveByHand()
	}
	return nil
}

func (d *device) addr() netip.AddrPort {
	return netip.AddrPortFrom(d.self.ip, uint16(basePort+d.slot))
}

func (d *device) stop() {
	d.endLife()
	if d.adapter != nil {
		d.adapter.Unwatch(d)
	}
	if d.listener != nil {
		d.listener.Close()
	}
	if d.udp != nil {
		d.udp.Close()
	}
	if d.hub != nil {
		d.hub.Close()
	}
	if d.engine != nil {
		d.engine.Close()
	}
	if d.board != nil {
		d.board.Close()
	}
}

func (d *device) Flush() {
	for i := range d.qps {
		if q := d.qps[i].Load(); q != nil {
			q.flush()
		}
	}
	d.engine.Flush()
}

func (d *device) Close() error {
	d.mu.Lock()
	pds, cqs := d.counts[kindPD], d.counts[kindCQ]
	var err error
	switch {
	case d.closed:
		err = errClosed("device")
	case pds+cqs+d.listeners > 0:
		err = busy("the device still has %d PDs, %d CQs and %d listeners; close them first", pds, cqs, d.listeners)
	default:
		d.closed = true
	}
	d.mu.Unlock()
	if err == nil {
		d.stop()
	}
	return err
}

func (d *device) Attr() provider.DeviceAttr {
	return provider.DeviceAttr{
		Name: Name, GUID: d.self.guid, Firmware: "1.0.0", VendorID: vendorID, PartID: 1, Ports: 1,
		MaxQP: maxQP, MaxCQ: maxObjects, MaxSRQ: maxObjects, MaxAH: maxObjects, MaxPD: maxPD, MaxMR: region.MaxKeys,
		MaxWR: maxWR, MaxSGE: maxSGE, MaxInline: maxInline, MaxCQE: maxCQE, MaxReads: maxReads,
		MaxMulticastGroups: maxGroups, MaxMRSize: 1<<63 - 1,
	}
}

func (d *device) Port(port int) (provider.PortAttr, error) {
	if err := checkPort(port); err != nil {
		return provider.PortAttr{}, err
	}
	state := provider.PortActive
	if d.adapter != nil && d.adapter.PortDown() {
		state = provider.PortDown
	}
	return provider.PortAttr{
		State: state, LinkLayer: "InfiniBand", LID: d.self.lid, MTU: mtu, MaxMessage: maxMessage,
		GIDs: []provider.GID{d.self.gid}, PKeys: []uint16{0xFFFF},
	}, nil
}

func checkPort(port int) error {
	if port != 1 {
		return invalid("%s has no port %d; its only port is 1", Name, port)
	}
	return nil
}

func (d *device) Counters() provider.Counters {
	d.mu.Lock()
	total := d.retired
	var live []*qp
	for i := range d.qps {
		if q := d.qps[i].Load(); q != nil {
			live = append(live, q)
		}
	}
	d.mu.Unlock()
	for _, q := range live {
		q.mu.Lock()
		total.Add(&q.counters)
		q.mu.Unlock()
	}
	return total
}

// Owner implements [link.Directory].
func (d *device) Owner(qpn uint32) link.Owner {
	if q := d.find(qpn); q != nil {
		return q
	}
	return nil
}

func (d *device) ownerAt(index uint16) shm.Owner {
	if q := d.qps[index].Load(); q != nil {
		return q
	}
	return nil
}

func (d *device) find(qpn uint32) *qp {
	if slot, index := shm.Split(qpn); slot == d.slot {
		return d.qps[index].Load()
	}
	return nil
}

func (d *device) openPorts() (err error) {
	var addr netip.AddrPort
	if d.self.ip.IsValid() {
		addr = d.addr()
		if d.listener, err = iwarp.Listen(addr); err != nil {
			return err
		}
	}
	if d.udp, err = udp.Open(d.engine, d, addr, portOf); err != nil && d.listener != nil {
		d.listener.Close()
		d.listener = nil
	}
	return err
}
