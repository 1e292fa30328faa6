package bridge

import (
	"encoding/binary"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/fifo"
	"github.com/weft-rdma/weft/internal/hosted"
)

// A Queue holds events behind a descriptor that a program can poll, which has a token
// for each. The shim takes a token with weft_await, and then has Go call Pop. If that
// finds nothing, the event was discarded meanwhile, and the shim waits again.
type Queue[T any] struct {
	fd int

	mu     sync.Mutex
	ring   node[T] // holds no event: the oldest is after it, and the newest before
	length int
	spare  *node[T] // so that a queue that keeps up does not allocate
	closed bool
}

type node[T any] struct {
	event      T
	backlog    *Backlog[T]
	prev, next *node[T]
}

// A Backlog is the events that one object has waiting, so that discarding them does not look at
// any other's. They are all in one queue, which guards it. The zero value is empty.
type Backlog[T any] struct{ nodes fifo.Queue[*node[T]] }

var oneToken = binary.NativeEndian.AppendUint64(nil, 1)

// NewQueue returns an empty queue, whose descriptor blocks until the program says otherwise.
func NewQueue[T any]() (*Queue[T], error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_SEMAPHORE)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	hosted.MarkShared(fd)
	q := &Queue[T]{fd: fd}
	q.ring.prev, q.ring.next = &q.ring, &q.ring
	return q, nil
}

// FD returns the descriptor.
func (q *Queue[T]) FD() int { return q.fd }

// Len returns how many events are waiting.
func (q *Queue[T]) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.length
}

// Push adds an event of the object that has the backlog, unless the queue is closed. It never blocks.
func (q *Queue[T]) Push(backlog *Backlog[T], event T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return
	}
	n := q.spare
	if q.spare = nil; n == nil {
		n = new(node[T])
	}
	*n = node[T]{event: event, backlog: backlog, prev: q.ring.prev, next: &q.ring}
	n.prev.next, n.next.prev = n, n
	q.length++
	backlog.nodes.Push(n)
	_, _ = unix.Write(q.fd, oneToken) // fails only if the program has closed it
}

// remove takes out a node that has left its backlog.
func (q *Queue[T]) remove(n *node[T]) (event T) {
	n.prev.next, n.next.prev = n.next, n.prev
	q.length--
	event, *n, q.spare = n.event, node[T]{}, n
	return event
}

func (q *Queue[T]) removeOldest() T { return q.remove(q.ring.next.backlog.nodes.Pop()) }

// Pop removes the oldest event. If taken is not nil, it is called before a Discard could miss the event.
func (q *Queue[T]) Pop(taken func(T)) (event T, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if ok = q.length > 0; ok {
		if event = q.removeOldest(); taken != nil {
			taken(event)
		}
	}
	return event, ok
}

// Discard removes a backlog's events, with their tokens, and returns them. If matches is not nil, it chooses among them.
func (q *Queue[T]) Discard(backlog *Backlog[T], matches func(T) bool) (discarded []T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for range backlog.nodes.Len() {
		if n := backlog.nodes.Pop(); matches == nil || matches(n.event) {
			discarded = append(discarded, q.remove(n))
			// A waiter may have the token already. Before Linux 5.8 this fails, and a spare one stays.
			_, _ = unix.Preadv2(q.fd, [][]byte{make([]byte, 8)}, -1, unix.RWF_NOWAIT)
		} else {
			backlog.nodes.Push(n)
		}
	}
	return discarded
}

// Close closes the descriptor, and returns the events that were waiting.
func (q *Queue[T]) Close() (dropped []T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.length > 0 {
		dropped = append(dropped, q.removeOldest())
	}
	if !q.closed {
		q.closed = true
		unix.Close(q.fd)
	}
	return dropped
}
