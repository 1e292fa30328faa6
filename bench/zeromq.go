package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
)

//go:embed zeromq/end.c
var zeromqSource string

// findZeroMQ compiles the C end: through cgo, every message would pay for a crossing.
func findZeroMQ(ctx context.Context, h *harness) ([]contender, error) {
	path := filepath.Join(h.tmp, "zeromq")
	cc := exec.CommandContext(ctx, "cc", "-O2", "-o", path, "-x", "c", "-", "-lzmq")
	cc.Stdin = strings.NewReader(zeromqSource)
	if out, err := cc.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("cannot build the ZeroMQ peer; install a C compiler and libzmq (apt install gcc libzmq3-dev): %w\n%s", err, out)
	}
	version, err := exec.CommandContext(ctx, path).Output()
	if err != nil {
		return nil, fmt.Errorf("run the ZeroMQ peer: %w", err)
	}
	command := func(s spec) ([]string, error) {
		j := s.Job
		if j.Work == batch || j.Senders > 1 || j.IdlePeers > 0 {
			return nil, errors.New("the ZeroMQ peer does only latency and rate, with one sender and no idle peers")
		}
		if j.Verbs != (verbsJob{}) {
			return nil, errOnlyMessages
		}
		role, addr := "receiver", "tcp://"+s.Hosts[0]+":*"
		if s.Sender {
			role = "sender"
		}
		if j.Transport == shm {
			addr = "ipc://" + filepath.Join(h.tmp, s.Hosts[0])
		}
		return []string{
			path, role, addr, string(j.Work), strconv.Itoa(j.Size),
			fmt.Sprint(j.warmup().Nanoseconds()), fmt.Sprint(j.Duration.Nanoseconds()),
		}, nil
	}
	run := func(ctx context.Context, j job) (sample, error) { return h.runPairs(ctx, "zeromq", j, command) }
	return []contender{{"ZeroMQ " + strings.TrimSpace(string(version)), run}}, nil
}
