//go:build interop

package dropin

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weft-rdma/weft/test/interop/lab"
)

// A program runs in the background of a test.
type program struct {
	name           string
	cmd            *exec.Cmd
	stdout, stderr *os.File
	patience       time.Duration
	done           chan struct{}
}

// start starts a program. The end of the test kills it, and shows its output if the test failed.
func (s site) start(t testing.TB, argv ...string) *program {
	t.Helper()
	p := &program{
		name:     fmt.Sprintf("`%s` on %v", strings.Join(argv, " "), s.ip),
		cmd:      s.command(t, argv...),
		stdout:   outputFile(t),
		stderr:   outputFile(t),
		patience: s.patience,
		done:     make(chan struct{}),
	}
	p.cmd.Stdout, p.cmd.Stderr = p.stdout, p.stderr
	if err := p.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		_ = p.cmd.Wait() // the outcome is in ProcessState
		close(p.done)
	}()
	t.Cleanup(func() {
		<-p.done // t.Context has ended, which kills it
		if t.Failed() {
			t.Logf("%s: %v\n--- stdout\n%s--- stderr\n%s", p.name, p.cmd.ProcessState, tail(p.stdout), tail(p.stderr))
		}
	})
	return p
}

func outputFile(t testing.TB) *os.File {
	t.Helper()
	f, err := os.CreateTemp(t.TempDir(), "")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func contents(f *os.File) string {
	data, err := os.ReadFile(f.Name())
	if err != nil {
		return err.Error()
	}
	return string(data)
}

func tail(f *os.File) string {
	const shown = 16 << 10
	text := contents(f)
	return text[max(0, len(text)-shown):]
}

// await waits for cond, and fails the test if the program ends first.
func (p *program) await(t testing.TB, what string, cond func() bool) {
	t.Helper()
	lab.Await(t, p.name+" to "+what, func() bool {
		select {
		case <-p.done:
			if !cond() {
				t.Fatalf("%s ended, and did not %s", p.name, what)
			}
			return true
		default:
			return cond()
		}
	})
}

// awaitOutput waits for text on either output. C buffers stdout unless run by `stdbuf -oL`.
func (p *program) awaitOutput(t testing.TB, text string) {
	t.Helper()
	p.await(t, fmt.Sprintf("print %q", text), func() bool {
		return strings.Contains(contents(p.stdout), text) || strings.Contains(contents(p.stderr), text)
	})
}

// signal sends sig to `weft run`, or to a program that runs without it.
func (p *program) signal(t testing.TB, sig os.Signal) {
	t.Helper()
	if err := p.cmd.Process.Signal(sig); err != nil {
		t.Fatalf("signal %s: %v", p.name, err)
	}
}

// waitAny waits for the program to end, with any status.
func (p *program) waitAny(t testing.TB) result {
	t.Helper()
	select {
	case <-p.done:
	case <-time.After(p.patience):
		t.Fatalf("%s is still running after %v", p.name, p.patience)
	}
	return result{name: p.name, state: p.cmd.ProcessState, stdout: contents(p.stdout), stderr: contents(p.stderr)}
}

// wait waits for the program to end, and fails the test unless its status is 0.
func (p *program) wait(t testing.TB) result {
	t.Helper()
	r := p.waitAny(t)
	if !r.state.Success() {
		t.Fatalf("%s: %v", p.name, r.state)
	}
	return r
}

// A result is what a program left when it ended.
type result struct {
	name           string
	state          *os.ProcessState
	stdout, stderr string
}

// printed fails the test unless a regular expression matches in either output.
func (r result) printed(t testing.TB, pattern string) {
	t.Helper()
	if !regexp.MustCompile(pattern).MatchString(r.stdout + r.stderr) {
		t.Errorf("%s printed nothing that matches %q", r.name, pattern)
	}
}

// traffic holds counts by their names in the line of `weft run --stats`, such as "bytes_sent".
type traffic map[string]uint64

var statsLine = regexp.MustCompile(`weft: (processes=\d+(?: \w+=\d+)*)\n`)

// traffic returns the counts on the last line of statistics.
func (r result) traffic(t testing.TB) traffic {
	t.Helper()
	lines := statsLine.FindAllStringSubmatch(r.stderr, -1)
	if lines == nil {
		t.Fatalf("%s printed no statistics", r.name)
	}
	counts := traffic{}
	for field := range strings.FieldsSeq(lines[len(lines)-1][1]) {
		name, digits, _ := strings.Cut(field, "=")
		n, err := strconv.ParseUint(digits, 10, 64)
		if err != nil {
			t.Fatalf("%s: %v", r.name, err)
		}
		counts[name] = n
	}
	return counts
}

// carried fails the test unless Weft carried at least so much for the program.
func (r result) carried(t testing.TB, atLeast traffic) {
	t.Helper()
	counts := r.traffic(t)
	for name, want := range atLeast {
		if got := counts[name]; got < want {
			t.Errorf("%s: Weft counted %s=%d, want at least %d", r.name, name, got, want)
		}
	}
}
