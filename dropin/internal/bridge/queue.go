package bridge

import (
	"encoding/binary"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/fifo"
)

// A Queue holds events behind a descriptor that a program can poll, which has a token
// for each. The shim takes a token with weft_await, and then has Go call Pop. If that
// finds nothing, the event was discarded meanwhile, and the shim waits again.
type Queue[T any] struct {
	fd int

	mu     sync.Mutex
	events fifo.Queue[T]
	closed bool
}

// NewQueue returns an empty queue, whose descriptor blocks until the program says otherwise.
func NewQueue[T any]() (*Queue[T], error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_SEMAPHORE)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	return &Queue[T]{fd: fd}, nil
}

// FD returns the descriptor.
func (q *Queue[T]) FD() int { return q.fd }

// Len returns how many events are waiting.
func (q *Queue[T]) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.events.Len()
}

// Push adds an event, unless the queue is closed. It never blocks.
func (q *Queue[T]) Push(event T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.closed {
		q.events.Push(event)
		var token [8]byte
		binary.NativeEndian.PutUint64(token[:], 1)
		_, _ = unix.Write(q.fd, token[:]) // fails only if the program has closed it
	}
}

// Pop removes the oldest event. If taken is not nil, it is called before a Discard could miss the event.
func (q *Queue[T]) Pop(taken func(T)) (event T, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if ok = q.events.Len() > 0; ok {
		if event = q.events.Pop(); taken != nil {
			taken(event)
		}
	}
	return event, ok
}

// Discard removes the events that match, with their tokens, and returns them.
func (q *Queue[T]) Discard(matches func(T) bool) (discarded []T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for range q.events.Len() {
		if event := q.events.Pop(); matches(event) {
			discarded = append(discarded, event)
			// A waiter may have the token already. Before Linux 5.8 this fails, and a spare one stays.
			_, _ = unix.Preadv2(q.fd, [][]byte{make([]byte, 8)}, -1, unix.RWF_NOWAIT)
		} else {
			q.events.Push(event)
		}
	}
	return discarded
}

// Close drops the events and closes the descriptor.
func (q *Queue[T]) Close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.closed {
		q.closed, q.events = true, fifo.Queue[T]{}
		unix.Close(q.fd)
	}
}
