package cli

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/perf/rdma"
)

func newPerftestTools() (tools []*cobra.Command) {
	for _, tool := range rdma.Tools() {
		tools = append(tools, newPerftest(tool))
	}
	return tools
}

func newPerftest(tool rdma.Tool) *cobra.Command {
	f := perftestFlags{options: tool.Defaults()}
	measure, sweep := "bandwidth", "-a --plot sweep.svg"
	if tool.Latency {
		measure = "latency"
	}
	if tool.Verb == rdma.Atomic {
		sweep = "-A CMP_AND_SWAP -D 5"
	}
	cmd := &cobra.Command{
		Use:   tool.String() + " [flags] [SERVER]",
		Short: fmt.Sprintf("Measure the %s of %s operations", measure, verbTitles[tool.Verb]),
		Long: `Without SERVER, wait for one client. With it, be the client, whose options
govern both ends. Both must be Weft's tool. The exit status is 0 only if the run
reached its end; messages that UC or UD lose are reported, and are no failure.`,
		Example: fmt.Sprintf(`  weft %[1]v --loopback --verify    # both ends here, checking the data
  weft %[1]v                        # the server
  weft %[1]v 192.0.2.1 %s`, tool, sweep),
		Args: func(cmd *cobra.Command, args []string) error { return wantArgs(cmd, args, 0, 1) },
		RunE: f.run,
	}
	f.addTo(cmd)
	return cmd
}

func (f *perftestFlags) run(cmd *cobra.Command, args []string) error {
	if f.showVersion {
		newVersion().Run(cmd, nil)
		return nil
	}
	if err := f.check(cmd.Flags()); err != nil {
		return err
	}
	printer := &perftestPrinter{flags: f, stdout: cmd.OutOrStdout(), stderr: cmd.ErrOrStderr()}
	switch {
	case f.loopback && len(args) > 0:
		return errors.New("--loopback starts its own server; leave out one or the other")
	case f.loopback:
		return f.runLoopback(cmd, printer)
	case len(args) == 0:
		return f.runServer(cmd, printer)
	case hasPort(args[0]):
		return fmt.Errorf("%q has a port; give that with -p", args[0])
	}
	return f.runClient(cmd, printer, joinHostPort(args[0], f.port))
}

func (f *perftestFlags) runLoopback(cmd *cobra.Command, printer *perftestPrinter) error {
	if !cmd.Flags().Changed("port") {
		f.port = 0
	}
	if err := f.config.Check(); err != nil {
		return err
	}
	args := []string{cmd.Name(), "--source_ip", unusedLoopback().String(), "--port", strconv.Itoa(int(f.port))}
	for _, name := range []string{"ib-dev", "ib-port", "gid-index", "timeout"} {
		args = append(args, "--"+name, cmd.Flags().Lookup(name).Value.String())
	}
	server, err := startPeer(nil, args...)
	if err != nil {
		return err
	}
	return server.finish(f.runClient(cmd, printer, server.addr.String()))
}

func (f *perftestFlags) runClient(cmd *cobra.Command, printer *perftestPrinter, server string) error {
	session, err := rdma.Dial(cmd.Context(), server, f.options, f.config)
	if err != nil {
		return err
	}
	return f.measure(session, printer)
}

func (f *perftestFlags) runServer(cmd *cobra.Command, printer *perftestPrinter) error {
	listener, err := rdma.Listen(f.options.Tool, f.port, f.config)
	if err != nil {
		return err
	}
	listener.Approve = func(proposed rdma.Options) error {
		return checkAgreement(cmd.Flags(), clientFlags(proposed), "server", "client")
	}
	listener.Stranger = strangerRemarker(cmd)
	announceListening(cmd, listener.Addr())
	session, err := listener.Accept(cmd.Context())
	if err == nil {
		err = f.measure(session, printer)
	}
	if isLoopbackPeer(cmd) {
		return nil // the client has been told of any failure, and prints it on the same terminal
	}
	return err
}

func (f *perftestFlags) measure(session *rdma.Session, printer *perftestPrinter) error {
	printer.start(session)
	verdict := errors.Join(session.Run(printer.result), session.Close())
	if f.plot != "" && len(printer.report.Results) > 0 {
		verdict = errors.Join(verdict, savePlot(f.plot, &printer.report, f.unit()))
	}
	return errors.Join(verdict, printer.finish(verdict))
}
