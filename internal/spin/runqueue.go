package spin

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
)

// A goroutine whose polls keep succeeding never parks, and Go would let it keep
// its processor for 10 ms at a time while others are ready to run. Calling
// Gosched just in case would wake an idle thread each time, so waiters ask first.

const (
	runQueueAge = 100 * time.Microsecond

	// Goroutines that each run this long are computing. Stepping aside for them
	// would cost a time slice per message, so waiters then take as long a turn.
	hogSlice = 2 * time.Millisecond
)

var runQueue = struct {
	length     atomic.Int64
	validUntil atomic.Int64
	restUntil  atomic.Int64 // no waiter steps aside before this

	mu     sync.Mutex
	sample []metrics.Sample
}{sample: []metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}}

// othersAreReady returns how many goroutines were lately waiting for a processor.
func othersAreReady(now time.Duration) int64 {
	q := &runQueue
	if int64(now) >= q.validUntil.Load() && q.mu.TryLock() {
		metrics.Read(q.sample)
		q.length.Store(int64(q.sample[0].Value.Uint64()))
		q.validUntil.Store(int64(now + runQueueAge))
		q.mu.Unlock()
	}
	if int64(now) < q.restUntil.Load() {
		return 0
	}
	return q.length.Load()
}

// Contended reports whether goroutines were lately waiting for a processor.
func Contended() bool {
	othersAreReady(clock.Now())
	return runQueue.length.Load() > 0
}

// stepAside lets so many ready goroutines run first, and returns the time after.
func stepAside(start time.Duration, ready int64) time.Duration {
	runtime.Gosched()
	now := clock.Now()
	if took := now - start; int64(took/hogSlice) >= ready {
		runQueue.restUntil.Store(int64(now + took))
	}
	return now
}
