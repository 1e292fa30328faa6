package socket

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
)

// ErrWait means that the call must sleep as its [Wait] says, and then be made again.
const ErrWait = unix.ERESTART

// A Wait tells the shim to sleep while a [Wake] holds Ticket.
type Wait struct {
	Timeout time.Duration // for the whole call; 0 for none
	Ticket  uint32
}

// A Wake is a futex. It is odd while somebody may be asleep on it, so a signal costs a system call only then.
type Wake struct{ word atomic.Uint32 }

// ticket is taken before the last look at what the caller waits for.
func (w *Wake) ticket() uint32 { return w.word.Or(1) | 1 }

func (w *Wake) signal() {
	if old := w.word.Load(); old&1 != 0 && w.word.CompareAndSwap(old, old+1) {
		bridge.WakeAll(&w.word)
	}
}
