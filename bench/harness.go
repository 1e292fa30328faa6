package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/testcert"
)

// A harness holds the settings and the state that all runs share.
type harness struct {
	pairs    int
	duration time.Duration
	quiet    time.Duration // how long peers are silent before they count as idle
	layout   layout        // for jobs that name none
	cores    distance      // the only distance to measure at, or empty
	far      time.Duration // the probe time from which cores count as far
	cpus     [2]int        // the sender's and the receiver's
	allowed  []int         // every CPU that the harness may use
	ucx      []string      // builds of ucx_perftest besides the one on PATH
	dropIn   string        // where the drop-in is built; empty until it is
	profiles string        // directory for Weft's CPU profiles, or empty
	verbose  bool

	tmp       string // removed on exit
	found     map[string][]contender
	authority *testcert.CA // nil until a job has TLS
	guest     *guest       // nil until a job runs there
	hosts     int          // addresses handed out
	label     string       // of the current row
	runs      int          // profiles written for it
}

// A contender is Weft or one build of a peer.
type contender struct {
	name string
	run  func(context.Context, job) (sample, error)
}

// contenders returns the builds behind a name, or says what to install.
func (h *harness) contenders(ctx context.Context, name string) ([]contender, error) {
	if cs, ok := h.found[name]; ok {
		return cs, nil
	}
	find, ok := finders[name]
	if !ok {
		return nil, fmt.Errorf("unknown contender %q; use one of %s", name, contenderNames())
	}
	cs, err := find(ctx, h)
	if err != nil {
		return nil, err
	}
	h.found[name] = cs
	return cs, nil
}

// complete fills in what a job leaves to the harness.
func (h *harness) complete(j job) job {
	if j.Layout == "" {
		j.Layout = h.layout
	}
	j.Duration = h.duration
	if j.Layout == crowded {
		j.Duration *= 3 // each process needs many time slices
	}
	if j.Peak {
		j.Duration *= 5 // the sizes share it
	}
	return j
}

// goContender runs an entry of parties in children of this program.
func (h *harness) goContender(key, name string) contender {
	return contender{name, func(ctx context.Context, j job) (sample, error) {
		if j.Senders > 1 && key != "weft" {
			return sample{}, errors.New("this contender has one sender only; leave out -senders")
		}
		if j.IdlePeers > 0 && visitors[key] == nil {
			return sample{}, errOnePeer
		}
		return h.runPairs(ctx, key, j, func(s spec) ([]string, error) {
			s.Verbose = h.verbose
			if key == "weft" || key == "verbs" || key == "cookie" {
				if s.Sender {
					h.runs++
				}
				s.Profile = h.profilePath(string(s.side()))
			}
			return childCommand("end", s), nil
		})
	}}
}

func childCommand(role string, s spec) []string {
	encoded, err := json.Marshal(s)
	if err != nil {
		panic(err) // a spec holds only strings and numbers
	}
	return []string{"/proc/self/exe", childArg, role, string(encoded)}
}

// profilePath names the profile of one process of the current run, if profiles are wanted.
func (h *harness) profilePath(process string) string {
	if h.profiles == "" {
		return ""
	}
	return filepath.Join(h.profiles, fmt.Sprintf("%s-%s-%d.prof", strings.ReplaceAll(h.label, "/", "-"), process, h.runs))
}

// newHost returns a fresh loopback address. Only one process may own an
// address's RDS port, so these keep clear of 127.0.x.x and of other harnesses.
func (h *harness) newHost() string {
	h.hosts++
	return fmt.Sprintf("127.%d.%d.%d", 128+os.Getpid()%127, h.hosts/254%256, 1+h.hosts%254)
}

func (h *harness) cpusFor(l layout, sender bool) []int {
	switch {
	case l == unpinned:
		return h.allowed
	case l == crowded:
		return h.cpus[:]
	case l == oneCPU || sender:
		return h.cpus[:1]
	}
	return h.cpus[1:]
}

// chooseCPUs takes the two CPUs in list, or else the first two allowed.
func (h *harness) chooseCPUs(list string) error {
	var set unix.CPUSet
	if err := unix.SchedGetaffinity(0, &set); err != nil {
		return err
	}
	for cpu := 0; len(h.allowed) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			h.allowed = append(h.allowed, cpu)
		}
	}
	if len(h.allowed) < 2 {
		return errors.New("the benchmarks need two CPUs")
	}
	if list == "" {
		copy(h.cpus[:], h.allowed)
		return nil
	}
	_, err := fmt.Sscanf(list, "%d,%d", &h.cpus[0], &h.cpus[1])
	if err != nil || h.cpus[0] == h.cpus[1] || !slices.Contains(h.allowed, h.cpus[0]) || !slices.Contains(h.allowed, h.cpus[1]) {
		return fmt.Errorf("-cpus %q: name two of %v, with a comma between", list, h.allowed)
	}
	return nil
}

// logf reports progress, apart from the tables on standard output.
func logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }
