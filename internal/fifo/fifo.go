// Package fifo has a first-in, first-out queue that reuses its memory.
package fifo

// An empty queue keeps room for no more items than this.
const keptItems = 1024

// A Queue holds items in order. The zero value is empty.
type Queue[T any] struct {
	items []T
	head  int
}

// Len counts the items.
func (q *Queue[T]) Len() int { return len(q.items) - q.head }

// All returns the items, oldest first, until the next Push or Pop.
func (q *Queue[T]) All() []T { return q.items[q.head:] }

// Push adds an item at the back.
func (q *Queue[T]) Push(item T) {
	if len(q.items) == cap(q.items) && q.head > len(q.items)/2 {
		n := copy(q.items, q.All())
		clear(q.items[n:])
		q.items, q.head = q.items[:n], 0
	}
	q.items = append(q.items, item)
}

// Pop removes the oldest item, which must exist.
func (q *Queue[T]) Pop() T {
	var item T
	item, q.items[q.head] = q.items[q.head], item
	if q.head++; q.head == len(q.items) {
		if q.items, q.head = q.items[:0], 0; cap(q.items) > keptItems {
			q.items = nil
		}
	}
	return item
}
