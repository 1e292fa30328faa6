package soft

import (
	"context"
	"slices"
	"sync"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/spin"
)

// Most programs never read their events. Beyond so many, new ones are dropped.
const maxEvents = 4 * maxQP

type eventQueue struct {
	mu      sync.Mutex
	queue   []provider.Event
	byOwner map[any]int // how many are queued, for each object that is open
	stale   int         // how many are queued for the others
	wake    chan struct{}
}

func (e *eventQueue) init() { e.byOwner, e.wake = map[any]int{}, make(chan struct{}, 1) }

func (e *eventQueue) raise(kind provider.EventKind, owner any, err error) {
	e.add(provider.Event{Kind: kind, Owner: owner, Err: err})
}

func (e *eventQueue) add(event provider.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.queue)-e.stale < maxEvents {
		e.queue = append(e.queue, event)
		e.byOwner[event.Owner]++
		spin.Signal(e.wake)
	}
}

func (e *eventQueue) isStale(event provider.Event) bool { return e.byOwner[event.Owner] == 0 }

func (e *eventQueue) take() (provider.Event, bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for len(e.queue) > 0 {
		event := e.queue[0]
		e.queue[0], e.queue = provider.Event{}, e.queue[1:]
		if e.isStale(event) {
			e.stale--
			continue
		}
		if e.byOwner[event.Owner]--; e.isStale(event) {
			delete(e.byOwner, event.Owner)
		}
		if len(e.queue) > 0 {
			spin.Signal(e.wake)
		}
		return event, true
	}
	return provider.Event{}, false
}

// discard drops the events of an object that is being closed.
func (e *eventQueue) discard(owner any) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stale += e.byOwner[owner]
	if delete(e.byOwner, owner); 2*e.stale > len(e.queue) {
		e.queue, e.stale = slices.DeleteFunc(e.queue, e.isStale), 0
	}
}

func (d *device) NextEvent(ctx context.Context) (provider.Event, error) {
	for {
		if event, ok := d.events.take(); ok {
			return event, nil
		}
		select {
		case <-d.events.wake:
		case <-d.life.Done():
			return provider.Event{}, errClosed("device")
		case <-ctx.Done():
			return provider.Event{}, ctx.Err()
		}
	}
}
