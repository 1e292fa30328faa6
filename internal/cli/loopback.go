package cli

import (
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// With --loopback a tool starts its other end by startPeer, on an address from
// unusedLoopback. That end calls announce once it can be reached.
const (
	peerFlag   = "loopback-peer"
	announceFD = 3
)

// addLoopbackFlag adds --loopback, which excludes the named flags because it picks the addresses itself.
func addLoopbackFlag(cmd *cobra.Command, loopback *bool, addressFlags ...string) {
	cmd.Flags().BoolVar(loopback, "loopback", false, "start the other end too, as a second process on this host")
	for _, name := range addressFlags {
		cmd.MarkFlagsMutuallyExclusive("loopback", name)
	}
}

func addPeerFlag(root *cobra.Command) {
	root.PersistentFlags().Bool(peerFlag, false, "")
	root.PersistentFlags().Lookup(peerFlag).Hidden = true
}

func isLoopbackPeer(cmd *cobra.Command) bool { return cmd.Flags().Changed(peerFlag) }

// announce tells the parent, if --loopback started this process, where to find it.
func announce(cmd *cobra.Command, addr netip.AddrPort) {
	if isLoopbackPeer(cmd) {
		parent := os.NewFile(announceFD, "parent")
		fmt.Fprint(parent, addr)
		_ = parent.Close()
	}
}

// announceListening tells the user, or else the parent, that a server can be reached.
// Standard output is left to the lines that the original tool prints.
func announceListening(cmd *cobra.Command, addr netip.AddrPort) {
	announce(cmd, addr)
	remark(cmd, "waiting for a client on %v", addr)
}

// remark prints a line on standard error, unless --loopback started this process.
func remark(cmd *cobra.Command, format string, args ...any) {
	if !isLoopbackPeer(cmd) {
		fmt.Fprintf(cmd.ErrOrStderr(), format+"\n", args...)
	}
}

// strangerRemarker returns what tells the user of a connection that a server has passed over.
func strangerRemarker(cmd *cobra.Command) func(error) {
	return func(err error) { remark(cmd, "still waiting: %s", escape(err.Error())) }
}

// givenFlags repeats the flags that the user gave, but for those named, as arguments for startPeer.
func givenFlags(cmd *cobra.Command, except ...string) (args []string) {
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		if flag.Name != "loopback" && !slices.Contains(except, flag.Name) {
			args = append(args, fmt.Sprintf("--%s=%v", flag.Name, flag.Value))
		}
	})
	return args
}

// A peer is the other end of a tool, running as a child process.
type peer struct {
	addr    netip.AddrPort
	process *exec.Cmd
	exited  chan struct{}
	failure error // set before exited is closed
}

// startPeer runs weft with args and waits for its announcement. A nil stdout discards the peer's output.
func startPeer(stdout io.Writer, args ...string) (*peer, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	announcement, childEnd, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer announcement.Close()
	p := &peer{exited: make(chan struct{}), process: &exec.Cmd{
		Path:        self,
		Args:        append(append([]string{"weft"}, args...), "--"+peerFlag),
		Stdout:      stdout,
		Stderr:      os.Stderr,
		ExtraFiles:  []*os.File{childEnd},
		SysProcAttr: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
	}}
	started := make(chan error)
	go p.routineRun(started)
	err = <-started
	_ = childEnd.Close()
	if err != nil {
		return nil, fmt.Errorf("start the other end: %w", err)
	}
	text, _ := io.ReadAll(announcement)
	if p.addr, err = netip.ParseAddrPort(string(text)); err != nil {
		p.kill()
		return nil, fmt.Errorf("the other end did not start: %v", p.process.ProcessState)
	}
	return p, nil
}

// routineRun keeps its thread, because Pdeathsig fires when the thread that forked ends.
func (p *peer) routineRun(started chan<- error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	err := p.process.Start()
	if started <- err; err == nil {
		p.failure = p.process.Wait()
		close(p.exited)
	}
}

func (p *peer) kill() {
	_ = p.process.Process.Kill()
	<-p.exited
}

// finish returns the verdict of both ends, given that of this one.
func (p *peer) finish(ours error) error {
	if ours != nil {
		p.kill()
		return ours
	}
	if <-p.exited; p.failure != nil {
		return fmt.Errorf("the other end failed: %w", p.failure)
	}
	return nil
}
