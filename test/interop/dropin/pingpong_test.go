//go:build interop

package dropin

import (
	"slices"
	"strings"
	"testing"
)

// exchangePort is where the pingpongs and perftest swap their addresses.
const exchangePort = 18515

// caseName makes of a command line a name that `go test -run` can pick: "ib_send_bw,-c,UD".
func caseName(line string) string { return strings.ReplaceAll(line, " ", ",") }

// runBothEnds runs one command line as the server, and with the server's address as the client.
func runBothEnds(t *testing.T, server, client site, port int, argv ...string) (atServer, atClient result) {
	t.Helper()
	p := server.serve(t, port, argv...)
	atClient = client.run(t, slices.Concat(argv, []string{server.ip.String()})...)
	return p.wait(t), atClient
}

func TestPingpong(t *testing.T) {
	const exchanges = 1000 // the programs' default
	for _, c := range []struct {
		program string
		size    uint64 // its default
		flags   []string
	}{
		{"ibv_rc_pingpong", 4096, []string{"", "-e", "-c", "-N", "-N -e -c", "-g 0"}},
		{"ibv_uc_pingpong", 4096, []string{"", "-e", "-c", "-g 0"}},
		{"ibv_ud_pingpong", 1024, []string{"", "-e", "-c", "-g 0"}},
		{"ibv_srq_pingpong", 4096, []string{"", "-e", "-c", "-g 0"}},
	} {
		for _, flags := range c.flags {
			line := strings.TrimSpace(c.program + " " + flags)
			t.Run(caseName(line), func(t *testing.T) {
				eachLayout(t, func(t *testing.T, server, client site) {
					atServer, atClient := runBothEnds(t, server, client, exchangePort, strings.Fields(line)...)
					for _, r := range []result{atServer, atClient} {
						r.printed(t, `1000 iters in`)
						r.carried(t, traffic{
							"sends": exchanges, "receives": exchanges,
							"bytes_sent": exchanges * c.size, "bytes_received": exchanges * c.size,
						})
						// A failed -c leaves the exit status at 0.
						if strings.Contains(r.stdout, "invalid data") {
							t.Errorf("%s received the wrong bytes", r.name)
						}
					}
				})
			})
		}
	}
}
