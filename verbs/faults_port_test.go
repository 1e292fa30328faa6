package verbs_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"regexp"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

func wantPortEvent(t *rig.T, h *rig.Host, kind verbs.EventKind) {
	t.Helper()
	event, err := h.Device.NextEvent(t.Context())
	t.Want(err == nil && event.Kind == kind && event.Port == 1, "got event %+v and error %v, want %q on port 1", event, err, kind)
}

func wantPort(t *rig.T, h *rig.Host, want verbs.PortState) {
	t.Helper()
	got := h.Port().State
	t.Want(got == want, "the port is %v, want %v", got, want)
}

func TestFaultRCSurvivesAShortOutage(t *testing.T) {
	rig.OnEach(t, allTargets, func(t *rig.T) {
		a, b := faultyPair(t, verbs.RC, "port-down=1,port-up=60ms")
		ours, theirs := a.Buffer(16), b.Buffer(16)
		a.Reaches(b)
		wantPort(t, a.Host, verbs.PortActive)
		start := time.Now()
		a.Post(theirs.Request(verbs.OpWrite, 0, ours.Part(0, 8)))
		wantPortEvent(t, a.Host, verbs.EventPortError)
		t.Together(
			func() { a.Sent(0); wantAtLeast(t, 60*time.Millisecond, start) },
			func() {
				b.Do(ours.Request(verbs.OpWrite, 8, theirs.Part(8, 8)))
				wantAtLeast(t, 60*time.Millisecond, start)
			},
		)
		wantPortEvent(t, a.Host, verbs.EventPortActive)
		wantPort(t, a.Host, verbs.PortActive)
		t.Want(bytes.Equal(ours.Bytes(), theirs.Bytes()), "a Write was lost")
		a.Reaches(b)
		b.Reaches(a)
	})
}

func TestFaultRCFailsInALongOutage(t *testing.T) {
	rig.OnEach(t, allTargets, func(t *rig.T) {
		a, b := faultyPair(t, verbs.RC, "port-down=1")
		idle, caller := a.End(verbs.QPConfig{}), b.End(verbs.QPConfig{})
		t.Connect(idle, caller)
		tuneRunning(t, a, shortRetries)
		tuneRunning(t, caller, shortRetries)
		source, target := caller.Buffer(8), idle.Buffer(16)
		caller.Do(target.Request(verbs.OpWrite, 0, source.All()))
		a.Reaches(b)

		start := time.Now()
		a.Fails(verbs.SendWR{}, verbs.StatusRetryExceeded, "port is down", "injected")
		wantAtLeast(t, shortBudget, start)
		wantPortEvent(t, a.Host, verbs.EventPortError)
		wantPort(t, a.Host, verbs.PortDown)
		wantPort(t, b.Host, verbs.PortActive)
		idle.WantState(verbs.StateRTS)

		start = time.Now()
		caller.Fails(target.Request(verbs.OpWrite, 8, source.All()), verbs.StatusRetryExceeded, "its port is down", "injected")
		wantAtLeast(t, shortBudget, start)
		target.Expect(0, source.Bytes())
	})
}

func TestFaultOutageDropsUnreliableMessagesBothWays(t *testing.T) {
	onEachUnreliable(t, func(t *rig.T, typ verbs.QPType) {
		a, b := faultyPair(t, typ, "port-down=1")
		a.Reaches(b)
		a.Recv(0, a.Buffer(64).All())
		b.Recv(0, b.Buffer(64).All())
		a.Do(a.SendTo(b, nil))
		b.Do(b.SendTo(a, nil))
		t.Eventually("the message is dropped", func() bool { return a.Device.Counters().Dropped == 1 })
		t.Quiet(a.RecvCQ)
		t.Quiet(b.RecvCQ)
	})
}

