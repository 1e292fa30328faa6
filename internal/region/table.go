package region

import (
	"iter"
	"math/rand/v2"
	"sync"
	"sync/atomic"
)

// MaxKeys is how many regions a table holds.
const MaxKeys = 1 << 20

// tagBits of a key play no part in finding its entry, so that a window can change them.
const tagBits = 8

const firstSlots = 64

// A Table finds regions by key, with no lock. Keys are random in all 32 bits: one
// is drawn again until its slot is free, so a look-up is a single probe.
type Table struct {
	slots atomic.Pointer[[]atomic.Pointer[Region]]

	mu    sync.Mutex
	count int
}

// NewTable returns an empty table.
func NewTable() *Table {
	t := new(Table)
	t.resize(firstSlots)
	return t
}

func slotOf(slots []atomic.Pointer[Region], key uint32) *atomic.Pointer[Region] {
	return &slots[int(key>>tagBits)&(len(slots)-1)]
}

// SameEntry reports whether two keys differ in their low byte at most.
func SameEntry(a, b uint32) bool { return a>>tagBits == b>>tagBits }

// Find returns the only entry that key can name, or nil. The caller compares the keys.
func (t *Table) Find(key uint32) *Region { return slotOf(*t.slots.Load(), key).Load() }

// Add gives r a key, unless the table is full.
func (t *Table) Add(r *Region) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.count == MaxKeys {
		return false
	}
	if t.count++; 2*t.count > len(*t.slots.Load()) {
		t.resize(2 * len(*t.slots.Load()))
	}
	for {
		// The runtime's generator is ChaCha8, so a peer cannot predict a key from others.
		r.Key = rand.Uint32()
		if slot := slotOf(*t.slots.Load(), r.Key); !SameEntry(r.Key, 0) && slot.Load() == nil {
			slot.Store(r)
			return true
		}
	}
}

// Replace gives next the key and the place of r.
func (t *Table) Replace(r, next *Region) {
	t.mu.Lock()
	defer t.mu.Unlock()
	next.Key = r.Key
	slotOf(*t.slots.Load(), r.Key).Store(next)
}

// Remove undoes Add.
func (t *Table) Remove(r *Region) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.count--
	slotOf(*t.slots.Load(), r.Key).Store(nil)
}

// All yields the regions, which may be removed meanwhile.
func (t *Table) All() iter.Seq[*Region] {
	return func(yield func(*Region) bool) {
		slots := *t.slots.Load()
		for i := range slots {
			if r := slots[i].Load(); r != nil && !yield(r) {
				return
			}
		}
	}
}

// resize only grows: keys that had slots of their own still have.
func (t *Table) resize(size int) {
	slots := make([]atomic.Pointer[Region], size)
	if old := t.slots.Load(); old != nil {
		for i := range *old {
			if r := (*old)[i].Load(); r != nil {
				slotOf(slots, r.Key).Store(r)
			}
		}
	}
	t.slots.Store(&slots)
}
