package socket

import (
	"sync"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/rds"
)

// A program is taken not to poll after so many receives in a row that may block or that find nothing.
const maxUnpolled = 256

// steering keeps the descriptor's readiness true. For POLLIN that takes system calls at both
// ends for most datagrams, so it stops while the program waits in recv instead, and the shim
// starts it again when the descriptor is next given to poll, select or epoll.
type steering struct {
	steerMu    sync.Mutex // guards descriptor; taken before the Conn's locks
	descriptor descriptor

	full     atomic.Int32 // destinations
	unpolled atomic.Int32
	stale    chan struct{}
	isClosed atomic.Bool
}

// congestion is the congestion monitor. Its masks are of port groups.
type congestion struct {
	refused atomic.Uint64 // since they last cleared
	cleared atomic.Uint64 // and the program has not been told
	hint    atomic.Bool   // without the monitor, a port that clears makes the socket poll as readable
}

// Steer brings the descriptor up to date, and keeps it so.
func (s *Socket) Steer() {
	s.shared.Unsteered.Store(false)
	if b := s.bound.Load(); b != nil {
		b.steer()
	}
}

func (b *binding) steer() { b.steerFrom(func(*descriptor) {}) }

// steerFrom first makes the descriptor show what the program has just been told, which may be
// untrue by now. An edge-triggered epoll needs to see it change.
func (b *binding) steerFrom(told func(*descriptor)) {
	b.steerMu.Lock()
	defer b.steerMu.Unlock()
	if b.isClosed.Load() {
		return
	}
	told(&b.descriptor)
	b.descriptor.setWritable(b.full.Load() == 0)
	if b.shared.Unsteered.Load() {
		return
	}
	readable := b.hasNotice() || b.hint.Load() || b.hook.Ready()
	if b.descriptor.setReadable(readable); !readable {
		b.hook.Rest()
	}
}

func (b *binding) hasNotice() bool { return b.hook.HasCompletions() || b.cleared.Load() != 0 }

// unsteer gives way to a poll that is under way. The shim counts that before it looks at Unsteered.
func (b *binding) unsteer() {
	if b.shared.Unsteered.Load() || b.shared.Pollers.Load() > 0 {
		return
	}
	b.unpolled.Store(0)
	if b.shared.Unsteered.Store(true); b.shared.Pollers.Load() > 0 {
		b.shared.Unsteered.Store(false)
		b.steer()
	}
}

func (b *binding) afterReceive(found, blocking bool) {
	if b.shared.Unsteered.Load() {
		return
	}
	if found && !blocking {
		b.unpolled.Store(0)
	} else if b.unpolled.Add(1) >= maxUnpolled {
		b.unsteer()
	}
	if found {
		b.steer()
	} else {
		b.steerFrom(func(d *descriptor) { d.setReadable(false) })
	}
}

// keepSteering acts on events, which come with locks held that steer needs.
func (b *binding) keepSteering() {
	for {
		select {
		case <-b.stale:
			b.steer()
		case <-b.ctx.Done():
			return
		}
	}
}

func (b *binding) stopSteering() {
	b.isClosed.Store(true)
	b.cancel()
	b.steerMu.Lock()
	defer b.steerMu.Unlock()
	b.shared.Twin.Store(0)
	b.descriptor.close()
}

// Arrived implements [rdshook.Events].
func (b *binding) Arrived() {
	if b.shared.Readers.signal(); !b.shared.Unsteered.Load() {
		spin.Signal(b.stale)
	}
}

// Completed implements [rdshook.Events].
func (b *binding) Completed() { b.Arrived() }

// Filled implements [rdshook.Events].
func (b *binding) Filled() { b.full.Add(1) }

// Drained implements [rdshook.Events].
func (b *binding) Drained() {
	b.full.Add(-1)
	b.shared.Writers.signal()
	spin.Signal(b.stale)
}

// Cleared implements [rdshook.Events].
func (b *binding) Cleared(port uint16) {
	b.shared.Writers.signal()
	group := rds.PortGroup(port)
	if b.refused.And(^group)&group == 0 {
		return
	}
	if b.shared.options.monitor.Load() {
		b.cleared.Or(group)
	} else {
		b.hint.Store(true)
	}
	b.Arrived()
}

// dropHint reports whether there was one.
func (c *congestion) dropHint() bool { return c.hint.Load() && c.hint.Swap(false) }
