package link

import (
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/spin"
)

const (
	// A source is attended once it has had HeavyLoad twice over within this time.
	loadWindow = 200 * time.Microsecond

	// The attendant may have the only processor, so it does the engine's work too, this often.
	pollsPerHelp = 32
)

// HeavyLoad is the [Round.Load] of so many bytes, or of a request whose sender waits for the answer.
const HeavyLoad = 16 << 10

// An attendant polls in place of a program that does not, while a peer keeps a source
// busy with work that gives no completions. That spares a wake-up for each Read or
// each piece of a large Write. It stops when polling stops paying, as a caller would.
type attendant struct {
	sources  [4]atomic.Pointer[Source]
	waitTill atomic.Int64 // on a peer's word that work is coming
	wake     chan struct{}
}

// take reports whether there was room for the source.
func (a *attendant) take(s *Source, patience time.Duration) bool {
	for i := range a.sources {
		if slot := &a.sources[i]; slot.Load() == s || slot.CompareAndSwap(nil, s) {
			a.waitTill.Store(int64(clock.Now() + patience))
			spin.Signal(a.wake)
			return true
		}
	}
	return false
}

// leave hands a source back. If take comes between its two steps, the claim just ends early.
func (a *attendant) leave(slot int) {
	if s := a.sources[slot].Swap(nil); s != nil {
		s.Release()
	}
}

func (e *Engine) routineAttend() {
	a := &e.attendant
	var waiter spin.Waiter
	var polls, attended int
	poll := func() (found bool) {
		attended = 0
		for i := range a.sources {
			if s := a.sources[i].Load(); s != nil {
				var r Round
				if s.Poll(&r) {
					found = true
					a.waitTill.Store(0)
				}
				if attended++; r.Completed { // whoever waits for that needs the processor
					a.leave(i)
				}
			}
		}
		if polls++; polls%pollsPerHelp == 0 {
			e.Help()
		}
		return found || attended == 0
	}
	for {
		select {
		case <-e.quit:
			return
		case <-a.wake:
		}
		for attended = 1; attended > 0; {
			switch {
			case poll():
			case int64(clock.Now()) < a.waitTill.Load():
				spin.Yield(false)
			case !waiter.WaitUnlocked(poll):
				for i := range a.sources {
					a.leave(i)
				}
			}
		}
	}
}
