package rds

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/rdshook"
	"github.com/weft-rdma/weft/rds/internal/flow"
)

// maxDestinations bounds a socket's flows, and the reports that it keeps apart.
const maxDestinations = 1 << 16

var (
	errCanceled       = errors.New("the sender cancelled them")
	errTooManyReports = errors.New("too many destinations have failed to list them all")
)

// A flowTable holds a socket's flows, and the reports of those that have failed
// until a caller is told.
type flowTable struct {
	recent [256]atomic.Pointer[flow.Flow] // spares most writes the lock and the map

	mu      sync.RWMutex // taken after any flow's lock
	byDst   map[netip.AddrPort]*flow.Flow
	reports map[netip.AddrPort]*flow.Report
	monitor
	completions completionQueue
	givingUp    atomic.Bool // the socket is closing, and will wait no longer

	events rdshook.Events // nil unless the socket is the drop-in's

	dropUnbound bool // see [flow.Params]
}

func (t *flowTable) init() {
	t.completions.arrived = make(chan struct{}, 1)
	t.byDst, t.reports = map[netip.AddrPort]*flow.Flow{}, map[netip.AddrPort]*flow.Report{}
}

// cached returns a flow to dst, which may have ended, or nil.
func (t *flowTable) cached(dst netip.AddrPort) *flow.Flow {
	if f := t.recent[cacheSlot(dst)].Load(); f != nil && f.Dst == dst {
		return f
	}
	return nil
}

// find returns the flow to dst, or nil.
func (t *flowTable) find(dst netip.AddrPort) *flow.Flow {
	t.mu.RLock()
	defer t.mu.RUnlock()
	f := t.byDst[dst]
	if f != nil {
		t.recent[cacheSlot(dst)].Store(f)
	}
	return f
}

// add needs f's lock, so that f cannot end unnoticed.
func (t *flowTable) add(f *flow.Flow) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !f.HasEnded() {
		t.byDst[f.Dst] = f
	}
}

func (t *flowTable) all() []*flow.Flow {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.Collect(maps.Values(t.byDst))
}

func (t *flowTable) isFull() bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return len(t.byDst) >= maxDestinations
}

// FlowEnded implements [flow.Owner].
func (t *flowTable) FlowEnded(f *flow.Flow, r *flow.Report) {
	sentByEndedFlows.Add(f.Accepted)
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byDst, f.Dst)
	t.recent[cacheSlot(f.Dst)].CompareAndSwap(f, nil)
	switch {
	case !isOwed(r):
	case t.events != nil:
		t.events.Failed(deliveryError(r))
	case len(t.reports) < maxDestinations:
		t.reports[f.Dst] = r
	default:
		// A server whose clients come and go, and which never flushes, would
		// collect reports without end. The rest add up under the zero address.
		sum := t.reports[netip.AddrPort{}]
		if sum == nil {
			sum = &flow.Report{Cause: errTooManyReports}
			t.reports[netip.AddrPort{}] = sum
		}
		sum.NotDelivered += r.NotDelivered
		sum.InDoubt += r.InDoubt
	}
}

// takeReport returns the error that is owed for dst, or nil.
func (t *flowTable) takeReport(dst netip.AddrPort) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.reports[dst]
	if r == nil {
		return nil
	}
	delete(t.reports, dst)
	return deliveryError(r)
}

// isOwed reports whether the program has yet to learn what r says.
func isOwed(r *flow.Report) bool { return r != nil && !errors.Is(r.Cause, errCanceled) }

// witness returns the error, if any, for a write that was waiting when its flow ended with r.
func (t *flowTable) witness(r *flow.Report) error {
	if !isOwed(r) {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.reports[r.Dst] == r {
		delete(t.reports, r.Dst)
	}
	return deliveryError(r)
}

// takeReports returns all the errors that are owed, and those for witnessed even
// if another caller has taken them: a Flush that saw its flow fail must say so.
func (t *flowTable) takeReports(witnessed []*flow.Report) []error {
	t.mu.Lock()
	reports := slices.Collect(maps.Values(t.reports))
	for _, r := range witnessed {
		if t.reports[r.Dst] != r && t.events == nil {
			reports = append(reports, r)
		}
	}
	clear(t.reports)
	t.mu.Unlock()
	slices.SortFunc(reports, func(a, b *flow.Report) int { return a.Dst.Compare(b.Dst) })
	errs := make([]error, len(reports))
	for i, r := range reports {
		errs[i] = deliveryError(r)
	}
	return append(errs, t.completions.takeFailures()...)
}
