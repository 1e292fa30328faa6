// Package rig sets up devices, queue pairs and guarded buffers for tests, through
// the public API alone. Whatever it makes is closed when the test ends, and a
// step that goes wrong ends the test.
package rig

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/weft-rdma/weft/verbs"
)

const (
	// Patience bounds waits that end at once unless something is broken.
	Patience = 60 * time.Second

	// Moment is how long a test watches for something that must not happen.
	Moment = 15 * time.Millisecond
)

// A Target is a way for two queue pairs to reach each other.
type Target struct {
	Name   string
	Device string       // as for verbs.Open
	Config verbs.Config // for both ends
	Alloc  bool         // buffers come from verbs.Alloc
	Listen string       // if set, queue pairs connect through package cm at this address

	Link string // what QP.Link must say
	Copy Copy   // how one-sided requests must travel
}

// A Copy is a path for one-sided requests, as verbs.Counters tell them apart.
type Copy int

// The paths.
const (
	ByLink Copy = iota
	ByMapping
	ByProcessVM
)

// TB is what testing.T and rapid.T have in common.
type TB interface {
	Helper()
	Cleanup(func())
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
}

// A T is a test on a target.
type T struct {
	TB
	Target Target

	ctx        context.Context
	cancel     context.CancelFunc
	inParallel bool // within Together
}

// New starts a test on target.
func New(tb TB, target Target) *T {
	t := &T{TB: tb, Target: target}
	t.ctx, t.cancel = context.WithTimeout(context.Background(), Patience)
	tb.Cleanup(t.cancel)
	return t
}

// OnEach runs test as a subtest for each target.
func OnEach(t *testing.T, targets []Target, test func(*T)) {
	for _, target := range targets {
		t.Run(target.Name, func(t *testing.T) { test(New(t, target)) })
	}
}

// Testing returns the test itself, which must not be a property's.
func (t *T) Testing() *testing.T { return t.TB.(*testing.T) }

// Run runs a subtest on the same target.
func (t *T) Run(name string, test func(*T)) {
	t.Testing().Run(name, func(sub *testing.T) { test(New(sub, t.Target)) })
}

// Context ends when the test's patience does.
func (t *T) Context() context.Context { return t.ctx }

// Briefly returns a context that ends in a [Moment].
func (t *T) Briefly() context.Context {
	ctx, cancel := context.WithTimeout(t.ctx, Moment)
	t.Cleanup(cancel)
	return ctx
}

// Together runs each function in a goroutine, and waits for all. Unlike those of
// package testing, t's methods may end any of them, which ends the others' waits.
func (t *T) Together(workers ...func()) {
	t.Helper()
	t.inParallel = true
	var group sync.WaitGroup
	for _, worker := range workers {
		group.Go(worker)
	}
	group.Wait()
	t.inParallel = false
	t.Want(!t.Failed(), "a goroutine failed")
}

// Want ends the test unless ok.
func (t *T) Want(ok bool, format string, args ...any) {
	if ok {
		return
	}
	t.Helper()
	if !t.inParallel {
		t.Fatalf(format, args...)
	}
	t.Errorf(format, args...)
	t.cancel()
	runtime.Goexit()
}

// Must ends the test on an error.
func (t *T) Must(err error) {
	if err != nil {
		t.Helper()
		t.Want(false, "%v", err)
	}
}

// WantError checks that err matches want, and its text each regular expression, in any case.
func (t *T) WantError(err, want error, mentions ...string) {
	t.Helper()
	t.Want(errors.Is(err, want), "got error <%v>, want <%v>", err, want)
	t.WantText(err, mentions...)
}

// WantText is WantError for an error of any kind.
func (t *T) WantText(err error, mentions ...string) {
	t.Helper()
	t.Want(err != nil, "got no error, want one that mentions %q", mentions)
	for _, mention := range mentions {
		t.Want(regexp.MustCompile("(?i)"+mention).MatchString(err.Error()), "the error %q does not mention %q", err, mention)
	}
}

// Eventually waits until something holds.
func (t *T) Eventually(what string, holds func() bool) {
	t.Helper()
	for ; !holds(); time.Sleep(200 * time.Microsecond) {
		t.Want(t.ctx.Err() == nil, "gave up waiting until %s", what)
	}
}

// Own closes an object when the test ends, unless the test has.
func (t *T) Own(closeIt func() error) {
	t.Cleanup(func() {
		if err := closeIt(); err != nil && !errors.Is(err, verbs.ErrClosed) {
			t.Errorf("cleaning up: %v", err)
		}
	})
}

// ErrOf keeps only the error of a call with two results.
func ErrOf[V any](_ V, err error) error { return err }

// QPN is a mention of a queue pair's number, in hexadecimal or decimal.
func QPN(number uint32) string { return fmt.Sprintf("%x|%[1]d", number) }
