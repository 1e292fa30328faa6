package watchdog

import (
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"
)

var errStalled = errors.New("stalled")

func TestEndsOnlyOnceProgressStops(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = 8 * time.Second
		ctx, w := Start(t.Context(), limit, errStalled)
		for range 10 {
			time.Sleep(limit - time.Millisecond)
			w.Progress()
		}
		last := time.Now()
		<-ctx.Done()
		if waited := time.Since(last); waited < limit || waited > limit+limit/checks || !errors.Is(context.Cause(ctx), errStalled) {
			t.Errorf("ended with %v, %v after the last progress", context.Cause(ctx), waited)
		}
	})
}

func TestStopGivesItsCause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, w := Start(t.Context(), time.Second, errStalled)
		w.Stop(io.EOF)
		time.Sleep(time.Minute)
		if cause := context.Cause(ctx); !errors.Is(cause, io.EOF) {
			t.Errorf("the cause is %v", cause)
		}
	})
}
