package cli

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/pingpong"
	"github.com/weft-rdma/weft/verbs"
)

// pingpongTimeout is short because it is all that ends a run whose message was lost.
const pingpongTimeout = 10 * time.Second

type pingpongFlags struct {
	options          pingpong.Options
	size             byteSize
	bind             string
	port             uint16
	asJSON, loopback bool
}

func newPingpongs() []*cobra.Command {
	odp := foreignFlag{name: "odp", shorthand: "o"} // weft0 never pins memory
	return []*cobra.Command{
		newPingpong("rc", "a reliable connection", pingpong.Options{Type: verbs.RC, Size: 4096},
			odp, foreignFlag{name: "iodp", shorthand: "O"}, foreignFlag{name: "prefetch", shorthand: "P"},
			foreignFlag{name: "new_send", shorthand: "N"},
			foreignFlag{name: "ts", shorthand: "t", refusal: "completions have no time stamps; use ib_send_lat"},
			foreignFlag{name: "dm", shorthand: "j", refusal: "a software device has no memory of its own; leave it out"}),
		newPingpong("uc", "an unreliable connection", pingpong.Options{Type: verbs.UC, Size: 4096}),
		newPingpong("ud", "unreliable datagrams", pingpong.Options{Type: verbs.UD, Size: 1024}),
		newPingpong("srq", "many connections that share a receive queue", pingpong.Options{Type: verbs.RC, Shared: true, Size: 4096}, odp),
	}
}

