// Package watchdog ends a context when work stops making progress. Reporting
// progress costs no timer and no allocation, so it suits a loop that is being timed.
package watchdog

import (
	"context"
	"sync/atomic"
	"time"
)

// checks is how many times within its limit a watchdog looks. It counts these and
// not the clock, so that a process that was itself stopped blames nobody.
const checks = 8

// A Watchdog watches one piece of work.
type Watchdog struct {
	progressed atomic.Bool
	cancel     context.CancelCauseFunc
}

// Start returns a context that ends with the cause stalled, a little after limit
// has passed with no call of Progress. The caller must call Stop.
func Start(ctx context.Context, limit time.Duration, stalled error) (context.Context, *Watchdog) {
	w := new(Watchdog)
	ctx, w.cancel = context.WithCancelCause(ctx)
	go func() {
		ticker := time.NewTicker(max(limit/checks, time.Millisecond))
		defer ticker.Stop()
		for idle := 0; idle < checks; {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
			}
			if idle++; w.progressed.Swap(false) {
				idle = 0
			}
		}
		w.cancel(stalled)
	}()
	return ctx, w
}

// Progress starts the limit afresh.
func (w *Watchdog) Progress() {
	if !w.progressed.Load() {
		w.progressed.Store(true)
	}
}

// Stop ends the context with the given cause, unless it has ended.
func (w *Watchdog) Stop(cause error) { w.cancel(cause) }
