package cli

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weft-rdma/weft/internal/perf"
	"github.com/weft-rdma/weft/internal/wire/stress"
)

type stressFlags struct {
	options               stress.Options
	config                perf.StressConfig
	node                  nodeFlags
	local, remote         string
	showParams, histogram bool
	asJSON, loopback      bool
}

func newRDSStress() *cobra.Command {
	var f stressFlags
	cmd := &cobra.Command{
		Use:   "rds-stress [flags] {-r ADDR | -s ADDR | --loopback}",
		Short: "Load a pair of RDS addresses, check every datagram, and measure",
		Long: `Exchange requests and acks between two ends, either of which may be Oracle's
rds-stress. The passive end (-r) starts first; the active end (-s) dictates the
options. The exit status is 0 only if nothing was lost, repeated, reordered or
corrupted and the peer stayed to the end. Ctrl-C ends the run and prints the summary.`,
		Example: `  weft rds-stress --loopback                           # both ends here, verified, for 2 s
  weft rds-stress --loopback -D 1M                     # the same, with an RDMA transfer for each request
  weft rds-stress -r 192.0.2.1                         # the passive end
  weft rds-stress -s 192.0.2.1 -v -q 64K -d 8 -T 10    # the active end`,
		Args: exactArgs(0),
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVarP(&f.local, "recv-addr", "r", "", "use this local `address`; without -s, wait on it for the active end")
	flags.StringVarP(&f.remote, "send-addr", "s", "", "be the active end, toward this `address`")
	flags.Uint16VarP(&f.options.Port, "port", "p", 4000, "TCP control `port`; the tasks bind the RDS ports after it")
	addNodeFlags(cmd, &f.node) // first, since here they do not exclude --loopback
	addLoopbackFlag(cmd, &f.loopback, "recv-addr", "send-addr")
	addAgreedFlags(flags, &f.options)
	flags.BoolVarP(&f.options.SummaryOnly, "report-summary", "z", false, "print the summary only")
	flags.BoolVarP(&f.config.MeasureCPU, "report-cpu", "c", false, "measure the whole machine's CPU use")
	flags.BoolVar(&f.showParams, "show-params", false, "print the options of the run")
	flags.BoolVar(&f.histogram, "show-histogram", false, "print a histogram of round-trip times")
	addJSONFlag(cmd, &f.asJSON)
	flags.UintVar(&f.config.ConnectRetries, "connect-retries", 0, "dial the passive end this many more `times`, a second apart")
	addTimeoutFlag(cmd, &f.config.Timeout, defaultTimeout, "fail if a task of the peer is silent for this long")
	addForeignFlags(cmd, foreignStressFlags()...)
	return cmd
}

// addAgreedFlags adds the flags on which both ends must agree, and resets those fields of o.
func addAgreedFlags(flags *pflag.FlagSet, o *stress.Options) {
	o.RequestSize, o.AckSize, o.CongestionMonitor = 1024, 0, true
	flags.VarP((*byteSize)(&o.RequestSize), "req-bytes", "q", "size of a request, up to 1M")
	flags.VarP((*byteSize)(&o.AckSize), "ack-bytes", "a", "size of an ack (default: the least, 63 for IPv4 and 96 for IPv6)")
	flags.Uint32VarP(&o.Depth, "depth", "d", 1, "`requests` in flight from each task to each task of the peer")
	flags.Uint16VarP(&o.Tasks, "tasks", "t", 1, "`number` of tasks at each end, each with its own socket")
	flags.VarP((*wholeSeconds)(&o.Seconds), "time", "T", fmt.Sprintf("measure for this many `seconds` (default: until Ctrl-C; %d with --loopback)", loopbackSeconds))
	flags.BoolVarP(&o.Verify, "verify", "v", false, "check payloads as well as headers (default with --loopback)")
	flags.BoolVarP(&o.OneWay, "one-way", "o", false, "only the active end sends requests")
	flags.Var((*zeroOrOne)(&o.CongestionMonitor), "use-cong-monitor", "wait for the congestion monitor rather than retry")
	addRDMAFlags(flags, &o.RDMA)
}

func foreignStressFlags() []foreignFlag {
	const alwaysNotified = "every transfer is notified, since that is how its outcome is checked; leave it out"
	return []foreignFlag{
		tosFlag,
		{name: "rdma-use-notify", neutral: "1", refusal: alwaysNotified},
		{name: "rdma-use-notifier", neutral: "1", refusal: alwaysNotified},
		{name: "async", refusal: "sends have no completion notices; leave it out"},
		{name: "reset", refusal: "use ss --kill on the TCP connection"},
		{name: "cancel-sent-to", refusal: "every run cancels what is left when it ends; leave it out"},
		{name: "abort-after", neutral: "0", refusal: "use timeout --signal KILL"},
		{name: "trace", shorthand: "V", refusal: "set WEFT_LOG=debug"},
		{name: "show-perfdata", refusal: "use --json"},
		{name: "show-outliers", neutral: "none", refusal: "use --show-histogram"},
		{name: "rtprio", shorthand: "R"},
		{name: "disable-inq"},
	}
}

func (f *stressFlags) run(cmd *cobra.Command) error {
	printer := newStressPrinter(cmd, f)
	var result *perf.StressResult
	err := completeRDMAOptions(cmd.Flags(), &f.options.RDMA, f.loopback || f.remote != "")
	if err == nil {
		f.config.Socket, err = f.node.config()
	}
	switch {
	case err != nil:
	case f.loopback:
		result, err = f.runLoopback(cmd, printer)
	case f.remote != "":
		if f.options.Passive, err = resolveHost(f.remote); err == nil {
			result, err = f.runActive(cmd, printer)
		}
	case f.local != "":
		result, err = f.runPassive(cmd, printer)
	default:
		return errors.New("give -r ADDR to wait on that address, -s ADDR to start a run toward it, or --loopback for both ends here")
	}
	if result == nil {
		return err
	}
	return errors.Join(err, printer.summary(result, err))
}

func (f *stressFlags) runActive(cmd *cobra.Command, printer *stressPrinter) (*perf.StressResult, error) {
	if hasPort(f.local) {
		return nil, fmt.Errorf("-r %s has a port; give that with -p", f.local)
	}
	o := f.options
	local, err := resolveSource(f.local, o.Passive)
	if err != nil {
		return nil, err
	}
	if o.Active = local.Addr(); f.local == "" && o.Active == o.Passive && isLoopback4(o.Passive) {
		o.Active = unusedLoopback() // both ends bind the same port numbers
	}
	if o.AckSize == 0 {
		o.AckSize = uint32(stress.FamilyOf(o.Passive).HeaderLen())
	}
	run, err := perf.DialStress(cmd.Context(), o, f.config)
	if err != nil {
		return nil, err
	}
	printer.status("connected to %v from %v", netip.AddrPortFrom(o.Passive, o.Port), o.Active)
	printer.start(run.Options)
	return run.Run(cmd.Context(), printer.interval)
}

func (f *stressFlags) runPassive(cmd *cobra.Command, printer *stressPrinter) (*perf.StressResult, error) {
	host, err := resolveHost(f.local)
	if err != nil {
		return nil, err
	}
	listener, err := perf.ListenStress(netip.AddrPortFrom(host, f.options.Port), f.config)
	if err != nil {
		return nil, err
	}
	printer.status("waiting for incoming connection on %v", listener.Addr())
	announce(cmd, listener.Addr())
	run, err := listener.Accept(cmd.Context(), func(proposed stress.Options) error {
		return checkAgreement(cmd.Flags(), activeFlags(proposed), "passive end", "active end")
	})
	if err != nil {
		return nil, err
	}
	printer.status("accepted connection from %v", run.Options.Active)
	printer.start(run.Options)
	return run.Run(cmd.Context(), printer.interval)
}

// activeFlags returns flags that print the active end's options.
func activeFlags(proposed stress.Options) *pflag.FlagSet {
	flags, shown := new(pflag.FlagSet), new(stress.Options)
	addAgreedFlags(flags, shown)
	*shown = proposed // only now, since adding the flags resets it
	return flags
}
