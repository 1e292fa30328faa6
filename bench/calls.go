package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed dropin/calls.c
var callsSource string

// A call is a verbs call whose cost is measured. Those of the extended
// interfaces take several C functions for what is one call in Go.
type call string

const (
	callPollEmpty      call = "poll-empty"
	callPollOne        call = "poll-one"
	callPostRecv       call = "post-recv"
	callPostSend       call = "post-send"
	callStartPollEmpty call = "start-poll-empty"
	callStartPollOne   call = "start-poll-one"
	callWrSend         call = "wr-send"
)

var allCalls = []call{callPollEmpty, callPollOne, callPostRecv, callPostSend, callStartPollEmpty, callStartPollOne, callWrSend}

func callNames() string { return strings.Trim(fmt.Sprint(allCalls), "[]") }

func (c call) check() error {
	if c != "" && !slices.Contains(allCalls, c) {
		return fmt.Errorf("unknown call %q; use one of %s", c, callNames())
	}
	return nil
}

// A callsResult is what dropin/calls.c and its twin print, after the word "timed".
type callsResult struct{ calls, nanoseconds, messages int }

func parseCalls(out string) (r callsResult, err error) {
	for line := range strings.Lines(out) {
		if _, err := fmt.Sscanf(line, "timed %d %d %d", &r.calls, &r.nanoseconds, &r.messages); err == nil && r.calls > 0 {
			return r, nil
		}
	}
	return callsResult{}, fmt.Errorf("no timed calls in this output:\n%s", out)
}

// callsContender runs one process, on the sender's CPU.
func (h *harness) callsContender(name string, onDropIn bool, command func(job) []string) []contender {
	return []contender{{name, func(ctx context.Context, j job) (sample, error) {
		switch {
		case j.Call == "":
			return sample{}, fmt.Errorf("name a call with -call: %s", callNames())
		case j.Verbs != (verbsJob{}) || j.Senders > 1 || j.IdlePeers > 0:
			return sample{}, errors.New("calls are timed with plain Sends in one thread; leave out -op, -alloc, -wait, -depth, -senders and -idle")
		}
		out, err := runTool(ctx, j.Duration, command(j), weftEnv(j.Transport), h.cpusFor(j.Layout, true))
		if err != nil {
			return sample{}, err
		}
		r, err := parseCalls(out)
		if err == nil && onDropIn {
			err = checkCarried(out, r.messages*j.Size)
		}
		return sample{figure: float64(r.nanoseconds) / 1e9 / float64(r.calls)}, err
	}}}
}

func findGoCalls(_ context.Context, h *harness) ([]contender, error) {
	return h.callsContender("Weft, from Go", false, func(j job) []string { return childCommand("calls", spec{Job: j}) }), nil
}

// findCCalls links the program against the system's libibverbs, as a stock program is.
func findCCalls(ctx context.Context, h *harness) ([]contender, error) {
	path := filepath.Join(h.tmp, "calls")
	cc := exec.CommandContext(ctx, "cc", "-O2", "-o", path, "-x", "c", "-", "-libverbs")
	cc.Stdin = strings.NewReader(callsSource)
	if out, err := cc.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("cannot build dropin/calls.c (apt install gcc libibverbs-dev): %w\n%s", err, out)
	}
	dir, err := h.dropInDir(ctx)
	if err != nil {
		return nil, err
	}
	return h.callsContender("Weft, from C", true, func(j job) []string {
		return append(weftRun(dir), path, string(j.Call), fmt.Sprint(j.Size), fmt.Sprint(j.warmup().Nanoseconds()), fmt.Sprint(j.Duration.Nanoseconds()))
	}), nil
}
