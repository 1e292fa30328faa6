package soft

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/region"
)

// A window is never on the board, so revoking it waits for no other process.
type window struct {
	object
	entry   region.Region
	domain  uint16
	typ     provider.MWType
	lastKey atomic.Uint32 // of the latest bind that was posted

	mu    sync.RWMutex // read-held while the peer's request touches the memory
	key   uint32
	view  region.View
	mr    *memoryRegion // nil unless bound
	qp    *qp           // type 2: the one that bound it
	freed bool
}

func (p *pd) NewMW(t provider.MWType) (provider.MW, error) {
	if t != provider.MWType1 && t != provider.MWType2 {
		return nil, invalid("there is no window of type %d", t)
	}
	w := &window{domain: p.domain, typ: t}
	w.entry.Window = w
	if err := p.device.open(&w.object, kindMW, &p.object); err != nil {
		return nil, err
	}
	if err := p.device.addKey(&w.entry); err != nil {
		w.finishClose()
		return nil, err
	}
	w.lastKey.Store(w.entry.Key)
	return w, nil
}

func (w *window) RKey() uint32 { return w.lastKey.Load() }

func (w *window) Close() error {
	if err := w.beginClose(); err != nil {
		return err
	}
	w.mu.Lock()
	w.unbind()
	w.freed = true
	w.mu.Unlock()
	w.device.regions.Remove(&w.entry)
	w.finishClose()
	return nil
}

// pin returns the window itself if unpin must follow.
func (w *window) pin(q *qp, key uint32, need provider.Access, addr uint64, length uint32) (mem []byte, pinned *window, denial region.Denial) {
	w.mu.RLock()
	switch {
	case w.mr == nil || w.key != key:
		denial = region.UnknownKey
	case w.qp != nil && w.qp != q:
		denial = region.WrongDomain
	default:
		if mem, denial = w.view.Open(q.domain, need, addr, length); denial == region.Allowed {
			return mem, w, denial
		}
	}
	w.mu.RUnlock()
	return nil, nil, denial
}

func (w *window) unpin() {
	if w != nil {
		w.mu.RUnlock()
	}
}

// unbind needs mu.
func (w *window) unbind() {
	if w.mr != nil {
		w.device.mu.Lock()
		w.mr.users[kindMW]--
		w.device.mu.Unlock()
	}
	w.mr, w.qp, w.view = nil, nil, region.View{}
}

// A binding is a bind that has been posted.
type binding struct {
	window    *window
	mr        *memoryRegion // may be nil if length is 0
	address   uintptr
	length    int
	access    provider.Access
	zeroBased bool
	key       uint32
}

// nextKey returns the key that a bind gives the window.
func (w *window) nextKey(wanted uint32) (uint32, error) {
	last := w.lastKey.Load()
	switch {
	case wanted == 0:
		return last&^0xFF | (last+1)&0xFF, nil
	case w.typ == provider.MWType1:
		return 0, invalid("the device picks the key of a window of type 1")
	case !region.SameEntry(wanted, last):
		return 0, invalid("key %#x differs from the window's, %#x, in more than its low byte", wanted, last)
	}
	return wanted, nil
}

func (b *binding) apply(q *qp) error {
	w, mr := b.window, b.mr
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.freed:
		return errors.New("the window is closed")
	case w.typ == provider.MWType2 && w.mr != nil:
		return errors.New("a window of type 2 must be invalidated before it is bound again")
	case w.domain != q.domain || mr != nil && mr.Domain != q.domain:
		return errors.New("the window, the region and the queue pair are not of one protection domain")
	case b.length == 0 && w.typ == provider.MWType1:
		w.unbind()
		return nil
	case b.length == 0:
		return errors.New("a window of type 2 cannot be empty")
	}
	offset := uint64(b.address - region.Address(mr.Mem))
	switch {
	case mr.Access&provider.WindowBind == 0:
		return errors.New("the region lacks WindowBind")
	case b.access&(provider.RemoteWrite|provider.RemoteAtomic) != 0 && mr.Access&provider.LocalWrite == 0:
		return errors.New("the window is writable, and the region lacks LocalWrite")
	case offset > uint64(len(mr.Mem)) || uint64(b.length) > uint64(len(mr.Mem))-offset:
		return errors.New("the range is outside the region")
	case !mr.addWindow():
		return errors.New("the region has been deregistered")
	}
	w.unbind()
	w.mr, w.key = mr, b.key
	w.view = region.View{Mem: mr.Mem[offset:][:b.length], Addr: mr.Addr + offset, Access: b.access, Domain: w.domain}
	if b.zeroBased {
		w.view.Addr = 0
	}
	if w.typ == provider.MWType2 {
		w.qp = q
	}
	return nil
}

func (m *memoryRegion) addWindow() bool {
	m.device.mu.Lock()
	defer m.device.mu.Unlock()
	if !m.closed {
		m.users[kindMW]++
	}
	return !m.closed
}

// invalidate revokes a window of type 2. A peer may do that only through the queue pair that bound it.
func (q *qp) invalidate(key uint32, byPeer bool) error {
	if r := q.regions.Find(key); r != nil && r.Window != nil {
		w := r.Window.(*window)
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.qp != nil && w.key == key && w.domain == q.domain && (!byPeer || w.qp == q) {
			w.unbind()
			return nil
		}
	}
	return fmt.Errorf("key %#x is not that of a bound window of type 2 in this protection domain", key)
}
