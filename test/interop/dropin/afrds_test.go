//go:build interop

package dropin

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/weft-rdma/weft/test/interop/lab"
)

const (
	rdsPython = "/usr/bin/python3"

	// Nobody has this address, on the links of twoHosts and of the lab.
	rdsSilentIP = "192.0.2.99"
)

// What each end of afrds_talk.py exchanges.
var (
	rdsServerTraffic = traffic{"datagrams_received": 400, "datagrams_sent": 101, "bytes_received": 4 << 20}
	rdsClientTraffic = traffic{"datagrams_sent": 401, "datagrams_received": 102, "bytes_sent": 4 << 20}
)

// meetKernelRDS returns a site beside the guest, and the guest's address.
func meetKernelRDS(t *testing.T) (l *lab.Lab, weft site, guestIP netip.Addr) {
	t.Helper()
	l = lab.Linux(t)
	l.Guest.Run(t, "peer", "rds")
	hostIP, guestIP := l.FreshAddrs(t, lab.Order{HostLower: true})
	return l, newSite(t, l.Host, hostIP), guestIP
}

func TestRDSTranscriptIsTheKernels(t *testing.T) {
	script := share(t, "testdata/afrds_transcript.py")
	l, weft, guestIP := meetKernelRDS(t)
	r := weft.run(t, rdsPython, script, weft.ip.String(), rdsSilentIP)
	r.carried(t, traffic{"datagrams_sent": 2000, "datagrams_received": 2000})
	r.printed(t, `(?m)^done$`)

	got := strings.Split(strings.TrimSpace(r.stdout), "\n")
	want := strings.Split(strings.TrimSpace(l.Guest.Run(t, rdsPython, script, guestIP.String(), rdsSilentIP)), "\n")
	if len(got) != len(want) {
		t.Fatalf("Weft's transcript has %d lines, and Linux's %d:\n%s", len(got), len(want), strings.Join(want, "\n"))
	}
	for i := range want {
		if got[i] != want[i] {
			t.Errorf("Weft:  %s\nLinux: %s", got[i], want[i])
		}
	}
}

func TestRDSTalksToTheKernel(t *testing.T) {
	script := share(t, "testdata/afrds_talk.py")
	t.Run("weft-serves", func(t *testing.T) {
		l, weft, guestIP := meetKernelRDS(t)
		server := weft.start(t, rdsPython, script, "server", weft.ip.String())
		server.awaitOutput(t, "ready")
		l.Guest.Run(t, rdsPython, script, "client", guestIP.String(), weft.ip.String())
		server.wait(t).carried(t, rdsServerTraffic)
	})
	t.Run("linux-serves", func(t *testing.T) {
		l, weft, guestIP := meetKernelRDS(t)
		cmd, stdout := l.Guest.Command(t.Context(), rdsPython, script, "server", guestIP.String()), outputFile(t)
		cmd.Stdout = stdout
		server := lab.Start(t, cmd)
		lab.Await(t, "the guest to bind", func() bool { return strings.Contains(contents(stdout), "ready") })
		weft.run(t, rdsPython, script, "client", weft.ip.String(), guestIP.String()).carried(t, rdsClientTraffic)
		server.Wait(t)
	})
}

// runRDSPair runs a program that takes "server OWN" or "client OWN SERVER".
func runRDSPair(t *testing.T, server, client site, argv ...string) (served, called result) {
	t.Helper()
	s := server.start(t, append(argv, "server", server.ip.String())...)
	s.awaitOutput(t, "ready")
	called = client.run(t, append(argv, "client", client.ip.String(), server.ip.String())...)
	return s.wait(t), called
}

func TestRDSTalks(t *testing.T) {
	script := share(t, "testdata/afrds_talk.py")
	eachLayout(t, func(t *testing.T, server, client site) {
		served, called := runRDSPair(t, server, client, rdsPython, script)
		served.carried(t, rdsServerTraffic)
		called.carried(t, rdsClientTraffic)
	})
}

func TestRDSControlMessagesMakeTransfers(t *testing.T) {
	exe := compile(t, "afrds_rdma.c", "-D_FORTIFY_SOURCE=2", "-pthread")
	eachLayout(t, func(t *testing.T, server, client site) {
		served, called := runRDSPair(t, server, client, exe)
		served.carried(t, traffic{"datagrams_sent": 4, "datagrams_received": 3})
		served.printed(t, `weft: sendmsg: .*beyond the region`)
		called.carried(t, traffic{"datagrams_sent": 3, "datagrams_received": 4})
	})
}

func TestRDSCloseExitAndFork(t *testing.T) {
	s, _ := twoHosts(t)
	r := s.run(t, rdsPython, share(t, "testdata/afrds_ends.py"), s.ip.String(), rdsSilentIP)
	r.carried(t, traffic{"datagrams_received": 381})
	r.printed(t, `weft: .*inherited over fork`)
	r.printed(t, `weft: sendmsg to .*:4999: \d+ not delivered.*no socket is bound`)
	r.printed(t, `weft: sendmsg to .*`+rdsSilentIP+`:4000: \d+ not delivered.*the socket was closed`)
}

func TestRDSProgramEndsAndClosesAsItLikes(t *testing.T) {
	runScenarios(t, "afrds_process.c", func(t *testing.T, scenario string, r result) {
		if gaveUp := strings.Contains(r.stderr, "exit: gave up waiting"); gaveUp != (scenario == "end_in_fault_handler") {
			t.Errorf("an exit gave up waiting: %v", gaveUp)
		}
	}, compile(t, "afrds_library.c", "-shared", "-fPIC"))
}
