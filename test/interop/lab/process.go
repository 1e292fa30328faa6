//go:build interop

package lab

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A Process is a program running in the background of a test.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}
	err  error // set before done is closed
}

// Start starts cmd, which comes from [Host.Command]. The end of the test kills
// it, and shows the last of its standard error if the test failed.
func Start(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	p := &Process{cmd: cmd, done: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		close(p.done)
	}()
	t.Cleanup(func() {
		p.Kill()
		if bytes.Contains(stderr.Bytes(), []byte("WARNING: DATA RACE")) {
			t.Errorf("%v found a data race", p)
		}
		if t.Failed() && stderr.Len() > 0 {
			const shown = 16 << 10
			t.Logf("standard error of %v:\n%s", p, stderr.Bytes()[max(0, stderr.Len()-shown):])
		}
	})
	return p
}

func (p *Process) String() string { return "`" + strings.Join(p.cmd.Args, " ") + "`" }

// PID returns the ID of a process in a namespace.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Starve leaves a process in a namespace next to no processor time for the
// length of d: it gets the lowest priority, beside a loop that never sleeps.
func (p *Process) Starve(t testing.TB, d time.Duration) {
	t.Helper()
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		t.Fatal(err)
	}
	cpu := 0
	for !allowed.IsSet(cpu) {
		cpu++
	}
	run := func(argv ...string) {
		t.Helper()
		if _, err := output(command(t.Context(), append(argv, strconv.Itoa(p.PID()))...)); err != nil {
			t.Fatal(err)
		}
	}
	rival := Start(t, command(t.Context(), "taskset", "--cpu-list", strconv.Itoa(cpu), "sh", "-c", "while :; do :; done"))
	run("taskset", "--all-tasks", "--pid", "--cpu-list", strconv.Itoa(cpu))
	run("chrt", "--all-tasks", "--idle", "--pid", "0")
	time.Sleep(d)
	rival.Kill()
	run("chrt", "--all-tasks", "--other", "--pid", "0")
}

// Stop freezes a process in a namespace with SIGSTOP, and returns once it is
// frozen. Signals do not reach into the guest.
func (p *Process) Stop(t testing.TB) (resume func()) {
	t.Helper()
	signal := func(sig os.Signal) {
		t.Helper()
		if err := p.cmd.Process.Signal(sig); err != nil {
			t.Fatalf("signal %v: %v", p, err)
		}
	}
	signal(unix.SIGSTOP)
	Await(t, "SIGSTOP to take effect", func() bool {
		var info unix.Siginfo
		err := unix.Waitid(unix.P_PID, p.cmd.Process.Pid, &info, unix.WSTOPPED|unix.WNOHANG, nil)
		return err == nil && info.Signo != 0
	})
	return func() { signal(unix.SIGCONT) }
}

// Kill ends the process and waits for it. One in the guest may last a moment longer.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // fails only if it has gone already
	<-p.done
}

// Wait fails the test unless the process exits with status 0 within [Patience].
func (p *Process) Wait(t testing.TB) {
	t.Helper()
	select {
	case <-p.done:
		if p.err != nil {
			t.Fatalf("%v: %v", p, p.err)
		}
	case <-time.After(Patience):
		t.Fatalf("%v is still running after %v", p, Patience)
	}
}

// atExit arranges for a command to run when now is called or this process dies,
// whichever comes first. Deferred calls would miss a timeout, a panic in another
// goroutine and Ctrl-C, so a shell outside our process group waits on a pipe.
func atExit(argv ...string) (now func() error, err error) {
	const script = `trap '' PIPE; read -r _; exec "$@"`
	var out bytes.Buffer
	cmd := exec.Command("sh", append([]string{"-c", script, "sh"}, argv...)...) //nolint:noctx // it must outlive every context
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Stdout, cmd.Stderr = &out, &out
	lifeline, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return func() error {
		_ = lifeline.Close()
		if err := cmd.Wait(); err != nil {
			return fmt.Errorf("%s: %w\n%s", strings.Join(argv, " "), err, &out)
		}
		return nil
	}, nil
}
