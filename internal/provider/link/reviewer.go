package link

import (
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/hosted"
	"github.com/weft-rdma/weft/internal/poller"
)

const (
	// Claims are reviewed at least this often, so a source that callers have left waits for at most twice this.
	reviewEvery = time.Millisecond

	// A busy caller does the review itself once it is this close, and looks at the clock once in so many finds.
	reviewEarly   = 300 * time.Microsecond
	findsPerClock = 16
)

// A reviewer ends the claims that callers no longer use. Its timer is the kernel's, which
// can be put off without waking anybody. One of Go's would take the processor from a
// caller that is pinned to it three times each millisecond, for a tenth of its time.
type reviewer struct {
	dueAt atomic.Int64

	mu     sync.Mutex // taken last
	timer  int        // -1 once stopped
	claims map[*Source]struct{}
	armed  bool

	reviewing sync.Mutex // taken first
	reviewed  []*Source
}

func (v *reviewer) start(readable *poller.Poller) (err error) {
	v.claims = map[*Source]struct{}{}
	if v.timer, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC); err != nil {
		return os.NewSyscallError("timerfd_create", err)
	}
	hosted.Mark(v.timer)
	if err = readable.Watch(v.timer, v.reviewIfDue); err != nil {
		v.stop(readable)
	}
	return err
}

func (v *reviewer) stop(readable *poller.Poller) {
	v.mu.Lock()
	defer v.mu.Unlock()
	readable.Ignore(v.timer)
	unix.Close(v.timer)
	v.timer = -1
}

// set runs the timer just if there are claims, and clears an expiry. It needs mu.
func (v *reviewer) set() {
	var next unix.ItimerSpec
	if v.armed = len(v.claims) > 0; v.armed {
		next.Value = unix.NsecToTimespec(int64(reviewEvery))
	}
	v.dueAt.Store(int64(clock.Now() + reviewEvery))
	_, _, _ = unix.RawSyscall6(unix.SYS_TIMERFD_SETTIME, uintptr(v.timer), 0, uintptr(unsafe.Pointer(&next)), 0, 0, 0) // fails only once stopped
}

func (v *reviewer) add(s *Source) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.claims[s] = struct{}{}; !v.armed {
		v.set()
	}
}

func (v *reviewer) forget(s *Source) {
	v.mu.Lock()
	defer v.mu.Unlock()
	delete(v.claims, s)
}

func (v *reviewer) isDue() bool { return int64(clock.Now()+reviewEarly) >= v.dueAt.Load() }

// reviewIfDue is for a caller that holds no lock.
func (v *reviewer) reviewIfDue() {
	if !v.isDue() {
		return
	}
	v.reviewing.Lock()
	defer v.reviewing.Unlock()
	if !v.isDue() {
		return
	}
	v.mu.Lock()
	for s := range v.claims {
		v.reviewed = append(v.reviewed, s)
	}
	v.mu.Unlock()
	for _, s := range v.reviewed {
		s.review()
	}
	clear(v.reviewed)
	v.reviewed = v.reviewed[:0]
	v.mu.Lock()
	defer v.mu.Unlock()
	v.set()
}
