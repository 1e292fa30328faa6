package cli

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/perf"
	"github.com/weft-rdma/weft/rds"
)

const loopbackPings = 3

type pingFlags struct {
	ping             perf.Ping
	node             nodeFlags
	from             string
	asJSON, loopback bool
}

func newRDSPing() *cobra.Command {
	f := pingFlags{ping: perf.Ping{Interval: time.Second}}
	cmd := &cobra.Command{
		Use:   "rds-ping [flags] {ADDR | --loopback}",
		Short: "Time round trips to an RDS node",
		Long: `Ping the RDS node of ADDR: Linux's, or any Weft process that has bound the
address, such as weft node. The exit status is 0 if any ping was answered.`,
		Example: `  weft rds-ping -c 5 192.0.2.1
  weft rds-ping -i 10msec -c 100 --json 192.0.2.1
  weft rds-ping --loopback`,
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.UintVarP(&f.ping.Count, "count", "c", 0, fmt.Sprintf("stop after this many pings (default: never; %d with --loopback)", loopbackPings))
	flags.VarP((*interval)(&f.ping.Interval), "interval", "i", "time between pings, in seconds or with a unit")
	flags.StringVarP(&f.from, "from", "I", "", "send from this local `address` (default: by the routing table)")
	addTimeoutFlag(cmd, &f.ping.Timeout, 3*time.Second, "wait this long for each answer")
	addJSONFlag(cmd, &f.asJSON)
	addLoopbackFlag(cmd, &f.loopback, "from")
	addNodeFlags(cmd, &f.node)
	addForeignFlags(cmd, tosFlag, foreignFlag{name: "sockets", shorthand: "n", neutral: "8"})
	return cmd
}

func (f *pingFlags) run(cmd *cobra.Command, args []string) (err error) {
	if !f.loopback {
		if err := wantArgs(cmd, args, 1, 1); err != nil {
			return err
		}
		if f.ping.Dst, err = resolveHost(args[0]); err != nil {
			return err
		}
		return f.pingAll(cmd)
	}
	if err := wantArgs(cmd, args, 0, 0); err != nil {
		return err
	}
	node, err := startPeer(nil, "node", unusedLoopback().String())
	if err != nil {
		return err
	}
	defer node.kill()
	f.ping.Dst = node.addr.Addr()
	if !cmd.Flags().Changed("count") {
		f.ping.Count = loopbackPings
	}
	return f.pingAll(cmd)
}

type pingReport struct {
	From     netip.Addr    `json:"from"`
	To       netip.Addr    `json:"to"`
	Sent     uint64        `json:"sent"`
	Received uint64        `json:"received"`
	RTT      latency       `json:"rtt_us"`
	Pings    []pingOutcome `json:"pings"`
}

type pingOutcome struct {
	Seq   uint64  `json:"seq"`
	RTT   float64 `json:"rtt_us,omitempty"`
	Error string  `json:"error,omitempty"`
}

func (f *pingFlags) pingAll(cmd *cobra.Command) error {
	from, err := resolveSource(f.from, f.ping.Dst)
	if err != nil {
		return err
	}
	config, err := f.node.config()
	if err != nil {
		return err
	}
	// The library's own limit is the later one, so that an unanswered ping is always reported in the same words.
	config.Timeout = f.ping.Timeout + time.Second
	conn, err := config.Listen(from.String())
	if err != nil {
		return err
	}
	defer conn.Close()

	out := cmd.OutOrStdout()
	report := pingReport{From: from.Addr(), To: f.ping.Dst, Pings: []pingOutcome{}}
	var rtts perf.Histogram
	var lastErr error
	for rtt, err := range f.ping.Run(cmd.Context(), conn) {
		if errors.Is(err, rds.ErrNodeTaken) {
			return fmt.Errorf("%w; give another local address with -I", err)
		}
		lastErr = err
		if report.Sent++; err == nil {
			rtts.Record(rtt)
		}
		if outcome := (pingOutcome{Seq: report.Sent, RTT: microseconds(rtt), Error: errorText(err)}); f.asJSON {
			report.Pings = append(report.Pings, outcome)
		} else {
			outcome.print(out)
		}
	}
	report.Received, report.RTT = rtts.Count(), summarise(&rtts)
	if f.asJSON {
		err = printJSON(out, report)
	} else {
		report.print(out)
	}
	if report.Received == 0 {
		return noAnswer(report.To, lastObstacle(report.To, lastErr))
	}
	return err
}

// noAnswer says what must run at peer only if it may be that nothing does.
func noAnswer(peer netip.Addr, obstacle string) error {
	text := "no answer from " + peer.String()
	if obstacle != "" {
		text += " (" + obstacle + ")"
	}
	if obstacle == "" || strings.Contains(obstacle, syscall.ECONNREFUSED.Error()) {
		text += fmt.Sprintf("; it needs a Weft process such as weft node, or Linux's rds_tcp, on TCP port %d", rds.NodePort)
	}
	return errors.New(text)
}

// lastObstacle returns why the last ping to peer failed, if more is known than that its time ran out.
func lastObstacle(peer netip.Addr, lastErr error) string {
	if op, ok := errors.AsType[*net.OpError](lastErr); ok {
		return op.Err.Error()
	}
	for _, c := range inspect.Self().RDS.Connections {
		switch {
		case c.Peer != peer:
		case c.State == "up":
			return "though the connection to it is up"
		default:
			return c.LastError
		}
	}
	return ""
}

func (o pingOutcome) print(w io.Writer) {
	if o.Error != "" {
		fmt.Fprintf(w, " %3d: ERROR: %s\n", o.Seq, escape(o.Error))
	} else {
		fmt.Fprintf(w, " %3d: %.0f usec\n", o.Seq, o.RTT)
	}
}

func (r *pingReport) print(w io.Writer) {
	fmt.Fprintf(w, "%v: %d sent, %d answered", r.To, r.Sent, r.Received)
	if r.Received > 0 {
		fmt.Fprintf(w, ", rtt min/avg/max %.1f/%.1f/%.1f us", r.RTT.Min, r.RTT.Mean, r.RTT.Max)
	}
	fmt.Fprintln(w)
}
