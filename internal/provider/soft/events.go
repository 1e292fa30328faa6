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
	byOwner map[any]int // how many are queued
	wake    chan struct{}
}

func (e *eventQueue) init() { e.byOwner, e.wake = map[any]int{}, make(chan struct{}, 1) }

func (e *eventQueue) raise(kind provider.EventKind, owner any, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.queue) < maxEvents {
		e.queue = append(e.queue, provider.Event{Kind: kind, Owner: owner, Err: err})
		e.byOwner[owner]++
		spin.Signal(e.wake)
	}
}

func (e *eventQueue) take() (event provider.Event, ok bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.queue) == 0 {
		return event, false
	}
	event, e.queue[0] = e.queue[0], event
	if e.queue = e.queue[1:]; len(e.queue) > 0 {
		spin.Signal(e.wake)
	}
	if e.byOwner[event.Owner]--; e.byOwner[event.Owner] == 0 {
		delete(e.byOwner, event.Owner)
	}
	return event, true
}

// discard drops the events of an object that is being closed.
func (e *eventQueue) discard(owner any) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.byOwner[owner] > 0 {
		delete(e.byOwner, owner)
		e.queue = slices.DeleteFunc(e.queue, func(event provider.Event) bool { return event.Owner == owner })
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
