//go:build interop

package dropin

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weft-rdma/weft/test/interop/lab"
)

const (
	packagedSuite = "/usr/share/doc/rdma-core/tests" // from python3-pyverbs
	suitePatience = 4 * time.Minute

	// rxe passes 86 or 87 with Linux 6.12. Far fewer would mean that the comparison proves nothing.
	leastRxePasses = 80
)

// skippedUnlikeRxe has the tests that rxe passes and Weft need not. docs/drop-in.md names them too.
var skippedUnlikeRxe = map[string]string{
	"test_addr.AHTest.test_create_ah_roce": "it is for Ethernet ports, and weft0's link layer is InfiniBand",
}

// A verdict is a line from testdata/rdma_core_suite.py.
type verdict struct {
	Test    string `json:"test"`
	Outcome string `json:"outcome"` // "pass", "skip" or "fail"
	Detail  string `json:"detail"`
}

func (v verdict) passed() bool { return v.Outcome == "pass" }

func TestRdmaCoreSuite(t *testing.T) {
	suite := []string{"/usr/bin/python3", "-B", share(t, "testdata/rdma_core_suite.py"), unpackSuite(t)}
	onRxe := runOnRxe(t, suite)
	check := func(t *testing.T, s site) {
		t.Helper()
		r := s.withPatience(suitePatience).run(t, append(suite, "--dev", "weft0")...)
		r.carried(t, traffic{"sends": 1000, "receives": 1000, "writes": 500, "reads": 200, "atomics": 400})
		compareWithRxe(t, parseVerdicts(t, "Weft", r.stdout), onRxe)
	}
	t.Run("shared-memory", func(t *testing.T) { check(t, oneHost(t)) })
	t.Run("network", func(t *testing.T) {
		s, _ := twoHosts(t)
		check(t, s.withEnv("WEFT_SHM=off"))
	})
}

func compareWithRxe(t *testing.T, onWeft, onRxe map[string]verdict) {
	t.Helper()
	for name, rxe := range onRxe {
		weft, ran := onWeft[name]
		_, excused := skippedUnlikeRxe[name]
		switch {
		case !ran:
			t.Errorf("%s did not run", name)
		case weft.Outcome == "fail":
			t.Errorf("%s failed:\n%s", name, weft.Detail)
		case weft.passed() && excused:
			t.Errorf("%s passes, so take it off the list of exceptions", name)
		case !weft.passed() && !excused && (rxe.passed() || passesUnlikeRxe(name)):
			t.Errorf("%s must pass, and was skipped: %s", name, weft.Detail)
		}
	}
}

// passesUnlikeRxe reports whether a test is of something that the drop-in has and rxe lacks.
func passesUnlikeRxe(name string) bool {
	return strings.HasPrefix(name, "test_rdmacm.") || strings.HasPrefix(name, "test_mr.MRTest.")
}

func runOnRxe(t *testing.T, suite []string) map[string]verdict {
	t.Helper()
	guest := lab.Linux(t).Guest
	guest.Run(t, "peer", "rxe", "eth0")
	ctx, cancel := context.WithTimeout(t.Context(), suitePatience)
	defer cancel()
	const ipv4GID = "1"
	out, err := guest.Command(ctx, append(suite, "--dev", "rxe0", "--gid", ipv4GID)...).CombinedOutput()
	if err != nil {
		t.Fatalf("the suite on rxe: %v\n%s", err, out)
	}
	verdicts := parseVerdicts(t, "rxe", string(out))
	if passes := tally(verdicts)["pass"]; passes < leastRxePasses {
		t.Fatalf("rxe passed only %d tests\n%s", passes, out)
	}
	return verdicts
}

func parseVerdicts(t *testing.T, device, output string) map[string]verdict {
	t.Helper()
	verdicts := map[string]verdict{}
	for line := range strings.Lines(output) {
		var v verdict
		if json.Unmarshal([]byte(line), &v) != nil { // the tests print too
			t.Logf("%s: %s", device, strings.TrimSpace(line))
			continue
		}
		verdicts[v.Test] = v
	}
	t.Logf("%s: %d tests: %v", device, len(verdicts), tally(verdicts))
	return verdicts
}

func tally(verdicts map[string]verdict) map[string]int {
	counts := map[string]int{}
	for _, v := range verdicts {
		counts[v.Outcome]++
	}
	return counts
}

// unpackSuite returns a directory that has the suite, which Debian partly compresses, as "tests".
func unpackSuite(t *testing.T) string {
	t.Helper()
	files, _ := filepath.Glob(packagedSuite + "/*.py*") // the pattern is valid
	if len(files) == 0 {
		t.Fatalf("%s is empty: install python3-pyverbs, with its documentation", packagedSuite)
	}
	root := userDir(t)
	if err := os.Mkdir(filepath.Join(root, "tests"), 0o755); err != nil {
		t.Fatal(err)
	}
	for _, file := range files {
		name, compressed := strings.CutSuffix(filepath.Base(file), ".gz")
		source, err := os.ReadFile(file)
		if err == nil && compressed {
			source, err = gunzip(source)
		}
		if err == nil {
			err = os.WriteFile(filepath.Join(root, "tests", name), source, 0o644)
		}
		if err != nil {
			t.Fatalf("unpack %s: %v", file, err)
		}
	}
	return root
}

func gunzip(data []byte) ([]byte, error) {
	r, err := gzip.NewReader(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}

func TestCallsThatRdmaCoreSuiteOmits(t *testing.T) {
	runScenarios(t, "objects.c", func(t *testing.T, _ string, r result) {
		r.carried(t, traffic{"sends": 1, "receives": 1})
	})
}