func TestFaultUnreliableMessagesFlowAfterAnOutage(t *testing.T) {
	onEachUnreliable(t, func(t *rig.T, typ verbs.QPType) {
		a, b := faultyPair(t, typ, "port-down=1,port-up=5ms")
		in, send := newInbox(t, b, 3), a.SendTo(b, nil)
		a.Do(numbered(send, 0))
		a.Do(numbered(send, 1))
		wantPortEvent(t, a.Host, verbs.EventPortError)
		wantPortEvent(t, a.Host, verbs.EventPortActive)
		a.Do(numbered(send, 2))
		in.want(0)
		in.want(2)
		b.Reaches(a)
	})
}

func TestFaultsOfTheEnvironmentShareOnePort(tt *testing.T) {
	// The process remembers the port of a spec, and this test may run again.
	tt.Setenv("WEFT_FAULT", fmt.Sprintf("seed=%d,port-down=1", rand.Uint64()))
	t := rig.New(tt, rig.SharedMemory)
	bystander, apart := t.Host(), faultyHost(t, "seed=1")
	a, b := t.RC()
	a.Reaches(b)
	b.Post(verbs.SendWR{})
	for _, h := range []*rig.Host{a.Host, b.Host, bystander} {
		wantPortEvent(t, h, verbs.EventPortError)
		wantPort(t, h, verbs.PortDown)
	}
	wantPort(t, t.Host(), verbs.PortDown)
	wantPort(t, apart, verbs.PortActive)
}

func TestBadFaultsAreRefused(tt *testing.T) {
	t := rig.New(tt, rig.SharedMemory)
	t.WantError(rig.ErrOf(verbs.ParseFaults("lose=1%")), syscall.EINVAL, `"lose"`, "loss")
	t.WantError(rig.ErrOf(verbs.Config{Faults: verbs.Faults{LossPercent: 200}}.Open("")), syscall.EINVAL, "Config.Faults", "200%")
	tt.Setenv("WEFT_FAULT", "delay=2")
	t.WantError(rig.ErrOf(verbs.Open("")), syscall.EINVAL, "WEFT_FAULT", "unit")
}

type logLines chan string

func (l logLines) Write(line []byte) (int, error) {
	l <- string(line)
	return len(line), nil
}

func TestEachFaultIsLogged(tt *testing.T) {
	pattern := regexp.MustCompile(`level=INFO msg="fault injected" fault=(\S+)`)
	for _, test := range []struct {
		spec string
		typ  verbs.QPType
		want []string
	}{
		{"delay=1us", verbs.RC, []string{"delay", "delay"}},
		{"loss=100%", verbs.UD, []string{"loss", "loss"}},
		{"rnr=100%", verbs.RC, []string{"rnr", "rnr"}},
		{"qp-error=1", verbs.RC, []string{"qp-error"}},
		{"peer-death=1", verbs.RC, []string{"peer-death"}},
		{"port-down=1,port-up=1ms", verbs.RC, []string{"port-down", "port-down", "port-up"}}, // the request, and the port
	} {
		lines, target := make(logLines, 100), rig.SharedMemory
		target.Config.Logger = slog.New(slog.NewTextHandler(lines, nil))
		t := rig.New(tt, target)
		host := faultyHost(t, test.spec)
		a, b := host.End(verbs.QPConfig{Type: test.typ}), host.End(verbs.QPConfig{Type: test.typ})
		t.Connect(a, b, shortRetries, func(attr *verbs.QPAttr) { attr.RNRRetry = 1 })
		newInbox(t, b, 2)
		for range 2 {
			a.Post(a.SendTo(b, nil))
			t.Next(a.SendCQ)
		}
		var got []string
		t.Eventually(test.spec+" is logged", func() bool {
			for len(lines) > 0 {
				if match := pattern.FindStringSubmatch(<-lines); match != nil {
					got = append(got, match[1])
				}
			}
			return len(got) >= len(test.want)
		})
		slices.Sort(got)
		t.Want(slices.Equal(got, test.want), "%s logged %v, want %v", test.spec, got, test.want)
	}
}
