// Package cli holds the flags and the printing of the weft command, a file per tool.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/inventory"
	"github.com/weft-rdma/weft/internal/launch"
)

// A group is a heading of the help and its commands.
type group struct {
	title     string
	commands  []*cobra.Command
	ofedNames bool // each also runs through a link that has its name
}

func newGroups() []group {
	return []group{
		{"Unmodified programs", []*cobra.Command{newRun(), newEnv()}, false},
		{"Devices", newDeviceTools(os.DirFS(inventory.SysfsDir)), true},
		{"RDMA connectivity", append(newPingpongs(), newRping()), true},
		{"RDMA performance", newPerftestTools(), true},
		{"Reliable datagrams (RDS)", []*cobra.Command{newRDSInfo(), newRDSPing(), newRDSStress()}, true},
		{"Files and nodes, on RDS", []*cobra.Command{newSend(), newRecv(), newNode()}, false},
	}
}

// newRoot returns the weft command, and the names of the tools that a link can run.
func newRoot() (root *cobra.Command, linkNames []string) {
	root = &cobra.Command{
		Use:   "weft",
		Short: "RDMA and reliable datagrams between processes and hosts, with no adapter, kernel module or root",
		Long: `Weft gives any Linux machine RDMA and reliable datagrams (RDS), with no adapter,
kernel module or root. It uses shared memory within a host, and iWARP or RDS on
TCP between hosts. The tools that have OFED's names take the originals' flags,
and also run through a link with that name.`,
		Example: `  weft ibv_devinfo                    # describe the devices
  weft run mpirun -n 2 ./app          # give any program an RDMA device
  weft ib_write_bw --loopback         # measure RDMA on this machine
  weft rping -s                       # on one host
  weft rping -c -a 192.0.2.1 -C 3 -v  # on another
  weft recv 192.0.2.1:4000 > copy     # on one host
  weft send 192.0.2.1:4000 original   # on another`,
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRun: func(cmd *cobra.Command, _ []string) {
			cmd.SetContext(untilSignal(cmd))
			expectJSON(cmd)
		},
	}
	addPeerFlag(root)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", explainFlagError(err), cmd.CommandPath())
	})
	for _, g := range newGroups() {
		root.AddGroup(&cobra.Group{ID: g.title, Title: g.title + ":"})
		for _, cmd := range g.commands {
			cmd.GroupID = g.title
			root.AddCommand(cmd)
			if g.ofedNames {
				linkNames = append(linkNames, cmd.Name())
			}
		}
	}
	root.AddCommand(newVersion())
	return root, linkNames
}

// Main runs the command line args, whose first element names the program, and returns the exit status.
func Main(args []string) int {
	root, linkNames := newRoot()
	program, args := filepath.Base(args[0]), args[1:]
	if slices.Contains(linkNames, program) {
		args = append([]string{program}, args...)
	}
	if slices.Equal(args, []string{"--version"}) {
		args = []string{"version"}
	}
	root.SetArgs(args)
	cmd, err := root.ExecuteC()
	if err != nil {
		printError(cmd, errors.Join(err, ensureJSON(cmd, err)))
		if notStarted, ok := errors.AsType[*launch.StartError](err); ok {
			return notStarted.ExitStatus()
		}
		return 1
	}
	return 0
}

func printError(cmd *cobra.Command, err error) {
	fmt.Fprintf(cmd.ErrOrStderr(), "%s: %s\n", cmd.CommandPath(), escape(oneLine(err.Error())))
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
