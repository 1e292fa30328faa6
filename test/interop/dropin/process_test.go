//go:build interop

package dropin

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

// runScenarios runs each scenario of a program built on testdata/endpoint.h, over shared memory and over TCP.
func runScenarios(t *testing.T, source string, check func(t *testing.T, scenario string, r result), libraries ...string) {
	t.Helper()
	text, err := os.ReadFile("testdata/" + source)
	if err != nil {
		t.Fatal(err)
	}
	scenarios := regexp.MustCompile(`\bSCENARIO\((\w+)\)`).FindAllStringSubmatch(string(text), -1)
	if scenarios == nil {
		t.Fatalf("%s has no scenarios", source)
	}
	binary, host := compile(t, source, append(libraries, "-libverbs", "-pthread")...), oneHost(t)
	for _, scenario := range scenarios {
		for _, sharedMemory := range []string{"on", "off"} {
			t.Run(scenario[1]+"/shm-"+sharedMemory, func(t *testing.T) {
				check(t, scenario[1], host.withEnv("WEFT_SHM="+sharedMemory).run(t, binary, scenario[1]))
			})
		}
	}
}

func TestProgramKeepsItsForksSignalsAndThreads(t *testing.T) {
	runScenarios(t, "process.c", func(t *testing.T, scenario string, r result) {
		switch scenario {
		case "child_does_not_hide_death":
			r.carried(t, traffic{"sends": 1, "errors": 1})
			return
		case "handles_over_fork":
			r.printed(t, `weft: ibv_post_send: .*inherited over fork`)
		}
		r.carried(t, traffic{"sends": 200, "receives": 200})
	})
}

func TestProgramCannotCloseWeftsDescriptors(t *testing.T) {
	runScenarios(t, "descriptors.c", func(t *testing.T, scenario string, r result) {
		if scenario == "only_a_child_replaces" {
			r.printed(t, `weft: dup2: descriptor \d+ is Weft's`)
		}
		r.carried(t, traffic{"receives": 10, "datagrams_received": 1})
	}, "-lrdmacm")
}

func TestFaultsSayOnceThatTheySpareRDS(t *testing.T) {
	const script = `import socket
for port in 4000, 4001: socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET).bind(("127.0.0.1", port))`
	r := oneHost(t).withRunFlags("--fault", "loss=1%").run(t, "python3", "-c", script)
	if strings.Count(r.stderr, "do not apply to AF_RDS") != 1 {
		t.Errorf("it printed %q", r.stderr)
	}
}

func TestLimitsAreNamed(t *testing.T) {
	s := oneHost(t)
	s.run(t, "sh", "-c", "ulimit -v 500000; ! ibv_devices").printed(t, "weft: cannot start: .*ulimit -v")
	s.run(t, "sh", "-c", "ulimit -f 8; ! ibv_rc_pingpong 127.0.0.1").printed(t, "RLIMIT_FSIZE")
	const locked = `import ctypes
assert ctypes.CDLL(None).mlockall(2) == 0 # MCL_FUTURE
assert ctypes.CDLL(None).ibv_get_device_list(None) == 0`
	s.run(t, "sh", "-c", `ulimit -l 64; exec python3 -c "$0"`, locked).printed(t, "weft: cannot start: .*ulimit -l")
}

func TestRequestsCrossFromC(t *testing.T) {
	runScenarios(t, "posting.c", func(t *testing.T, _ string, r result) {
		r.carried(t, traffic{"sends": 1, "receives": 1})
	})
}
