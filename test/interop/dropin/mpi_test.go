//go:build interop

package dropin

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

// eachMPITransport runs a subtest for each way in which Open MPI uses verbs.
func eachMPITransport(t *testing.T, test func(t *testing.T, mca []string)) {
	t.Run("openib", func(t *testing.T) { test(t, []string{"--mca", "pml", "ob1", "--mca", "btl", "openib,self"}) })
	t.Run("ucx", func(t *testing.T) { test(t, []string{"--mca", "pml", "ucx"}) })
}

// mpirun runs a job with half of its ranks at each site. The results are those
// of mpirun and, if the sites differ, of its daemon at the second.
func mpirun(t *testing.T, first, second site, ranks int, args ...string) []result {
	t.Helper()
	const patience = 3 * time.Minute
	first, second = first.withOwnName().withPatience(patience), second.withOwnName().withPatience(patience)
	argv := []string{"mpirun", "-n", fmt.Sprint(ranks), "--oversubscribe"}
	if first.host == second.host {
		return []result{first.run(t, slices.Concat(argv, args)...)}
	}
	fifo := filepath.Join(second.home, "commands")
	second.withoutWeft().run(t, "mkfifo", fifo)
	daemon := second.start(t, "sh", "-c", `eval "$(cat "$0")"`, fifo)
	argv = append(argv,
		"--host", fmt.Sprintf("%v:%d,%v:%[2]d", first.ip, ranks/2, second.ip),
		"--mca", "plm_rsh_agent", share(t, "testdata/rsh.sh"),
		"--leave-session-attached", // so that `weft run` sees the daemon's end
		"--bind-to", "none",        // the two hosts have the same processors
	)
	r := first.withEnv("RSH_FIFO="+fifo).run(t, slices.Concat(argv, args)...)
	return []result{r, daemon.wait(t)}
}

func TestNetPIPEIntegrity(t *testing.T) {
	const largest = 4 << 20
	eachMPITransport(t, func(t *testing.T, mca []string) {
		eachLayout(t, func(t *testing.T, a, b site) {
			results := mpirun(t, a, b, 2, append(mca, "NPopenmpi", "-i", "-n", "10", "-u", fmt.Sprint(2*largest))...)
			results[0].printed(t, `41943\d\d bytes +\d+ times --> +Integrity check passed`)
			if strings.Contains(results[0].stderr, "Integrity check failed") {
				t.Error("NetPIPE received the wrong bytes")
			}
			for _, r := range results {
				r.carried(t, traffic{"sends": 200, "receives": 200, "bytes_sent": 10 * largest})
			}
		})
	})
}

func TestHPCChallenge(t *testing.T) {
	eachMPITransport(t, func(t *testing.T, mca []string) {
		eachLayout(t, func(t *testing.T, a, b site) {
			a.withoutWeft().run(t, "cp", share(t, "testdata/hpccinf.txt"), ".")
			results := mpirun(t, a, b, 4, append(mca, "hpcc")...)
			for _, r := range results {
				r.carried(t, traffic{"processes": uint64(4 / len(results)), "sends": 1000, "bytes_sent": 10 << 20})
			}
			report, err := os.ReadFile(filepath.Join(a.home, "hpccoutf.txt"))
			if err != nil {
				t.Fatal(err)
			}
			for _, line := range []string{
				`Success=1`,
				`CommWorldProcs=4`,
				`MPIRandomAccess_Errors=0`,
				`MPIRandomAccess_LCG_Errors=0`,
				`MPIFFT_maxErr=\S+e-1\d`,
				` +5 tests completed and passed residual checks\.`, // PTRANS
				` +1 tests completed and passed residual checks,`,  // HPL
			} {
				if !regexp.MustCompile("(?m)^" + line + "$").Match(report) {
					t.Fatalf("hpcc's report has no line %q:\n%s", line, report)
				}
			}
		})
	})
}

func TestMPIFeatures(t *testing.T) {
	const ranks, passed = 4, 20 << 20 // bytes that each passes to the next
	flags := oneHost(t).withoutWeft().run(t, "sh", "-c", "mpicc --showme:compile; mpicc --showme:link").stdout
	program := compile(t, "mpi_features.c", strings.Fields(flags)...)
	for _, feature := range []string{"one-sided", "threads", "subprocess"} {
		t.Run(feature, func(t *testing.T) {
			eachMPITransport(t, func(t *testing.T, mca []string) {
				eachLayout(t, func(t *testing.T, a, b site) {
					// Open MPI cannot see that the hosts share processors. Its threads would crawl, on any transport.
					args := slices.Concat(mca, []string{"--mca", "mpi_yield_when_idle", "1", program, feature})
					for _, r := range mpirun(t, a, b, ranks, args...) {
						r.carried(t, traffic{"bytes_sent": ranks / 2 * passed})
					}
				})
			})
		})
	}
}
