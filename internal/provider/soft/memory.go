package soft

import (
	"errors"
	"fmt"
	"math/bits"
	"net"
	"sync"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/region"
)

type pd struct {
	object
	domain uint16
}

func (d *device) NewPD() (provider.PD, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	p := new(pd)
	if err := d.admit(&p.object, kindPD); err != nil {
		return nil, err
	}
	for taken := true; taken; _, taken = d.domains[p.domain] {
		d.nextDomain++
		p.domain = d.nextDomain
	}
	d.domains[p.domain] = struct{}{}
	return p, nil
}

func (p *pd) Close() error {
	if err := p.beginClose(); err != nil {
		return err
	}
	p.device.mu.Lock()
	delete(p.device.domains, p.domain)
	p.device.mu.Unlock()
	p.finishClose()
	return nil
}

type memoryRegion struct {
	object
	region.Region
	place region.Placement

	mu   sync.Mutex // held throughout Deregister
	gone bool
}

func (p *pd) Register(buf []byte, addr uint64, access provider.Access) (provider.MR, error) {
	const known = provider.LocalWrite | provider.RemoteAccess | provider.WindowBind
	switch {
	case access&^known != 0:
		return nil, invalid("the access rights %#x are unknown", uint32(access&^known))
	case access&(provider.RemoteWrite|provider.RemoteAtomic) != 0 && access&provider.LocalWrite == 0:
		return nil, invalid("RemoteWrite and RemoteAtomic need LocalWrite too")
	case addr+uint64(len(buf)) < addr:
		return nil, invalid("a region of %d bytes at address %#x would pass the end of the address space", len(buf), addr)
	}
	d := p.device
	m := &memoryRegion{place: region.Hold(buf)}
	m.View = region.View{Mem: buf, Addr: addr, Access: access, Domain: p.domain}
	if err := m.enter(p); err != nil {
		m.place.Release()
		return nil, err
	}
	if d.board != nil && access&provider.RemoteAccess != 0 {
		d.board.Publish(&m.Region, m.place)
	}
	return m, nil
}

func (m *memoryRegion) enter(p *pd) error {
	if !m.place.Allocated() {
		if err := region.CheckMapped(m.Mem, m.Access&provider.LocalWrite != 0); err != nil {
			return fmt.Errorf("verbs: register: %w", err)
		}
	}
	return p.addKey(&m.object, kindMR, &m.Region)
}

func (p *pd) addKey(o *object, k kind, r *region.Region) error {
	if err := p.device.open(o, k, &p.object); err != nil {
		return err
	}
	if !p.device.regions.Add(r) {
		_ = o.close() // nothing can be using it
		return full("the device has its limit of %d regions and windows", region.MaxKeys)
	}
	return nil
}

func (m *memoryRegion) Keys() (lkey, rkey uint32) { return m.Key, m.Key }

func (m *memoryRegion) Deregister() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	// One that is closed and not gone is waiting for a stopped peer.
	if err := m.beginClose(); err != nil && (m.gone || !errors.Is(err, net.ErrClosed)) {
		return err
	}
	d := m.device
	d.awaitGroups(m.Revoke())
	if d.board != nil {
		if err := d.board.Withdraw(&m.Region, d.hub.Drain); err != nil {
			return fmt.Errorf("verbs: deregister: %w; keep the memory, and try again", err)
		}
	}
	d.regions.Remove(&m.Region)
	m.place.Release()
	m.gone = true
	m.finishClose()
	return nil
}

// awaitGroups returns once each queue pair of those groups has been seen unlocked,
// and has forgotten the regions that it knew.
func (d *device) awaitGroups(groups uint64) {
	for ; groups != 0; groups &= groups - 1 {
		for index := bits.TrailingZeros64(groups); index < maxQP; index += region.Groups {
			if q := d.qps[index].Load(); q != nil {
				q.mu.Lock()
				q.source, q.sink = knownRegion{}, knownRegion{}
				q.mu.Unlock()
			}
		}
	}
}
