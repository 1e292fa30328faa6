package clock

import (
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
)

// Beyond this, a millisecond more does not matter.
const punctualWithin = 50 * time.Millisecond

// An idle Go process sleeps in whole milliseconds, but runs the timers that are due
// whenever a descriptor wakes it. The alarm is such a descriptor, open while it is set.
var alarm struct {
	mu    sync.Mutex
	fd    int
	times []time.Duration // in order
}

// ResetPunctually is timer.Reset, less the millisecond by which a short timer can be late.
func ResetPunctually(timer *time.Timer, d time.Duration) {
	if timer.Reset(d); d > punctualWithin {
		return
	}
	alarm.mu.Lock()
	defer alarm.mu.Unlock()
	if len(alarm.times) == 0 {
		var err error
		if alarm.fd, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC); err != nil {
			return // the timer is only late
		}
		hosted.Mark(alarm.fd)
		go routineAlarm(os.NewFile(uintptr(alarm.fd), "alarm"))
	}
	at := Now() + d
	i, _ := slices.BinarySearch(alarm.times, at)
	if alarm.times = slices.Insert(alarm.times, i, at); i == 0 {
		setAlarm()
	}
}

// setAlarm needs the lock.
func setAlarm() {
	left := max(alarm.times[0]-Now(), 1)                                                                 // 0 would stop it
	_ = unix.TimerfdSettime(alarm.fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(left))}, nil) // cannot fail with these
}

func routineAlarm(file *os.File) {
	defer file.Close()
	for pending := true; pending; {
		_, err := file.Read(make([]byte, 8))
		alarm.mu.Lock()
		past, _ := slices.BinarySearch(alarm.times, Now())
		if err != nil {
			past = len(alarm.times)
		}
		alarm.times = alarm.times[past:]
		if pending = len(alarm.times) > 0; pending {
			setAlarm()
		}
		alarm.mu.Unlock()
	}
}
