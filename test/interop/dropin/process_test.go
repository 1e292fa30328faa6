//go:build interop

package dropin

import (
	"os"
	"regexp"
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

func TestRequestsCrossFromC(t *testing.T) {
	runScenarios(t, "posting.c", func(t *testing.T, _ string, r result) {
		r.carried(t, traffic{"sends": 1, "receives": 1})
	})
}
