package cli

import (
	"encoding/json"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/weft-rdma/weft/internal/testcert"
)

func TestMain(m *testing.M) {
	run := func() { os.Exit(Main(os.Args)) }
	programs := map[string]func(){"weft": run}
	_, linkNames := newRoot()
	for _, name := range linkNames {
		programs[name] = run
	}
	testscript.Main(m, programs)
}

// TestScripts runs every script over each transport. $A, $B and $C are loopback addresses that nothing else uses.
func TestScripts(t *testing.T) {
	for transport, shm := range map[string]string{"shm": "on", "tcp": "off"} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			testscript.Run(t, testscript.Params{
				Dir:                 "testdata",
				RequireExplicitExec: true,
				Deadline:            time.Now().Add(3 * time.Minute),
				Cmds:                map[string]func(*testscript.TestScript, bool, []string){"await": await, "isjson": isJSON, "certify": certify},
				Condition:           func(name string) (bool, error) { return name == transport, nil },
				Setup: func(env *testscript.Env) error {
					env.Setenv("A", unusedLoopback().String())
					env.Setenv("B", unusedLoopback().String())
					env.Setenv("C", unusedLoopback().String())
					env.Setenv("WEFT_SHM", shm)
					env.Setenv("GORACE", "atexit_sleep_ms=0")
					return nil
				},
			})
		})
	}
}

// await REGEXP FILE waits until a background process has written a match.
func await(ts *testscript.TestScript, _ bool, args []string) {
	pattern := regexp.MustCompile("(?m)" + args[0])
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(5 * time.Millisecond) {
		content, _ := os.ReadFile(ts.MkAbs(args[1]))
		if pattern.Match(content) {
			return
		}
		if time.Now().After(deadline) {
			ts.Fatalf("no match for %q in:\n%s", args[0], content)
		}
	}
}

// certify NAME=ADDR... writes NAME.crt, NAME.key and NAME-ca.crt for each, all from one new authority.
func certify(ts *testscript.TestScript, _ bool, args []string) {
	ca := testcert.NewCA(scriptFailer{ts})
	for _, arg := range args {
		name, addr, _ := strings.Cut(arg, "=")
		ca.Issue(netip.MustParseAddr(addr)).Write(ts.MkAbs("."), name)
	}
}

type scriptFailer struct{ *testscript.TestScript }

func (f scriptFailer) Fatal(args ...any) { f.Fatalf("%v", args) }

// isjson FILE checks that it holds exactly one JSON document.
func isJSON(ts *testscript.TestScript, _ bool, args []string) {
	if !json.Valid([]byte(ts.ReadFile(args[0]))) {
		ts.Fatalf("%s is not JSON", args[0])
	}
}
