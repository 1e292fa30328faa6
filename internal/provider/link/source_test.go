package link

import (
	"log/slog"
	"sync/atomic"
	"testing"
	"time"
)

// An idleInput never has a packet.
type idleInput struct {
	ready   bool
	watched atomic.Bool
	refused atomic.Bool
}

func (*idleInput) Drain(*Round) (found, buffered bool) { return false, false }

func (in *idleInput) Watch() bool {
	in.watched.Store(true)
	return true
}

func (in *idleInput) Unwatch() bool {
	in.watched.Store(!in.ready)
	in.refused.Store(!in.ready)
	return in.ready
}

func startSource(t *testing.T, in *idleInput) *Source {
	t.Helper()
	engine, err := NewEngine(slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	s := engine.NewSource(in, false)
	t.Cleanup(engine.Close)
	t.Cleanup(s.Close)
	s.Serve()
	return s
}

func repeatUntil(t *testing.T, what string, step func(), done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); step() {
		if time.Now().After(deadline) {
			t.Fatalf("it never happened that %s", what)
		}
	}
}

var callers = map[string]func(*Source){
	"polling": func(s *Source) { s.Poll(new(Round)) },
	"posting": (*Source).Visit,
}

func TestCallersClaimAnIdleSourceOnlyWhileTheyCome(t *testing.T) {
	for name, call := range callers {
		t.Run(name, func(t *testing.T) {
			in := &idleInput{ready: true}
			s := startSource(t, in)
			for range 3 {
				repeatUntil(t, "the source was claimed", func() { call(s) }, func() bool { return !in.watched.Load() })
				repeatUntil(t, "the engine took it back", func() { time.Sleep(time.Millisecond) }, in.watched.Load)
			}
		})
	}
}

func TestSourceThatIsNotReadyIsNotClaimed(t *testing.T) {
	for name, call := range callers {
		t.Run(name, func(t *testing.T) {
			in := new(idleInput)
			s := startSource(t, in)
			repeatUntil(t, "a claim was tried", func() { call(s) }, in.refused.Load)
			if s.claimed.Load() {
				t.Error("the source counts as claimed")
			}
		})
	}
}
