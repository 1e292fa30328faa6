// Package bridge is what the parts of the drop-in's Go library share, and needs no C:
// handles for objects, queues of events, errors, and the end of the process.
package bridge

import (
	"iter"
	"sync"
	"sync/atomic"
	"unsafe"
)

// A Table finds the Go object behind a C structure, with no lock. The structure holds
// a handle, and its address must match too: so one that has been destroyed, or that
// another process made before a fork, is not found. The zero value is empty.
type Table[T any] struct {
	slots atomic.Pointer[[]atomic.Pointer[entry[T]]]

	mu   sync.Mutex
	used uint32
	free []uint32
}

type entry[T any] struct {
	c      unsafe.Pointer
	object *T
}

// Add returns the handle to store in the structure at c.
func (t *Table[T]) Add(c unsafe.Pointer, object *T) (handle uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := len(t.free); n > 0 {
		handle, t.free = t.free[n-1], t.free[:n-1]
	} else {
		handle, t.used = t.used, t.used+1
	}
	if old := t.current(); int(handle) == len(old) {
		slots := make([]atomic.Pointer[entry[T]], max(2*len(old), 16))
		for i := range old {
			slots[i].Store(old[i].Load())
		}
		t.slots.Store(&slots)
	}
	t.current()[handle].Store(&entry[T]{c, object})
	return handle
}

func (t *Table[T]) current() []atomic.Pointer[entry[T]] {
	if slots := t.slots.Load(); slots != nil {
		return *slots
	}
	return nil
}

// Get returns nil if there is no such object.
func (t *Table[T]) Get(handle uint32, c unsafe.Pointer) *T {
	if slots := t.slots.Load(); slots != nil && int(handle) < len(*slots) {
		if e := (*slots)[handle].Load(); e != nil && e.c == c {
			return e.object
		}
	}
	return nil
}

// Remove undoes Add, and reports whether the object was there.
func (t *Table[T]) Remove(handle uint32, c unsafe.Pointer) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.Get(handle, c) == nil {
		return false
	}
	t.current()[handle].Store(nil)
	t.free = append(t.free, handle)
	return true
}

// All yields the objects.
func (t *Table[T]) All() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		slots := t.current()
		for i := range slots {
			if e := slots[i].Load(); e != nil && !yield(e.object) {
				return
			}
		}
	}
}
