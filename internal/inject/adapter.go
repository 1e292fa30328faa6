package inject

import (
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
)

// Never is a time on [clock.Now] that does not come.
const Never time.Duration = math.MaxInt64

// An Adapter is the hardware that faults strike: one port, and queue pairs in the
// order of their making. Several opened devices may share it.
type Adapter struct {
	spec Spec

	mu       sync.Mutex // taken last
	streams  uint64
	requests uint64
	upAt     time.Duration // when the outage ends; 0 until it starts
	watchers map[PortWatcher]struct{}
}

// A PortWatcher hears that the port has gone down, and then that it is up, on a goroutine that holds no lock.
type PortWatcher interface{ PortChanged(up bool) }

// NewAdapter returns an adapter for a spec that has been checked.
func NewAdapter(spec Spec) *Adapter {
	return &Adapter{spec: spec, watchers: map[PortWatcher]struct{}{}}
}

var process struct {
	sync.Mutex
	adapter *Adapter
}

// ProcessAdapter returns the same adapter for as long as it is asked for the same spec.
// Libraries open a device many times over, and all those must see one port.
func ProcessAdapter(spec Spec) *Adapter {
	process.Lock()
	defer process.Unlock()
	if process.adapter == nil || process.adapter.spec != spec {
		process.adapter = NewAdapter(spec)
	}
	return process.adapter
}

// Watch tells w of the port's changes, until [Adapter.Unwatch]. One call may still follow that.
func (a *Adapter) Watch(w PortWatcher) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.watchers[w] = struct{}{}
}

// Unwatch ends [Adapter.Watch].
func (a *Adapter) Unwatch(w PortWatcher) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.watchers, w)
}

// PortDown reports whether the port is down now.
func (a *Adapter) PortDown() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.upAt != 0 && clock.Now() < a.upAt
}

// countRequest returns the time from which the port can carry a request that is posted now.
func (a *Adapter) countRequest(now time.Duration) time.Duration {
	if a.spec.PortDownAfter == 0 {
		return now
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.requests++; a.requests > a.spec.PortDownAfter && a.upAt == 0 {
		if a.upAt = Never; a.spec.PortUpAfter != 0 {
			a.upAt = now + a.spec.PortUpAfter
		}
		go a.announceOutage(a.upAt)
	}
	return max(now, a.upAt)
}

func (a *Adapter) announceOutage(upAt time.Duration) {
	if a.announce(false); upAt != Never {
		time.AfterFunc(upAt-clock.Now(), func() { a.announce(true) })
	}
}

func (a *Adapter) announce(up bool) {
	a.mu.Lock()
	watchers := slices.Collect(maps.Keys(a.watchers))
	a.mu.Unlock()
	for _, w := range watchers {
		w.PortChanged(up)
	}
}
