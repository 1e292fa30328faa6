//go:build interop

package dropin

import (
	"fmt"
	"strings"
	"testing"
)

// eachLinkAlone runs a test on one host, over shared memory and then over TCP and UDP.
func eachLinkAlone(t *testing.T, test func(*testing.T, site)) {
	t.Helper()
	host := oneHost(t)
	t.Run("shm", func(t *testing.T) { test(t, host) })
	t.Run("network", func(t *testing.T) { test(t, host.withEnv("WEFT_SHM=off")) })
}

func TestFaultsSurfaceInLibibverbs(t *testing.T) {
	exe := compile(t, "faults.c", "-libverbs")
	// Package verbs' tests see the same messages survive.
	lossy := "sent:" + strings.Repeat(" ok", 20) + "; received: 2 5 8 12 13 14 15 16 17 19; events:; port: ACTIVE"
	eachLinkAlone(t, func(t *testing.T, s site) {
		for _, test := range []struct {
			spec, args, want string
			leastMillis      int
		}{
			{"delay=10ms,jitter=1ms", "rc 3 3 0", "sent: ok ok ok; received: 0 1 2; events:; port: ACTIVE", 30},
			{"loss=50%,seed=7", "uc 20 10 0", lossy, 0},
			{"loss=50%,seed=7", "ud 20 10 0", lossy, 0},
			{"rnr=100%", "rc 2 0 0", "sent: RNR_RETRY_EXC FLUSH; received:; events:; port: ACTIVE", 30},
			{"qp-error=2", "rc 4 2 1", "sent: ok ok FLUSH FLUSH; received: 0 1; events: QP_FATAL; port: ACTIVE", 0},
			{"peer-death=2", "rc 4 2 0", "sent: ok ok RETRY_EXC FLUSH; received: 0 1; events:; port: ACTIVE", 536},
			{"port-down=1", "rc 3 1 1", "sent: ok RETRY_EXC FLUSH; received: 0; events: PORT_ERR(1); port: DOWN", 536},
			{"port-down=1,port-up=100ms", "rc 3 3 2", "sent: ok ok ok; received: 0 1 2; events: PORT_ERR(1) PORT_ACTIVE(1); port: ACTIVE", 100},
		} {
			t.Run(test.spec, func(t *testing.T) {
				faulty := s.withEnv("WEFT_LOG=info")
				for item := range strings.SplitSeq(test.spec, ",") {
					faulty = faulty.withRunFlags("--fault", item)
				}
				r := faulty.run(t, append([]string{exe}, strings.Fields(test.args)...)...)
				saw, took, _ := strings.Cut(r.stdout, "\n")
				if saw != test.want {
					t.Errorf("the program saw\n%s\nwant\n%s", saw, test.want)
				}
				var millis int
				if _, err := fmt.Sscanf(took, "%d ms", &millis); err != nil || millis < test.leastMillis {
					t.Errorf("sending took %q, want at least %d ms", took, test.leastMillis)
				}
				word, _, _ := strings.Cut(test.spec, "=")
				r.printed(t, `level=INFO msg="fault injected" fault=`+word)
				r.carried(t, traffic{"sends": 2})
			})
		}
	})
}

func TestFaultsThatAStockProgramRidesOut(t *testing.T) {
	eachLayout(t, func(t *testing.T, server, client site) {
		s := server.withEnv("WEFT_LOG=info").withRunFlags("--fault", "rnr=20%").serve(t, 18515, "ibv_rc_pingpong", "-e", "-c", "-n", "50")
		c := client.withEnv("WEFT_LOG=info").withRunFlags("--fault", "jitter=200us port-down=20 port-up=50ms").
			run(t, "ibv_rc_pingpong", "-e", "-c", "-n", "50", server.ip.String())
		c.carried(t, traffic{"sends": 50, "receives": 50})
		c.printed(t, "fault=port-down")
		s.wait(t).printed(t, "fault=rnr")
	})
}

func TestFaultEndsAStockProgram(t *testing.T) {
	eachLayout(t, func(t *testing.T, server, client site) {
		server.serve(t, 18515, "ibv_rc_pingpong", "-e")
		c := client.withRunFlags("--fault", "peer-death=10").start(t, "ibv_rc_pingpong", "-e", server.ip.String()).waitAny(t)
		if c.state.Success() {
			t.Error("the client outlived its peer")
		}
		c.printed(t, `Failed status .* \(12\)`) // IBV_WC_RETRY_EXC_ERR
		c.carried(t, traffic{"sends": 11, "receives": 10, "errors": 1})
	})
}

// This takes the connection manager's retry budget, 8.6 s.
func TestFaultEndsACMConnection(t *testing.T) {
	host := oneHost(t)
	s := host.serve(t, 7174, "rping", "-s", "-a", host.ip.String(), "-p", "7174")
	c := host.withRunFlags("--fault", "peer-death=6").start(t, "rping", "-c", "-a", host.ip.String(), "-p", "7174")
	c.awaitOutput(t, "failed status 12") // IBV_WC_RETRY_EXC_ERR
	s.awaitOutput(t, "DISCONNECT EVENT")
	s.waitAny(t).carried(t, traffic{"receives": 6, "reads": 3, "writes": 3})
}

func TestMisuseLogsOneLine(t *testing.T) {
	exe := compile(t, "misuse.c", "-libverbs")
	eachLinkAlone(t, func(t *testing.T, s site) {
		for mistake, want := range map[string][]string{
			"none":       nil,
			"lkey":       {"ibv_post_send: .*lkey.*unknown"},
			"state":      {"ibv_post_send: .*is in INIT.*needs RTS"},
			"send-queue": {"ibv_post_send: .*send queue is full"},
			"cq":         {"ibv_poll_cq: .*overflowed"},
			// This fails both ends, and the program is both.
			"rkey": {"ibv_post_send: .*rkey.*unknown", "the peer's ibv_post_send: .*rkey.*unknown"},
		} {
			t.Run(mistake, func(t *testing.T) {
				r := s.withEnv("WEFT_LOG=").run(t, exe, mistake)
				if lines := strings.Count(statsLine.ReplaceAllString(r.stderr, ""), "\n"); lines != len(want) {
					t.Errorf("%d lines were logged, want %d", lines, len(want))
				}
				for _, line := range want {
					r.printed(t, "(?m)^weft: "+line)
				}
			})
		}
	})
}
