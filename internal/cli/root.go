// Package cli holds the flags and the printing of the weft command, a file per tool.
package cli

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
)

// Main runs the command line args, whose first element names the program, and returns the exit status.
func Main(args []string) int {
	root := &cobra.Command{
		Use:   "weft",
		Short: "Reliable datagrams (RDS) between processes and hosts, with no kernel module or root",
		Example: `  weft rds-stress --loopback          # check and measure this machine
  weft recv 192.0.2.1:4000 > copy     # on one host
  weft send 192.0.2.1:4000 original   # on another`,
		SilenceUsage:     true,
		SilenceErrors:    true,
		PersistentPreRun: func(cmd *cobra.Command, _ []string) { cmd.SetContext(untilSignal(cmd)) },
	}
	addPeerFlag(root)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	rdsTools := []*cobra.Command{newRDSInfo(), newRDSPing(), newRDSStress()}
	root.AddCommand(rdsTools...)
	root.AddCommand(newSend(), newRecv(), newNode(), newVersion())

	program, args := filepath.Base(args[0]), args[1:]
	if slices.ContainsFunc(rdsTools, func(tool *cobra.Command) bool { return tool.Name() == program }) {
		args = append([]string{program}, args...)
	}
	if slices.Equal(args, []string{"--version"}) {
		args = []string{"version"}
	}
	root.SetArgs(args)
	cmd, err := root.ExecuteC()
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %s\n", cmd.CommandPath(), escape(oneLine(err.Error())))
		return 1
	}
	return 0
}

// oneLine joins lines, so that no peer's text can pose as a line of ours.
func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }

// untilSignal returns a context that the first Ctrl-C or SIGTERM ends. A second one kills the process.
func untilSignal(cmd *cobra.Command) context.Context {
	signals := []os.Signal{syscall.SIGTERM}
	if isLoopbackPeer(cmd) {
		signal.Ignore(os.Interrupt) // the terminal sends it to both processes, and the parent decides
	} else {
		signals = append(signals, os.Interrupt)
	}
	ctx, restore := signal.NotifyContext(cmd.Context(), signals...)
	// timeout(1) signals the process and then its group, which must count as one signal.
	context.AfterFunc(ctx, func() { time.AfterFunc(250*time.Millisecond, restore) })
	return ctx
}

// wantArgs checks the number of arguments, and shows the usage line if it is wrong.
func wantArgs(cmd *cobra.Command, args []string, least, most int) error {
	if len(args) < least || len(args) > most {
		return fmt.Errorf("wrong number of arguments; usage: %s", cmd.UseLine())
	}
	return nil
}

func exactArgs(n int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error { return wantArgs(cmd, args, n, n) }
}
