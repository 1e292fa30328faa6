package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// An mpiPath is one way for Open MPI to move messages. None of them has its shared memory.
type mpiPath struct {
	name   string
	onWeft bool
	env    []string
}

var (
	mpiOnUCX    = mpiPath{"Weft", true, []string{"OMPI_MCA_pml=ucx", "OMPI_MCA_btl=self", "UCX_TLS=rc_verbs,ud_verbs,self"}}
	mpiOnOpenIB = mpiPath{"Weft", true, []string{"OMPI_MCA_pml=ob1", "OMPI_MCA_btl=openib,self"}}
	mpiOnTCP    = mpiPath{"Open MPI's TCP", false, []string{"OMPI_MCA_pml=ob1", "OMPI_MCA_btl=tcp,self", "OMPI_MCA_btl_tcp_if_include=lo"}}
)

const (
	netPIPETrials = 3        // it reports the best of them
	peakFrom      = 64 * kib // the smallest size in the search for a peak
)

// A netPIPE is NPopenmpi on one path.
type netPIPE struct {
	h      *harness
	path   mpiPath
	prefix []string // of mpirun's command line
	paces  paces
}

// A netPIPEPoint is one line of NetPIPE's results.
type netPIPEPoint struct {
	size    int
	seconds float64 // half a round trip
}

func findNetPIPE(path mpiPath) finder {
	return func(ctx context.Context, h *harness) ([]contender, error) {
		if err := needPrograms("netpipe-openmpi openmpi-bin", "NPopenmpi", "mpirun"); err != nil {
			return nil, err
		}
		np := &netPIPE{h: h, path: path, paces: paces{}}
		if path.onWeft {
			dir, err := h.dropInDir(ctx)
			if err != nil {
				return nil, err
			}
			np.prefix = weftRun(dir)
		}
		return []contender{{path.name, np.run}}, nil
	}
}

func (np *netPIPE) run(ctx context.Context, j job) (sample, error) {
	switch {
	case j.Verbs != (verbsJob{}):
		return sample{}, errOnlyMessages
	case j.Peak && (j.Work != rate || j.Size < peakFrom):
		return sample{}, fmt.Errorf("-peak needs -work rate and a -size of at least %d", peakFrom)
	}
	if err := j.checkForTool("NetPIPE"); err != nil {
		return sample{}, err
	}
	return np.paces.run(j, min(1000, 10+10*mib/j.Size), func(n int) (sample, float64, error) {
		points, err := np.measure(ctx, j, n)
		if err != nil {
			return sample{}, 0, err
		}
		var bytesPerSecond, iteration float64
		for _, p := range points {
			bytesPerSecond = max(bytesPerSecond, float64(p.size)/p.seconds)
			iteration += 2 * netPIPETrials * p.seconds
		}
		s, _ := j.fromRate(bytesPerSecond / float64(j.Size))
		return s, iteration, nil
	})
}

// measure has n round trips in each trial. NetPIPE's own choice suits only a run that starts from one byte.
func (np *netPIPE) measure(ctx context.Context, j job, n int) ([]netPIPEPoint, error) {
	results := filepath.Join(np.h.tmp, "np.out")
	from := j.Size
	if j.Peak {
		from = peakFrom
	}
	rank := func(sender bool) []string {
		return []string{
			"-np", "1", "taskset", "-c", cpuList(np.h.cpusFor(j.Layout, sender)),
			"NPopenmpi", "-p", "0", "-l", strconv.Itoa(from), "-u", strconv.Itoa(j.Size), "-n", strconv.Itoa(n), "-o", results,
		}
	}
	mpirun := []string{"mpirun", "--allow-run-as-root", "--host", "localhost:2", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"}
	argv := slices.Concat(np.prefix, mpirun, rank(true), []string{":"}, rank(false))
	out, err := runTool(ctx, j.Duration+time.Second, argv, slices.Concat(np.path.env, weftEnv(j.Transport)), np.h.allowed)
	if err != nil {
		return nil, err
	}
	text, err := os.ReadFile(results)
	if err := errors.Join(err, os.Remove(results)); err != nil {
		return nil, fmt.Errorf("%w\n%s", err, out)
	}
	points, err := parseNetPIPE(string(text))
	if err != nil || !np.path.onWeft {
		return points, err
	}
	var bytes int
	for _, p := range points {
		bytes += 2 * netPIPETrials * n * p.size
	}
	return points, checkCarried(out, bytes)
}

func cpuList(cpus []int) string {
	names := make([]string, len(cpus))
	for i, cpu := range cpus {
		names[i] = strconv.Itoa(cpu)
	}
	return strings.Join(names, ",")
}

// parseNetPIPE takes each time from the Mbps, of 2^20 bits, since the column of times has steps of 10 ns.
func parseNetPIPE(text string) ([]netPIPEPoint, error) {
	var points []netPIPEPoint
	for line := range strings.Lines(text) {
		var size int
		var mbps, rounded float64
		if _, err := fmt.Sscan(line, &size, &mbps, &rounded); err != nil || size <= 0 || !isFigure(mbps) {
			return nil, fmt.Errorf("NetPIPE's result %q is not a size, a rate and a time", line)
		}
		points = append(points, netPIPEPoint{size, 8 * float64(size) / (mbps * mib)})
	}
	if len(points) == 0 {
		return nil, errors.New("NetPIPE wrote no results")
	}
	return points, nil
}
