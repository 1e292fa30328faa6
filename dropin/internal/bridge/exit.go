package bridge

import (
	"slices"
	"sync"
	"time"
)

// A standard error that nobody reads delays the exit by this much.
const maxFlush = time.Second

var atExit struct {
	mu    sync.Mutex
	steps []func()
}

// OnExit has step run when the process calls exit or _exit, before those that were
// registered earlier. The program's other threads are still running then.
func OnExit(step func()) {
	atExit.mu.Lock()
	defer atExit.mu.Unlock()
	atExit.steps = append(atExit.steps, step)
}

// Exit runs the steps, once, and writes the log lines that are queued.
func Exit() {
	atExit.mu.Lock()
	defer atExit.mu.Unlock()
	for _, step := range slices.Backward(atExit.steps) {
		step()
	}
	atExit.steps = nil
	standardError.flush(maxFlush)
}
