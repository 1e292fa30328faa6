package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A ucxBuild is one installed ucx_perftest.
type ucxBuild struct {
	h     *harness
	path  string
	paces paces
}

type ucxWork struct {
	op   operation
	work work
}

// ucxTests names ucx_perftest's tests. The last two have one request in flight.
var ucxTests = map[ucxWork]string{
	{opSend, latency}:     "tag_lat",
	{opSend, rate}:        "tag_bw",
	{opWrite, latency}:    "ucp_put_lat",
	{opWrite, rate}:       "ucp_put_bw",
	{opRead, latency}:     "ucp_get",
	{opFetchAdd, latency}: "ucp_fadd",
}

func findUCX(ctx context.Context, h *harness) ([]contender, error) {
	paths := slices.Clone(h.ucx)
	if path, err := exec.LookPath("ucx_perftest"); err == nil && !slices.Contains(paths, path) {
		paths = append(paths, path)
	}
	switch len(paths) {
	case 0:
		return nil, errors.New("ucx_perftest is not on PATH; install it (apt install ucx-utils) or name a build with -ucx")
	case 1:
		logf("note: only one UCX build; versions differ severalfold, so add conda-forge's with -ucx (see README.md)")
	}
	var cs []contender
	for _, path := range paths {
		if _, err := exec.LookPath(path); err != nil {
			return nil, fmt.Errorf("-ucx: %w; give the path of a ucx_perftest (micromamba create -p DIR -c conda-forge ucx puts one in DIR/bin)", err)
		}
		name := "UCX"
		// The version is only a label, so a build without ucx_info will do.
		if out, err := exec.CommandContext(ctx, filepath.Join(filepath.Dir(path), "ucx_info"), "-v").Output(); err == nil {
			name = strings.TrimSpace("UCX " + parseUCXVersion(string(out)))
		}
		b := &ucxBuild{h: h, path: path, paces: paces{}}
		cs = append(cs, contender{name, b.run})
	}
	return cs, nil
}

func (b *ucxBuild) run(ctx context.Context, j job) (sample, error) {
	if err := j.checkForTool("ucx_perftest"); err != nil {
		return sample{}, err
	}
	test, ok := ucxTests[ucxWork{j.Verbs.op(), j.Work}]
	if !ok {
		return sample{}, fmt.Errorf("ucx_perftest has no %s test for %s", j.Work, j.Verbs.op())
	}
	return b.paces.run(j, min(10000, 100+100*mib/j.Size), func(n int) (sample, float64, error) {
		perSecond, err := b.perftest(ctx, test, j, n)
		if err != nil {
			return sample{}, 0, err
		}
		s, iteration := j.fromRate(perSecond)
		return s, iteration, nil
	})
}

// perftest runs n iterations and returns one-way messages per second.
func (b *ucxBuild) perftest(ctx context.Context, test string, j job, n int) (float64, error) {
	port, err := freePort()
	if err != nil {
		return 0, err
	}
	env := []string{"UCX_NET_DEVICES=lo", "UCX_TLS=sm,self"}
	if j.Transport == tcp {
		env[1] = "UCX_TLS=tcp"
	}
	g := newGroup(ctx, j.Duration)
	defer g.kill()
	start := func(sender bool, args ...string) *process {
		argv := append([]string{b.path}, args...)
		argv = append(argv, "-t", test, "-s", strconv.Itoa(j.Size), "-p", strconv.Itoa(port),
			"-n", strconv.Itoa(n), "-w", strconv.Itoa(n/10), "-f", "-v")
		cpus := b.h.cpusFor(j.Layout, sender)
		if j.Layout == pinned {
			argv = append(argv, "-c", strconv.Itoa(cpus[0]))
		}
		return g.start(argv, env, cpus)
	}

	server := start(false)
	g.awaitListener(port)
	var out string
	if g.err() == nil {
		out = start(true, "127.0.0.1").readAll()
	}
	if err := g.finish(); err != nil {
		return 0, fmt.Errorf("%w\n%s%s", err, out, server.readAll()) // UCX logs to standard output
	}
	return parseUCXRate(out)
}

// parseUCXRate reads the overall message rate from the output of -f -v. It is
// the inverse of the mean latency, with more digits and no doubt about units.
func parseUCXRate(out string) (float64, error) {
	column := -1
	for line := range strings.Lines(out) {
		fields := strings.Split(strings.TrimSpace(line), ",")
		if column < 0 {
			column = slices.Index(fields, "overall_mr")
		} else if column < len(fields) {
			if v, err := strconv.ParseFloat(fields[column], 64); err == nil && v > 0 {
				return v, nil
			}
		}
	}
	return 0, fmt.Errorf("no message rate in the output of ucx_perftest:\n%s", out)
}

var ucxVersion = regexp.MustCompile(`\d+\.\d+\.\d+`)

func parseUCXVersion(out string) string { return ucxVersion.FindString(out) }
