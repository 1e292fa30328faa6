package spin

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
)

const (
	// A contender tries this often, this far apart, and then bars newcomers. Trying
	// faster would pass the lock and its data between cores on every call.
	contenderTries = 4
	contenderPause = time.Microsecond

	wakeBackstop = time.Millisecond
)

// A Mutex is a lock that costs one locked instruction where sync.Mutex costs two,
// which is a fifth of the time of a small message. The zero value is unlocked.
//
// Unlock has no fence, so in theory it can miss a contender that is just going to
// sleep. The contender keeps trying for far longer than a store takes to show,
// and then sleeps for a bounded time, so a miss can only be a delay.
type Mutex struct {
	held   uint32
	wanted atomic.Bool // a contender has waited long enough

	contenders sync.Mutex // lets one at a time compete for held
	wake       chan struct{}
	backstop   *time.Timer
}

// Lock waits for the lock.
func (m *Mutex) Lock() {
	if m.wanted.Load() || !atomic.CompareAndSwapUint32(&m.held, 0, 1) {
		m.contend()
	}
}

// TryLock takes the lock if it is free and nobody is waiting for it.
func (m *Mutex) TryLock() bool {
	return !m.wanted.Load() && atomic.LoadUint32(&m.held) == 0 && atomic.CompareAndSwapUint32(&m.held, 0, 1)
}

// Unlock releases the lock.
func (m *Mutex) Unlock() {
	storeRelease(&m.held, 0)
	if m.wanted.Load() {
		m.wakeContender()
	}
}

//go:noinline
func (m *Mutex) wakeContender() { Signal(m.wake) }

func (m *Mutex) contend() {
	m.contenders.Lock()
	defer m.contenders.Unlock()
	if m.try(contenderTries) {
		return
	}
	if m.wake == nil {
		m.wake, m.backstop = make(chan struct{}, 1), time.NewTimer(wakeBackstop)
	}
	m.wanted.Store(true)
	for !m.try(2) {
		m.backstop.Reset(wakeBackstop)
		select {
		case <-m.wake:
		case <-m.backstop.C:
		}
	}
	m.backstop.Stop()
	m.wanted.Store(false)
}

func (m *Mutex) try(times int) bool {
	for ; atomic.LoadUint32(&m.held) != 0 || !atomic.CompareAndSwapUint32(&m.held, 0, 1); Pause(contenderPause) {
		if times--; times == 0 {
			return false
		}
	}
	return true
}

// Pause burns d of CPU time, for waits far shorter than a timer can manage.
func Pause(d time.Duration) {
	for end := clock.Now() + d; clock.Now() < end; {
		continue
	}
}
