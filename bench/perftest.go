package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// perftestCommand returns the server's command line but for its port. The client adds an address to it.
func perftestCommand(j job, iterations int) []string {
	name := map[operation]string{opSend: "send", opDatagram: "send", opWrite: "write", opRead: "read", opFetchAdd: "atomic"}[j.Verbs.op()]
	// --output prints the mean alone, with all its digits. -N leaves out the search for the peak, which is quadratic.
	argv := []string{"ib_" + name + "_bw", "--output=bandwidth", "-N"}
	if j.Work == latency {
		argv = []string{"ib_" + name + "_lat", "--output=latency"}
	}
	// -F only silences a warning: perftest times its cycle counter against the system's clock.
	argv = append(argv, "-F", "-n", strconv.Itoa(iterations))
	if j.Verbs.Op != opFetchAdd {
		argv = append(argv, "-s", strconv.Itoa(j.Size))
	}
	if j.Verbs.Op == opDatagram {
		argv = append(argv, "-c", "UD")
	}
	if j.Verbs.Wait {
		argv = append(argv, "-e")
	}
	if j.Verbs.Depth > 0 {
		argv = append(argv, "-t", strconv.Itoa(j.Verbs.Depth))
	}
	return argv
}

// A perftestPair runs a server and its client, and returns all that the client printed.
type perftestPair func(ctx context.Context, j job, argv []string) (string, error)

func perftestContender(name string, onWeft bool, pair perftestPair) []contender {
	known := paces{}
	return []contender{{name, func(ctx context.Context, j job) (sample, error) {
		if err := j.checkForTool("perftest"); err != nil {
			return sample{}, err
		}
		if j.Verbs.Alloc {
			return sample{}, errors.New("perftest allocates its own memory; leave out -alloc")
		}
		return known.run(j, min(2000, 100+10*mib/j.Size), func(n int) (sample, float64, error) {
			out, err := pair(ctx, j, perftestCommand(j, n))
			if err == nil && onWeft {
				err = checkCarried(out, n*j.Size)
			}
			if err != nil {
				return sample{}, 0, err
			}
			perSecond, err := parsePerftestRate(out, j)
			s, iteration := j.fromRate(perSecond)
			return s, iteration, err
		})
	}}}
}

// findPerftest is perftest on this host, under weft run.
func findPerftest(ctx context.Context, h *harness) ([]contender, error) {
	if err := needPrograms("perftest", "ib_send_lat"); err != nil {
		return nil, err
	}
	dir, err := h.dropInDir(ctx)
	if err != nil {
		return nil, err
	}
	return perftestContender("Weft", true, func(ctx context.Context, j job, argv []string) (string, error) {
		port, err := freePort()
		if err != nil {
			return "", err
		}
		argv = slices.Concat(weftRun(dir), argv, []string{"-p", strconv.Itoa(port)})
		g := newGroup(ctx, j.Duration)
		defer g.kill()
		server := g.startTool(argv, weftEnv(j.Transport), h.cpusFor(j.Layout, false))
		g.awaitListener(port)
		var out string
		if g.err() == nil {
			out = g.startTool(append(argv, "127.0.0.1"), weftEnv(j.Transport), h.cpusFor(j.Layout, true)).readAll()
		}
		if err := g.finish(); err != nil {
			return "", fmt.Errorf("%w\n%s%s", err, out, server.readAll())
		}
		return out, nil
	}), nil
}

// parsePerftestRate reads the figure of --output, which is microseconds or
// 2^20 bytes a second, and returns one-way messages per second.
func parsePerftestRate(out string, j job) (float64, error) {
	for line := range strings.Lines(out) {
		// perftest divides by zero when it could not time its cycle counter.
		v, err := strconv.ParseFloat(strings.TrimSpace(line), 64)
		switch {
		case err != nil || !isFigure(v):
		case j.Work == latency:
			return 1e6 / v, nil
		default:
			return v * mib / float64(j.Size), nil
		}
	}
	return 0, fmt.Errorf("no figure in the output of perftest:\n%s", out)
}

func isFigure(v float64) bool { return v > 0 && !math.IsInf(v, 0) }
