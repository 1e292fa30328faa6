//go:build interop

package dropin

import (
	"os"
	"regexp"
	"testing"
)

func TestDocumentedGateWantsTrafficThatArrived(t *testing.T) {
	manual, err := os.ReadFile(moduleRoot + "/docs/drop-in.md")
	if err != nil {
		t.Fatal(err)
	}
	command := regexp.MustCompile(`grep -E '(.*)' test.log`).FindSubmatch(manual)
	if command == nil {
		t.Fatal("the recipe has no gate")
	}
	gate := regexp.MustCompile("(?m)" + string(command[1]))
	s, binary := oneHost(t), compile(t, "gate.c", "-libverbs")
	for scenario, want := range map[string]bool{"idle": false, "received": true, "written": true, "refused": false} {
		if r := s.run(t, binary, scenario); gate.MatchString(r.stderr) != want {
			t.Errorf("%s: the gate's verdict on %q is not %v", scenario, r.stderr, want)
		}
	}
}

func TestValgrindPassesACorrectProgram(t *testing.T) {
	binary := compile(t, "gate.c", "-libverbs")
	oneHost(t).run(t, "valgrind", "-q", "--error-exitcode=9", binary, "received").carried(t, traffic{"receives": 1})
}

func TestLackOfAddressIsNamed(t *testing.T) {
	a, b := twoHosts(t)
	a, b = a.withEnv("WEFT_ADDR=", "WEFT_SHM=off"), b.withEnv("WEFT_ADDR=", "WEFT_SHM=off")
	a.serve(t, 18515, "ibv_rc_pingpong", "-e")
	b.start(t, "ibv_rc_pingpong", "-e", a.ip.String()).waitAny(t).printed(t, "WEFT_ADDR")
}
