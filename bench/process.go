package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// grace is how long a run may take beyond its plan before it counts as hung.
const grace = 30 * time.Second

var errHung = errors.New("the run hung")

// A group is the processes of one run. The first failure kills them all and
// turns every later step into a no-op, so callers check once, at finish.
type group struct {
	ctx   context.Context
	fail  context.CancelCauseFunc
	timer *time.Timer
	procs []*process
	wg    sync.WaitGroup
}

// A process is a child that the harness talks to in lines.
type process struct {
	group   *group
	pid     int
	in, out *os.File
	lines   *bufio.Scanner
}

func newGroup(ctx context.Context, planned time.Duration) *group {
	g := new(group)
	g.ctx, g.fail = context.WithCancelCause(ctx)
	g.timer = time.AfterFunc(2*planned+grace, func() { g.fail(errHung) })
	return g
}

// start runs argv with env added, confined to cpus from its first instruction.
func (g *group) start(argv, env []string, cpus []int) *process {
	return g.startCommand(g.command(argv, env), cpus)
}

// startTool is start for a program that has children of its own, and that reports on both its outputs.
func (g *group) startTool(argv, env []string, cpus []int) *process {
	cmd := g.command(argv, env)
	cmd.Stderr = nil // launch joins it to the standard output
	cmd.SysProcAttr.Setpgid = true
	// mpirun and linux-peer end what they started elsewhere, unless they are killed outright.
	cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGTERM) }
	cmd.WaitDelay = 5 * time.Second
	return g.startCommand(cmd, cpus)
}

func (g *group) command(argv, env []string) *exec.Cmd {
	cmd := exec.CommandContext(g.ctx, argv[0], argv[1:]...)
	// An inherited WEFT_SHM=off would silently turn same-host rows into TCP.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "WEFT_SHM=") })
	cmd.Env = append(cmd.Env, env...)
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.WaitDelay = time.Second
	cmd.Cancel = func() error {
		if errors.Is(context.Cause(g.ctx), errHung) && slices.Contains(argv, childArg) {
			return cmd.Process.Signal(syscall.SIGQUIT) // Go prints where it is stuck
		}
		return cmd.Process.Kill()
	}
	return cmd
}

func (g *group) startCommand(cmd *exec.Cmd, cpus []int) *process {
	p := &process{group: g}
	g.procs = append(g.procs, p)
	started := make(chan struct{})
	g.wg.Go(func() {
		// The child inherits this thread's affinity, and gets Pdeathsig when this
		// thread ends. So keep the thread while the child lives, and never reuse it.
		runtime.LockOSThread()
		err := p.launch(cmd, cpus)
		if err != nil {
			g.fail(err)
		}
		close(started)
		if err != nil {
			return
		}
		if err := cmd.Wait(); err != nil {
			g.fail(fmt.Errorf("process %d: %w", p.pid, err))
		}
	})
	<-started
	return p
}

// launch makes its own pipes because Wait closes exec's, unread output and all.
func (p *process) launch(cmd *exec.Cmd, cpus []int) error {
	if err := pinThread(cpus...); err != nil {
		return err
	}
	stdin, in, err := os.Pipe()
	if err != nil {
		return err
	}
	defer stdin.Close()
	p.in = in
	out, stdout, err := os.Pipe()
	if err != nil {
		return err
	}
	defer stdout.Close()
	p.out, p.lines = out, bufio.NewScanner(out)
	cmd.Stdin, cmd.Stdout = stdin, stdout
	if cmd.Stderr == nil {
		cmd.Stderr = stdout
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	p.pid = cmd.Process.Pid
	return nil
}

func (p *process) writeLine(s string) {
	if _, err := fmt.Fprintln(p.in, s); err != nil {
		p.lost(err)
	}
}

func (p *process) readLine() string {
	if p.group.ctx.Err() != nil {
		return ""
	}
	if !p.lines.Scan() {
		p.lost(io.ErrUnexpectedEOF)
	}
	return p.lines.Text()
}

// readAll returns what the process prints until it exits.
func (p *process) readAll() string {
	b, err := io.ReadAll(p.out)
	if err != nil {
		p.lost(err)
	}
	return string(b)
}

// runTool returns all that one program prints.
func runTool(ctx context.Context, planned time.Duration, argv, env []string, cpus []int) (string, error) {
	g := newGroup(ctx, planned)
	defer g.kill()
	out := g.startTool(argv, env, cpus).readAll()
	if err := g.finish(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, out)
	}
	return out, nil
}

func (p *process) lost(err error) {
	p.group.sleep(time.Second) // its exit status says more than a broken pipe
	p.group.fail(fmt.Errorf("process %d: %w", p.pid, err))
}

func readLines(procs []*process) []string {
	lines := make([]string, len(procs))
	for i, p := range procs {
		lines[i] = p.readLine()
	}
	return lines
}

// dismiss closes the input of procs, and returns once they have exited.
func dismiss(procs []*process) {
	for _, p := range procs {
		_ = p.in.Close()
	}
	for _, p := range procs {
		if p.group.err() == nil {
			p.readAll()
		}
	}
}

func (g *group) sleep(d time.Duration) {
	select {
	case <-g.ctx.Done():
	case <-time.After(d):
	}
}

// err returns the first failure so far.
func (g *group) err() error { return context.Cause(g.ctx) }

// finish closes the children's input, which asks them to exit, and waits.
func (g *group) finish() error {
	for _, p := range g.procs {
		_ = p.in.Close()
	}
	g.wg.Wait()
	return g.err()
}

// kill ends whatever still runs, and releases the group.
func (g *group) kill() {
	g.timer.Stop()
	g.fail(nil)
	_ = g.finish()
	for _, p := range g.procs {
		_ = p.out.Close()
	}
}

// pinThread confines the calling thread, which must be locked, to cpus.
func pinThread(cpus ...int) error {
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		return fmt.Errorf("pin to CPUs %v: %w", cpus, err)
	}
	return nil
}
