package clock

import (
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestPunctualTimersFireAndLeaveNothing(t *testing.T) {
	defer goleak.VerifyNone(t)
	const timers = 200
	early := make(chan time.Duration, timers)
	for i := range timers {
		d := time.Duration(i*37%timers) * 10 * time.Microsecond
		due := Now() + d
		ResetPunctually(StoppedTimer(func() { early <- due - Now() }), d)
	}
	for range timers {
		if by := <-early; by > 0 {
			t.Errorf("a timer fired %v early", by)
		}
	}
}
