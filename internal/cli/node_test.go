package cli

import (
	"crypto/x509"
	"errors"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/testcert"
	"github.com/weft-rdma/weft/rds"
)

func parseNodeFlags(t *testing.T, args ...string) (*nodeFlags, rds.Config) {
	t.Helper()
	cmd, f := new(cobra.Command), new(nodeFlags)
	addNodeFlags(cmd, f)
	parseErr := cmd.ParseFlags(args)
	config, err := f.config()
	if err := errors.Join(parseErr, err); err != nil {
		t.Fatal(err)
	}
	return f, config
}

func TestNodeFlagsTakeListsAsPeopleTypeThem(t *testing.T) {
	_, config := parseNodeFlags(t, "--allow", " 192.0.2.9/24, 2001:DB8::1,", "--allow=[::ffff:10.0.0.1]", "--path", "10.0.0.2 10.0.0.3", "--path=[::1]")
	if got := joinItems(config.Allow) + " " + joinItems(config.Paths); got != "192.0.2.0/24,2001:db8::1/128,10.0.0.1/32 10.0.0.2,10.0.0.3,::1" || config.TLS != nil {
		t.Errorf("got %s, and TLS %v", got, config.TLS)
	}
}

func TestRenewerTakesOnlyAFitCertificate(t *testing.T) {
	ca, dir, host := testcert.NewCA(t), t.TempDir(), netip.MustParseAddr("192.0.2.1")
	first, second := ca.Issue(host), ca.Issue(host)
	files := first.Write(dir, "node")
	flags, config := parseNodeFlags(t, files.Flags()...)
	var reports []string
	r := &renewer{flags: flags, host: host, current: &config.TLS.Certificates[0], report: func(text string) { reports = append(reports, text) }}
	expect := func(leaf testcert.Leaf, report string) {
		t.Helper()
		reports = nil
		for range 2 {
			if got, err := r.certificate(nil); err != nil || !got.Leaf.Equal(leaf.Certificate.Leaf) {
				t.Errorf("%s: got the wrong certificate, or %v", report, err)
			}
		}
		if len(reports) != min(len(report), 1) || !strings.Contains(strings.Join(reports, ""), report) {
			t.Errorf("got the reports %q, want %q once", reports, report)
		}
	}
	expect(first, "")
	for report, unfit := range map[string]testcert.Leaf{
		"expired":       ca.Expired(host),
		"not 192.0.2.1": ca.Issue(host.Next()),
		"key usage":     ca.IssueWith(func(c *x509.Certificate) { c.ExtKeyUsage = c.ExtKeyUsage[:1] }, host),
	} {
		unfit.Write(dir, "node")
		expect(first, report)
		first.Write(dir, "node")
		expect(first, "")
	}
	next := second.Write(dir, "next")
	for _, step := range []struct {
		from, to string
		leaf     testcert.Leaf
		report   string
	}{{next.Cert, files.Cert, first, "does not match"}, {next.Key, files.Key, second, "using the renewed"}} {
		if err := os.Rename(step.from, step.to); err != nil {
			t.Fatal(err)
		}
		expect(step.leaf, step.report)
	}
}

func TestNodeLogIsNotFlooded(t *testing.T) {
	var out strings.Builder
	now := time.Now()
	log := newNodeLogger(&out, func() time.Time { return now })
	for range 2 {
		for i := range 2 * linesPerPeriod {
			log.With("node", 1).Warn("again")
			log.Warn("other", "port", i)
		}
		now = now.Add(logPeriod)
	}
	if repeats, lines := strings.Count(out.String(), "again"), strings.Count(out.String(), "\n"); repeats != 2 || lines != 2*linesPerPeriod {
		t.Errorf("two periods gave %d lines, and %d of the repeated one", lines, repeats)
	}
}

func TestEventsAreOneSafeLine(t *testing.T) {
	peer, local := netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("198.51.100.1")
	moved := describeEvent(rds.PeerEvent{Kind: rds.PeerPathChanged, Peer: peer, Local: local, Remote: local.Next()})
	lost := describeEvent(rds.PeerEvent{Kind: rds.PeerLost, Peer: peer, Err: errors.New(hostile)})
	if moved != "peer 192.0.2.2 path changed, from 198.51.100.1 to 198.51.100.2" || !strings.HasPrefix(lost, "peer 192.0.2.2 lost: a") || strings.Contains(lost, "\n") {
		t.Errorf("got %q and %q", moved, lost)
	}
	wantPrintable(t, lost)
}
