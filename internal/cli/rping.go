package cli

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/rping"
	"github.com/weft-rdma/weft/internal/settings"
	"github.com/weft-rdma/weft/verbs"
)

const loopbackRpings = 1000

type rpingFlags struct {
	options                    rping.Options
	server, client, persistent bool
	address, from              string
	port                       uint16
	size                       byteSize
	count                      uint64
	verbose, debug             bool
	asJSON, loopback           bool
}

func newRping() *cobra.Command {
	f := rpingFlags{size: rping.DefaultSize}
	cmd := &cobra.Command{
		Use:   "rping [flags] {-s | -c -a ADDR | --loopback}",
		Short: "Connect by IP address, and echo data with RDMA Read and Write",
		Long: `Make a connection through the connection manager, on which the server reads the
client's data and writes it back. Either end may be the stock rping, on Linux's
siw or an iWARP adapter. Ctrl-C ends the run in good order.`,
		Example: `  weft rping --loopback                   # both ends here, validated
  weft rping -s                           # the server
  weft rping -c -a 192.0.2.1 -C 3 -v -V   # the client`,
		Args: exactArgs(0),
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.BoolVarP(&f.server, "server", "s", false, "be the server")
	flags.BoolVarP(&f.client, "client", "c", false, "be the client")
	flags.StringVarP(&f.address, "address", "a", "", "the server's `address` (default for the server: all of this host's)")
	flags.Uint16VarP(&f.port, "port", "p", rping.DefaultPort, "the server's `port`")
	flags.StringVarP(&f.from, "from", "I", "", "connect from this local `address` (default: by the routing table)")
	flags.Uint64VarP(&f.count, "count", "C", 0, fmt.Sprintf("the client stops after this many `pings` (default: never; %d with --loopback)", loopbackRpings))
	flags.VarP(&f.size, "size", "S", fmt.Sprintf("size of the client's data, from %d to %d", rping.MinSize, rping.MaxSize))
	flags.BoolVarP(&f.options.Validate, "validate", "V", false, "check the data (default with --loopback)")
	flags.BoolVarP(&f.verbose, "verbose", "v", false, "print the data")
	flags.BoolVarP(&f.debug, "debug", "d", false, "trace each step on standard error")
	flags.BoolVarP(&f.persistent, "persistent", "P", false, "serve many clients, until Ctrl-C")
	addTimeoutFlag(cmd, &f.options.Timeout, defaultTimeout, "fail if the peer is silent for this long")
	addJSONFlag(cmd, &f.asJSON)
	addLoopbackFlag(cmd, &f.loopback, "server", "client", "address", "from", "persistent")
	addForeignFlags(cmd, foreignFlag{name: "self-create-qp", shorthand: "q"})
	cmd.MarkFlagsMutuallyExclusive("server", "client")
	cmd.MarkFlagsMutuallyExclusive("verbose", "json")
	return cmd
}

func (f *rpingFlags) run(cmd *cobra.Command) (err error) {
	run := f.runClient
	switch {
	case f.loopback:
		run = f.runLoopback
	case f.server:
		run = f.runServer
	case !f.client || f.address == "":
		return errors.New("give -s to be the server, -c -a ADDR to be the client, or --loopback for both ends here")
	}
	if hasPort(f.address) {
		return fmt.Errorf("-a %s has a port; give that with -p", f.address)
	}
	if f.options.Logger, err = settings.Logger(); err != nil {
		return err
	}
	if f.debug {
		f.options.Logger = slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: slog.LevelDebug}))
	}
	if f.options.Device, err = (verbs.Config{Logger: f.options.Logger}).Open(""); err != nil {
		return err
	}
	defer f.options.Device.Close()

	var report rpingReport
	err = run(cmd, &report)
	if f.asJSON {
		report.OK, report.Error, report.Validated = err == nil, errorText(err), f.options.Validate
		return errors.Join(err, printJSON(cmd.OutOrStdout(), report))
	}
	return err
}

func (f *rpingFlags) runLoopback(cmd *cobra.Command, report *rpingReport) error {
	given := cmd.Flags().Changed
	if !given("validate") {
		f.options.Validate = true
	}
	if !given("count") {
		f.count = loopbackRpings
	}
	args := []string{"rping", "-s", "-a", unusedLoopback().String(), "-p", "0"}
	server, err := startPeer(nil, append(args, givenFlags(cmd, "verbose", "json")...)...)
	if err != nil {
		return err
	}
	f.address, f.port = server.addr.Addr().String(), server.addr.Port()
	return server.finish(f.runClient(cmd, report))
}

func (f *rpingFlags) runClient(cmd *cobra.Command, report *rpingReport) (err error) {
	client := rping.Client{Options: f.showing(cmd, "ping data"), Size: int(f.size), Count: f.count}
	if f.from != "" {
		if client.From, err = resolveHost(f.from); err != nil {
			return err
		}
	}
	result, err := client.Run(cmd.Context(), joinHostPort(f.address, f.port))
	f.record(cmd, report, result, err)
	return err
}

func (f *rpingFlags) runServer(cmd *cobra.Command, report *rpingReport) error {
	server, err := rping.Listen(joinHostPort(f.address, f.port), f.showing(cmd, "server ping data"))
	if err != nil {
		return err
	}
	announceListening(cmd, server.Addr())
	if !f.persistent {
		result, err := server.ServeOne(cmd.Context())
		f.record(cmd, report, result, err)
		return err
	}
	return server.ServeAll(cmd.Context(), func(result rping.Result, err error) {
		if f.record(cmd, report, result, err); err != nil {
			printError(cmd, err)
		}
	})
}

// showing returns the options, with -v's printing under the given label.
func (f *rpingFlags) showing(cmd *cobra.Command, label string) rping.Options {
	options := f.options
	if out := cmd.OutOrStdout(); f.verbose {
		options.Show = func(text []byte) { fmt.Fprintf(out, "%s: %s\n", label, escape(string(text))) }
	}
	return options
}

// An rpingReport has the totals of all connections, and the addresses and link of the last.
type rpingReport struct {
	OK          bool           `json:"ok"`
	Error       string         `json:"error,omitempty"`
	Local       netip.AddrPort `json:"local,omitzero"`
	Remote      netip.AddrPort `json:"remote,omitzero"`
	Link        string         `json:"link,omitempty"`
	Validated   bool           `json:"validated"`
	Connections uint64         `json:"connections"`
	Failed      uint64         `json:"failed_connections"`
	Pings       uint64         `json:"pings"`
	Bytes       uint64         `json:"bytes"`
	Seconds     float64        `json:"seconds"`
}

// record adds a connection, if one was made, to the report, and sums it up for the user.
func (f *rpingFlags) record(cmd *cobra.Command, report *rpingReport, result rping.Result, err error) {
	if !result.Remote.IsValid() {
		return
	}
	report.Local, report.Remote, report.Link = result.Local, result.Remote, result.Link
	report.Connections++
	report.Pings += result.Pings
	report.Bytes += result.Bytes
	report.Seconds += result.Elapsed.Seconds()
	if err != nil {
		report.Failed++
		return
	}
	end, checked := "client", ""
	if f.server {
		end = "server"
	}
	if f.options.Validate {
		checked = ", validated"
	}
	remark(cmd, "%s DISCONNECT EVENT...", end)
	remark(cmd, "%d pings with %v over %s in %.2f seconds%s", result.Pings, result.Remote, result.Link, result.Elapsed.Seconds(), checked)
}
