//go:build interop

package dropin

import (
	"strings"
	"testing"
)

// Each program runs with its default flags, and then with each of these. Few have -a,
// since perftest spends up to 0.7 s on measuring the processor's clock for each size.
var perftestCases = []struct {
	program string
	counter string // what the client does
	flags   []string
}{
	{"ib_send_bw", "sends", []string{
		"-c UC", "-c UD", "-R", "-R -c UD", "-e", "-e -c UD", "-b", "-b -c UC", "-b -c UD", "-b -e", "-b -R",
		"-a -n 20", "-a -c UD", "-D 2", "-q 4", "--use-srq", "--use-srq -q 4", "-l 8",
	}},
	{"ib_send_lat", "sends", []string{
		"-c UC", "-c UD", "-R", "-R -c UD", "-e", "-e -c UC", "-e -c UD", "-a -n 20", "-D 2", "--use-srq",
	}},
	{"ib_write_bw", "writes", []string{"-c UC", "-R", "-b", "-b -c UC", "-a -n 20", "-D 2", "-q 4", "-l 8"}},
	{"ib_write_lat", "writes", []string{"-c UC", "-R", "-D 2", "-a -n 20"}},
	{"ib_read_bw", "reads", []string{"-R", "-e", "-b", "-a -n 20", "-D 2", "-q 4", "-l 8"}},
	{"ib_read_lat", "reads", []string{"-R", "-e", "-a -n 20"}},
	{"ib_atomic_bw", "atomics", []string{"-A CMP_AND_SWAP", "-R", "-e", "-b", "-D 2", "-q 4", "-l 8"}},
	{"ib_atomic_lat", "atomics", []string{"-A CMP_AND_SWAP", "-R", "-e"}},
}

func TestPerftest(t *testing.T) {
	for _, c := range perftestCases {
		for _, flags := range append([]string{""}, c.flags...) {
			line := strings.TrimSpace(c.program + " " + flags)
			t.Run(caseName(line), func(t *testing.T) {
				eachLayout(t, func(t *testing.T, server, client site) {
					atServer, atClient := runBothEnds(t, server, client, exchangePort, strings.Fields(line)...)
					atClient.printed(t, `#bytes +#iterations.*\n +\d+ +[1-9]\d* `)
					least := leastOperations(flags)
					atClient.carried(t, traffic{c.counter: least})
					if c.counter == "sends" {
						atServer.carried(t, traffic{"receives": least})
					}
					if strings.Contains(flags, "-b") {
						atServer.carried(t, traffic{c.counter: least})
					}
				})
			})
		}
	}
}

// leastOperations is well above the few Sends with which -R swaps parameters.
func leastOperations(flags string) uint64 {
	if strings.Contains(flags, "-n 20") || strings.Contains(flags, "-D") {
		return 200
	}
	return 1000
}
