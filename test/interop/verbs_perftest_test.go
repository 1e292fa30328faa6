//go:build interop

package interop

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/weft-rdma/weft/internal/perf/rdma"
	"github.com/weft-rdma/weft/test/interop/lab"
)

// perftestHosts are two namespaces, in which nothing tells Weft its address.
type perftestHosts struct {
	weft           string
	client, server *lab.Host
}

const perftestServer4, perftestServer6 = "192.0.2.2", "2001:db8::2"

func newPerftestHosts(t *testing.T) perftestHosts {
	h := perftestHosts{weft: lab.Build(t, "cmd/weft")}
	h.client, h.server = lab.Pair(t)
	h.client.AddAddr(t, netip.MustParsePrefix("192.0.2.1/24"))
	h.client.AddAddr(t, netip.MustParsePrefix("2001:db8::1/64"))
	h.server.AddAddr(t, netip.MustParsePrefix(perftestServer4+"/24"))
	h.server.AddAddr(t, netip.MustParsePrefix(perftestServer6+"/64"))
	return h
}

type perftestReport struct {
	OK      bool
	Error   string
	Options rdma.Options
	Results []rdma.Result
}

// start runs a tool with --json, and returns a function that waits for its report.
func (h perftestHosts) start(t *testing.T, host *lab.Host, args ...string) func() perftestReport {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	cmd := host.Command(ctx, append(append([]string{"env", "-u", "WEFT_ADDR", h.weft}, args...), "--json")...)
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	t.Cleanup(cancel)
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	return func() (report perftestReport) {
		t.Helper()
		exit := cmd.Wait()
		if err := json.Unmarshal(stdout.Bytes(), &report); err != nil || report.OK != (exit == nil) {
			t.Fatalf("%v on %v: %v\n%s%s", args, host, exit, &stdout, &stderr)
		}
		return report
	}
}

func (h perftestHosts) serve(t *testing.T, args ...string) func() perftestReport {
	t.Helper()
	report := h.start(t, h.server, args...)
	lab.Await(t, "the server to listen", func() bool { return h.server.Run(t, "ss", "-Hltn", "sport = :18515") != "" })
	return report
}

func TestPerftestBetweenNamespaces(t *testing.T) {
	h := newPerftestHosts(t)
	for _, tool := range rdma.Tools() {
		for _, connection := range tool.Connections() {
			size := "-s 100K"
			if tool.Verb == rdma.Atomic || connection == "UD" {
				size = ""
			}
			for _, flags := range []string{
				perftestServer4 + " --verify " + size,
				perftestServer4 + " --verify -R",
				perftestServer6 + " --verify",
				perftestServer4,
			} {
				t.Run(fmt.Sprint(tool, " ", connection, " ", flags), func(t *testing.T) {
					server := h.serve(t, tool.String())
					client := h.start(t, h.client, strings.Fields(fmt.Sprintf("%v -n 200 -c %s %s", tool, connection, flags))...)
					checkPerftest(t, client(), connection, strings.Contains(flags, "--verify"))
					checkPerftest(t, server(), connection, strings.Contains(flags, "--verify"))
				})
			}
		}
	}
}

func checkPerftest(t *testing.T, report perftestReport, connection string, verified bool) {
	t.Helper()
	if !report.OK || len(report.Results) != 1 || report.Options.Verify != verified || report.Options.Connection != connection {
		t.Fatalf("got %+v", report)
	}
	r := report.Results[0]
	if r.Messages != 200 || r.Lost == r.Messages || connection == "RC" && r.Lost > 0 || connection != "UD" && r.Link != "iwarp" {
		t.Errorf("got %+v", r)
	}
	if r.Lost > 0 {
		t.Logf("%d of %d messages were lost", r.Lost, r.Messages)
	}
}

// The end of a link sends nothing, so each end must notice the silence.
func TestPerftestEndsWhenThePeerVanishes(t *testing.T) {
	h := newPerftestHosts(t)
	server := h.serve(t, "ib_write_lat", "--timeout", "2")
	client := h.start(t, h.client, "ib_write_lat", perftestServer4, "-D", "50", "--timeout", "2")
	lab.Await(t, "the Writes to flow", func() bool {
		return h.server.Run(t, "ss", "-Htn", "state", "established", "sport != :18515") != ""
	})
	h.server.SetLink(t, false)
	for peer, report := range map[string]perftestReport{perftestServer4: client(), "192.0.2.1": server()} {
		if report.OK || !strings.Contains(report.Error, peer) {
			t.Errorf("got %+v, want a failure that names %s", report, peer)
		}
	}
}