func newPingpong(kind, transport string, defaults pingpong.Options, foreign ...foreignFlag) *cobra.Command {
	f := &pingpongFlags{options: defaults, size: byteSize(defaults.Size)}
	o := &f.options
	o.QueuePairs, o.MTU = 1, 1024
	name := "ibv_" + kind + "_pingpong"
	cmd := &cobra.Command{
		Use:   name + " [flags] [HOST | --loopback]",
		Short: "Bounce a message over " + transport,
		Long: "Bounce a message over " + transport + `.
Without HOST this is the server, which starts first. The two ends swap the numbers
of their queue pairs over TCP, as libibverbs' tools do. Options do not travel, so
give both ends the same.`,
		Example: fmt.Sprintf(`  weft %[1]s --loopback   # both ends here, checked
  weft %[1]s              # the server
  weft %[1]s 192.0.2.1    # the client`, name),
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.Uint16VarP(&f.port, "port", "p", pingpong.DefaultPort, "the server's TCP `port`")
	flags.StringVar(&f.bind, "bind", "", "the server listens on this `address` (default: all of this host's)")
	flags.StringVarP(&o.Device, "ib-dev", "d", verbs.DefaultDevice, "use this `device`")
	flags.IntVarP(&o.Port, "ib-port", "i", 1, "use this `port` of the device")
	flags.IntVarP(&o.GIDIndex, "gid-idx", "g", -1, "tell the peer the GID with this `index`; -1 for the LID alone")
	flags.VarP(&f.size, "size", "s", "size of the message")
	flags.IntVarP(&o.Iterations, "iters", "n", 1000, "`number` of round trips")
	if o.Type != verbs.UD {
		flags.IntVarP(&o.MTU, "mtu", "m", o.MTU, "path MTU in `bytes`")
	}
	if o.Shared {
		flags.IntVarP(&o.QueuePairs, "num-qp", "q", 16, "`number` of queue pairs, which share the round trips")
	}
	flags.IntVarP(&o.RecvDepth, "rx-depth", "r", 500, "`number` of receives to keep posted")
	flags.BoolVarP(&o.Events, "events", "e", false, "sleep on completion events, and never spin")
	flags.BoolVarP(&o.Check, "chk", "c", false, "check the data (default with --loopback)")
	addTimeoutFlag(cmd, &o.Timeout, pingpongTimeout, "fail if the peer is silent for this long")
	addJSONFlag(cmd, &f.asJSON)
	addLoopbackFlag(cmd, &f.loopback, "bind")
	addForeignFlags(cmd, append(foreign, foreignFlag{name: "sl", shorthand: "l", neutral: "0"})...)
	return cmd
}

func (f *pingpongFlags) run(cmd *cobra.Command, args []string) error {
	hosts := 1
	if f.loopback || f.bind != "" {
		hosts = 0
	}
	if err := wantArgs(cmd, args, 0, hosts); err != nil {
		return err
	}
	o, out := &f.options, cmd.OutOrStdout()
	o.Size = int(f.size)
	if err := o.Validate(); err != nil {
		return err
	}
	if !f.asJSON {
		beforeLocalGID := ","
		if o.Type == verbs.UD {
			beforeLocalGID = ":" // as the original has it
		}
		o.ShowLocal, o.ShowRemote = endpointPrinter(out, "local address: ", beforeLocalGID), endpointPrinter(out, "remote address:", ",")
	}

	var result pingpong.Result
	var err error
	switch {
	case f.loopback:
		result, err = f.runLoopback(cmd)
	case len(args) == 0:
		result, err = f.runServer(cmd)
	case hasPort(args[0]):
		return fmt.Errorf("%s has a port; give that with -p", args[0])
	default:
		result, err = pingpong.Dial(cmd.Context(), joinHostPort(args[0], f.port), *o)
	}
	report := newPingpongReport(*o, result, err)
	if f.asJSON {
		return errors.Join(err, printJSON(out, report))
	}
	if interrupted := cmd.Context().Err() != nil; err == nil || interrupted && report.Iterations > 0 {
		fmt.Fprintf(out, "%d bytes in %.2f seconds = %.2f Mbit/sec\n", report.Bytes, report.Seconds, report.Mbits)
		fmt.Fprintf(out, "%d iters in %.2f seconds = %.2f usec/iter\n", report.Iterations, report.Seconds, report.RoundTrip)
	}
	return err
}

func (f *pingpongFlags) runServer(cmd *cobra.Command) (pingpong.Result, error) {
	server, err := pingpong.Listen(joinHostPort(f.bind, f.port))
	if err != nil {
		return pingpong.Result{}, err
	}
	server.Stranger = strangerRemarker(cmd)
	announceListening(cmd, server.Addr())
	return server.Serve(cmd.Context(), f.options)
}

func (f *pingpongFlags) runLoopback(cmd *cobra.Command) (pingpong.Result, error) {
	if !cmd.Flags().Changed("chk") {
		f.options.Check = true
	}
	args := []string{cmd.Name(), "--bind", unusedLoopback().String(), "-p", "0"}
	server, err := startPeer(nil, append(args, givenFlags(cmd)...)...)
	if err != nil {
		return pingpong.Result{}, err
	}
	result, err := pingpong.Dial(cmd.Context(), server.addr.String(), f.options)
	return result, server.finish(err)
}

func endpointPrinter(w io.Writer, label, beforeGID string) func([]verbs.Endpoint) {
	return func(endpoints []verbs.Endpoint) {
		for _, e := range endpoints {
			fmt.Fprintf(w, "  %s LID 0x%04x, QPN 0x%06x, PSN 0x%06x%s GID %v\n", label, e.LID, e.QPN, e.PSN, beforeGID, e.GID)
		}
	}
}

type pingpongReport struct {
	OK         bool             `json:"ok"`
	Error      string           `json:"error,omitempty"`
	Local      []verbs.Endpoint `json:"local,omitempty"`
	Remote     []verbs.Endpoint `json:"remote,omitempty"`
	Link       string           `json:"link,omitempty"`
	Checked    bool             `json:"checked"`
	Size       int              `json:"size"`
	Iterations int              `json:"iterations"`
	Bytes      int              `json:"bytes"`
	Seconds    float64          `json:"seconds"`
	Mbits      float64          `json:"mbit_per_second"`
	RoundTrip  float64          `json:"us_per_iteration"`
}

func newPingpongReport(o pingpong.Options, result pingpong.Result, err error) pingpongReport {
	report := pingpongReport{
		OK: err == nil, Error: errorText(err), Local: result.Local, Remote: result.Remote, Link: result.Link, Checked: o.Check,
		Size: o.Size, Iterations: result.Iterations, Bytes: 2 * o.Size * result.Iterations, Seconds: result.Elapsed.Seconds(),
	}
	if us := microseconds(result.Elapsed); result.Iterations > 0 {
		report.Mbits, report.RoundTrip = 8*float64(report.Bytes)/us, us/float64(result.Iterations)
	}
	return report
}
