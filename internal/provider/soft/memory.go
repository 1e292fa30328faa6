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

	mu   sync.Mutex // held throughout Deregister and Reregister
	gone bool
}

func (p *pd) Register(buf []byte, addr uint64, access provider.Access) (provider.MR, error) {
	m, err := p.newRegion(buf, addr, access)
	if err != nil {
		return nil, err
	}
	if err := p.device.addKey(&m.Region); err != nil {
		m.discard()
		return nil, err
	}
	m.publish()
	return m, nil
}

// newRegion returns a region that has no key yet.
func (p *pd) newRegion(buf []byte, addr uint64, access provider.Access) (*memoryRegion, error) {
	const known = provider.LocalWrite | provider.RemoteAccess | provider.WindowBind
	switch {
	case access&^known != 0:
		return nil, invalid("the access rights %#x are unknown", uint32(access&^known))
	case access&(provider.RemoteWrite|provider.RemoteAtomic) != 0 && access&provider.LocalWrite == 0:
		return nil, invalid("RemoteWrite and RemoteAtomic need LocalWrite too")
	case addr+uint64(len(buf)) < addr:
		return nil, invalid("a region of %d bytes at address %#x would pass the end of the address space", len(buf), addr)
	}
	m := &memoryRegion{place: region.Hold(buf)}
	m.View = region.View{Mem: buf, Addr: addr, Access: access, Domain: p.domain}
	if err := m.enter(p); err != nil {
		m.place.Release()
		return nil, err
	}
	return m, nil
}

func (m *memoryRegion) enter(p *pd) error {
	if !m.place.Allocated() {
		if err := region.CheckMapped(m.Mem, m.Access&provider.LocalWrite != 0); err != nil {
			return fmt.Errorf("verbs: register: %w", err)
		}
	}
	return p.device.open(&m.object, kindMR, &p.object)
}

// discard undoes newRegion.
func (m *memoryRegion) discard() {
	m.place.Release()
	m.gone = true
	m.finishClose()
}

func (d *device) addKey(r *region.Region) error {
	if !d.regions.Add(r) {
		return full("the device has its limit of %d regions and windows", region.MaxKeys)
	}
	return nil
}

func (m *memoryRegion) publish() {
	if board := m.device.board; board != nil && m.Access&provider.RemoteAccess != 0 {
		board.Publish(&m.Region, m.place)
	}
}

func (m *memoryRegion) Keys() (lkey, rkey uint32) { return m.Key, m.Key }

func (m *memoryRegion) Deregister() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.withdraw("deregister"); err != nil {
		return err
	}
	m.device.regions.Remove(&m.Region)
	m.discard()
	return nil
}

// Reregister makes another region rather than change this one, whose fields are read with no lock.
func (m *memoryRegion) Reregister(domain provider.PD, buf []byte, addr uint64, access provider.Access) (provider.MR, error) {
	p, ok := domain.(*pd)
	if !ok || p.device != m.device {
		return nil, invalid("the PD belongs to another opened device")
	}
	next, err := p.newRegion(buf, addr, access)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.withdraw("reregister"); err != nil {
		next.discard()
		return nil, err
	}
	m.device.regions.Replace(&m.Region, &next.Region)
	m.discard()
	next.publish()
	return next, nil
}

// withdraw closes the region, and waits until nobody touches its memory. It needs mu.
func (m *memoryRegion) withdraw(call string) error {
	// One that is closed and not gone is waiting for a stopped peer.
	if err := m.beginClose(); err != nil && (m.gone || !errors.Is(err, net.ErrClosed)) {
		return err
	}
	d := m.device
	d.awaitGroups(m.Revoke())
	if d.board != nil {
		if err := d.board.Withdraw(&m.Region, d.hub.Drain); err != nil {
			return fmt.Errorf("verbs: %s: %w; keep the memory, and try again", call, err)
		}
	}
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
