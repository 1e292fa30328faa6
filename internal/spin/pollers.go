package spin

import (
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/hosted"
)

// Pollers count as several for this long after one thread has followed another.
const severalFor = time.Second

// Pollers are the callers that poll one queue without end. The zero value is ready.
type Pollers struct {
	thread       atomic.Int32 // the last to come here
	severalUntil atomic.Int64
}

// Yield is [Yield], unless a C program polls from several threads. Those tend to take
// turns under a spin lock, as in UCX, and would spin while its holder stood aside.
func (p *Pollers) Yield(timers bool) {
	if !hosted.Active() || !p.several(int32(syscall.Gettid()), clock.Now()) {
		Yield(timers)
	}
}

func (p *Pollers) several(thread int32, now time.Duration) bool {
	if last := p.thread.Swap(thread); last != thread && last != 0 {
		p.severalUntil.Store(int64(now + severalFor))
	}
	return int64(now) < p.severalUntil.Load()
}
