package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/launch"
	"github.com/weft-rdma/weft/internal/tally"
)

func newRun() *cobra.Command {
	var options launch.Options
	var stats bool
	cmd := &cobra.Command{
		Use:   "run [flags] PROGRAM [ARGS...]",
		Short: "Run a libibverbs, librdmacm, RDS or MPI program on Weft's device",
		Long: `Run a dynamically linked program with Weft's libibverbs, librdmacm and AF_RDS
sockets in place of the system's. Its children inherit them. Open MPI and UCX are
told to use the device, unless you have chosen otherwise.

Everything after PROGRAM is the program's, and so is the exit status. That is 127
if the program is not found, and 126 if it cannot be run.

The words of --fault, which acts on queue pairs and not on AF_RDS sockets:
  seed=7  delay=2ms  jitter=1ms  loss=1%  rnr=5%
  qp-error=N  peer-death=N  port-down=N  port-up=2s  off`,
		Example: `  weft run ibv_devinfo
  weft run --stats mpirun -n 2 ./app
  weft run sh -c 'ib_send_bw & sleep 1; ib_send_bw localhost'`,
		Args: func(cmd *cobra.Command, args []string) error { return wantArgs(cmd, args, 1, len(args)) },
		// The root's would catch signals, and so change which ones the program inherits as ignored.
		PersistentPreRun: func(*cobra.Command, []string) {},
		RunE: func(cmd *cobra.Command, args []string) error {
			plan, err := launch.Prepare(options)
			if err != nil {
				return err
			}
			if !stats {
				return plan.Exec(args)
			}
			status, counts, err := plan.Supervise(args)
			if err != nil {
				return err
			}
			if counts != nil {
				fmt.Fprintln(cmd.ErrOrStderr(), tally.StatsLine(counts))
			}
			launch.ExitAs(status)
			return nil
		},
	}
	cmd.Flags().SetInterspersed(false)
	cmd.Flags().BoolVar(&stats, "stats", false, "end by printing the operations and bytes that went through Weft")
	addLaunchFlags(cmd, &options)
	return cmd
}

func addLaunchFlags(cmd *cobra.Command, options *launch.Options) {
	cmd.Flags().StringArrayVar(&options.Faults, "fault", nil, "inject the fault that `spec` describes; may be repeated")
	options.Warn = func(err error) { printError(cmd, fmt.Errorf("warning: %w", err)) }
}
