package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A ucxBuild is one installed ucx_perftest.
type ucxBuild struct {
	h     *harness
	path  string
	rates map[job]float64 // iterations per second when the job last ran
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
		b := &ucxBuild{h: h, path: path, rates: map[job]float64{}}
		cs = append(cs, contender{name, b.run})
	}
	return cs, nil
}

// run turns the job's duration into the count that ucx_perftest wants. A run
// that comes out much too short, as the first does, only calibrates the next.
func (b *ucxBuild) run(ctx context.Context, j job) (sample, error) {
	if j.Work == batch || j.Senders > 1 || j.IdlePeers > 0 || j.Layout == crowded || j.Layout == oneCPU {
		return sample{}, errors.New("ucx_perftest does only latency and rate, for one pair on two CPUs")
	}
	test, ok := ucxTests[ucxWork{j.Verbs.op(), j.Work}]
	if !ok {
		return sample{}, fmt.Errorf("ucx_perftest has no %s test for %s", j.Work, j.Verbs.op())
	}
	for range 5 {
		n := min(10000, 100+100*mib/j.Size)
		if known, ok := b.rates[j]; ok {
			n = max(10, int(known*j.Duration.Seconds()))
		}
		perSecond, err := b.perftest(ctx, test, j, n)
		if err != nil {
			return sample{}, err
		}
		s := sample{figure: perSecond}
		if j.Work == latency {
			s.figure = 1 / perSecond
		}
		if j.isPingPong() {
			perSecond /= 2 // an iteration is a round trip
		}
		b.rates[j] = perSecond
		if float64(n)/perSecond >= j.Duration.Seconds()/2 {
			return s, nil
		}
	}
	return sample{}, errors.New("ucx_perftest's speed keeps changing; is something else running?")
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
	// The client does not retry, and the server would take a trial connection for it.
	for g.err() == nil && !listening(port) {
		g.sleep(5 * time.Millisecond)
	}
	var out string
	if g.err() == nil {
		out = start(true, "127.0.0.1").readAll()
	}
	if err := g.finish(); err != nil {
		return 0, fmt.Errorf("%w\n%s%s", err, out, server.readAll()) // UCX logs to standard output
	}
	return parseUCXRate(out)
}

// freePort binds as ucx_perftest will, since a port may be free on one loopback
// address and linger on another. It does not listen.
func freePort() (int, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	if err := unix.Bind(fd, &unix.SockaddrInet4{}); err != nil {
		return 0, err
	}
	addr, err := unix.Getsockname(fd)
	if err != nil {
		return 0, err
	}
	return addr.(*unix.SockaddrInet4).Port, nil
}

func listening(port int) bool {
	f, err := os.Open("/proc/net/tcp")
	if err != nil {
		return false
	}
	defer f.Close()
	want := fmt.Sprintf(":%04X 00000000:0000 0A", port) // no remote address, state LISTEN
	for lines := bufio.NewScanner(f); lines.Scan(); {
		if strings.Contains(lines.Text(), want) {
			return true
		}
	}
	return false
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
