package soft

import (
	"errors"
	"fmt"
	"math/bits"
	"net"
	"sync"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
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

// An sge is a buffer of a posted request. It holds no pointer: the memory is found
// through its key each time, so a request cannot outlive a region.
type sge struct {
	address      uintptr
	length, lkey uint32
}

// local returns a request's buffer, for use while q is locked.
func (q *qp) local(s *sge, need provider.Access, domain uint16) ([]byte, region.Denial) {
	r := q.regions.Find(s.lkey)
	if r == nil || r.Key != s.lkey || r.Window != nil || !r.Use(uint8(q.num)) {
		return nil, region.UnknownKey
	}
	return r.OpenLocal(domain, need, s.address, s.length)
}

var denialFaults = [...]link.Fault{
	region.UnknownKey: link.UnknownKey, region.WrongDomain: link.WrongDomain,
	region.Forbidden: link.Forbidden, region.OutOfBounds: link.OutOfBounds,
}

// remote returns memory that the peer names, for use while q is locked and until w.unpin.
func (q *qp) remote(key uint32, need provider.Access, addr uint64, length uint32) (mem []byte, w *window, fault link.Fault) {
	if q.attr.Access&need == 0 {
		return nil, nil, link.Forbidden
	}
	if length == 0 {
		return nil, nil, 0
	}
	var denial region.Denial
	switch r := q.regions.Find(key); {
	case r == nil:
		denial = region.UnknownKey
	case r.Window != nil:
		mem, w, denial = r.Window.(*window).pin(q, key, need, addr, length)
	case r.Key != key || !r.Use(uint8(q.num)):
		denial = region.UnknownKey
	default:
		mem, denial = r.Open(q.domain, need, addr, length)
	}
	return mem, w, denialFaults[denial]
}

// A buffers is a request's list of buffers, none of them empty.
type buffers []sge

// check returns the first buffer that cannot be used.
func (q *qp) check(list buffers, need provider.Access, domain uint16) error {
	for i := range list {
		if _, denial := q.local(&list[i], need, domain); denial != region.Allowed {
			return badBuffer(&list[i], denial)
		}
	}
	return nil
}

func badBuffer(s *sge, denial region.Denial) error {
	cause := denialFaults[denial].String()
	if denial == region.Forbidden {
		cause = "the region lacks LocalWrite"
	}
	return fmt.Errorf("the local buffer of %d bytes at %#x, with lkey %#x: %s", s.length, s.address, s.lkey, cause)
}

// gather fills dst from the buffers, starting offset bytes in.
func (q *qp) gather(dst []byte, list buffers, offset uint32) error {
	for i := 0; len(dst) > 0; i++ {
		s := &list[i]
		if offset >= s.length {
			offset -= s.length
			continue
		}
		mem, denial := q.local(s, 0, q.domain)
		if denial != region.Allowed {
			return badBuffer(s, denial)
		}
		n := min(len(dst), int(s.length-offset))
		q.copyOut(dst[:n], mem[offset:][:n])
		dst, offset = dst[n:], 0
	}
	return nil
}

// copyOut fills room in a link from registered memory.
func (q *qp) copyOut(room, src []byte) {
	if q.channel != nil {
		q.copier.Copy(room, src)
	} else {
		region.Copy(room, src)
	}
}

// scatter is the reverse of gather. The buffers are long enough.
func (q *qp) scatter(list buffers, offset uint32, src []byte, domain uint16) error {
	for i := 0; len(src) > 0; i++ {
		s := &list[i]
		if offset >= s.length {
			offset -= s.length
			continue
		}
		mem, denial := q.local(s, provider.LocalWrite, domain)
		if denial != region.Allowed {
			return badBuffer(s, denial)
		}
		n := min(len(src), int(s.length-offset))
		region.Copy(mem[offset:], src[:n])
		src, offset = src[n:], 0
	}
	return nil
}
