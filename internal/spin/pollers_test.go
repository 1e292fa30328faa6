package spin

import (
	"testing"
	"time"
)

func TestPollersAreSeveralForAWhileAfterAChangeOfThread(t *testing.T) {
	var p Pollers
	for _, step := range []struct {
		why    string
		thread int32
		now    time.Duration
		want   bool
	}{
		{"the first thread", 7, 1, false},
		{"the same again", 7, 2, false},
		{"another", 8, 3, true},
		{"the first may still be waiting", 8, severalFor, true},
		{"it has not come back", 8, severalFor + 3, false},
	} {
		if got := p.several(step.thread, step.now); got != step.want {
			t.Errorf("%s: several is %v, want %v", step.why, got, step.want)
		}
	}
}
