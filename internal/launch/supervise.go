package launch

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"

	"github.com/weft-rdma/weft/internal/tally"
)

const statsPrefix = "stats-"

// Supervise runs a program as a child, passing signals on to it. It returns how the program
// ended, and the traffic of all its descendants until then.
func (p *Plan) Supervise(args []string) (syscall.WaitStatus, tally.Counts, error) {
	stats, err := p.state.newStats()
	if err != nil {
		return 0, nil, fmt.Errorf("keep the counters of --stats: %w", err)
	}
	defer os.RemoveAll(string(stats))

	status, err := p.runChild(args, p.environ(Variable{tally.StatsVariable, string(stats)}))
	if err != nil {
		return 0, nil, err
	}
	counts, err := stats.Read(tally.Stats)
	if outer := os.Getenv(tally.StatsVariable); outer != "" {
		_ = tally.Dir(outer).NewContributor().Publish(counts) // that run may have ended
	}
	if err != nil {
		p.warn(fmt.Errorf("the counters of --stats are lost: %w", err))
	}
	return status, counts, nil
}

func (d stateDir) newStats() (tally.Dir, error) {
	if d == "" {
		return "", errors.New("no temporary directory can be written")
	}
	dir, err := os.MkdirTemp(string(d), statsPrefix)
	if err != nil {
		return "", err
	}
	for _, name := range tally.Stats {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(tally.Zero), 0o600); err != nil {
			return "", errors.Join(err, os.RemoveAll(dir))
		}
	}
	return tally.Dir(dir), nil
}

// runChild leaves the program in this process group, so the terminal treats it as it would without us.
func (p *Plan) runChild(args, env []string) (syscall.WaitStatus, error) {
	// The kernel sends Pdeathsig when the thread that forked ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	signals := catchSignals()
	var child *os.Process
	err := p.start(args, func(path string, args []string) (err error) {
		child, err = os.StartProcess(path, args, &os.ProcAttr{
			Env: env, Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}, Sys: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
		})
		return errors.Unwrap(err)
	})
	if err != nil {
		return 0, err
	}
	go forwardSignals(signals, child)
	state, err := child.Wait()
	if err != nil {
		return 0, err
	}
	return state.Sys().(syscall.WaitStatus), nil
}
