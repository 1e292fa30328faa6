package iwarp

import (
	"errors"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
)

const (
	maxSilence        = 30 * time.Second
	checksPerPatience = 10
)

var errSilent = errors.New("the peer's host stopped answering; it is down or unreachable")

// A watchdog notices a host that vanishes while data is on its way there, when
// TCP sends no keepalives and would retransmit for a quarter of an hour.
type watchdog struct {
	patience time.Duration
	timer    *time.Timer
	running  bool
	owing    int // checks in a row at which the peer's kernel owed an answer
}

// expectAnswer follows each write. It needs mu.
func (l *Link) expectAnswer() {
	w := &l.out.watchdog
	if w.running {
		return
	}
	if w.timer == nil {
		w.timer = clock.StoppedTimer(l.checkSilence)
	}
	w.running = true
	w.timer.Reset(w.patience / checksPerPatience)
}

func (l *Link) checkSilence() {
	l.mu.Lock()
	defer l.mu.Unlock()
	w := &l.out.watchdog
	if w.running = false; l.out.closing {
		return
	}
	// Silence counts only while an answer is owed: a shut window is probed just once in two minutes.
	health := l.tcp.Health()
	silence, owed := health.Silence, health.Owed
	if w.owing++; !owed {
		w.owing = 0
	}
	if w.owing >= checksPerPatience && silence >= w.patience {
		l.cut(errSilent)
		l.settle()
	} else if n, err := l.tcp.Unacknowledged(); err == nil && n > 0 {
		l.expectAnswer()
	}
}
