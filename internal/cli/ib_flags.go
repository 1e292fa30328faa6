package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weft-rdma/weft/internal/perf/rdma"
	"github.com/weft-rdma/weft/verbs"
)

const (
	perftestPort    = 18515
	perftestTimeout = 10 * time.Second
)

type perftestFlags struct {
	options              rdma.Options
	config               rdma.Config
	port                 uint16
	source, plot, output string
	gigabits, histogram  bool
	asJSON, loopback     bool
	showVersion          bool
}

// A choice is a flag with a few values, which it takes in either case.
type choice struct {
	value   *string
	allowed []string
}

func (c choice) Type() string   { return strings.Join(c.allowed, "|") }
func (c choice) String() string { return *c.value }

func (c choice) Set(text string) error {
	i := slices.IndexFunc(c.allowed, func(allowed string) bool { return strings.EqualFold(allowed, text) })
	if i < 0 {
		return fmt.Errorf("this tool takes %s", strings.Join(c.allowed, " or "))
	}
	*c.value = c.allowed[i]
	return nil
}

func (f *perftestFlags) addTo(cmd *cobra.Command) {
	flags, tool := cmd.Flags(), f.options.Tool
	flags.SortFlags = false
	addLoopbackFlag(cmd, &f.loopback)
	addPerftestAgreedFlags(flags, &f.options)
	flags.Uint16VarP(&f.port, "port", "p", perftestPort, "TCP control `port`")
	flags.StringVar(&f.source, "source_ip", "", "listen on this `address` only, or dial from it")
	cmd.MarkFlagsMutuallyExclusive("loopback", "source_ip")
	flags.StringVarP(&f.config.Device, "ib-dev", "d", verbs.DefaultDevice, "the `device`")
	flags.IntVarP(&f.config.Port, "ib-port", "i", 1, "the device's `port`")
	flags.IntVarP(&f.config.GIDIndex, "gid-index", "x", 0, "`index` of the port's GID")
	addTimeoutFlag(cmd, &f.config.Timeout, perftestTimeout, "fail if the peer is silent for this long")

	addJSONFlag(cmd, &f.asJSON)
	flags.StringVar(&f.plot, "plot", "", "draw the results in this `FILE.svg`")
	figures := []string{"bandwidth", "message_rate"}
	if tool.Latency {
		figures = []string{"latency"}
	}
	flags.Var(choice{&f.output, figures}, "output", "print only this average, a line for each size")
	cmd.MarkFlagsMutuallyExclusive("json", "output")
	flags.BoolVar(&f.gigabits, "report_gbits", false, "give bandwidth in Gb/s, not MiB/s")
	flags.BoolVarP(&f.histogram, "report-histogram", "H", false, "at the client, print how often each latency occurred")
	flags.BoolVar(&f.config.MeasureCPU, "cpu_util", false, "measure the whole machine's CPU use")
	flags.BoolVarP(&f.showVersion, "version", "V", false, "name this build")
	addForeignFlags(cmd, foreignPerftestFlags()...)
	for _, name := range idlePerftestFlags(tool) {
		flags.Lookup(name).Hidden = true
	}
}

// addPerftestAgreedFlags adds the flags on which both ends must agree, with o's values as their defaults.
func addPerftestAgreedFlags(flags *pflag.FlagSet, o *rdma.Options) {
	sizeUsage := "size of a message, such as 64 or 1M (default 65536; for UD, the MTU)"
	if o.Latency {
		sizeUsage = "size of a message, such as 64 or 1M (default 2)"
	}
	flags.VarP(choice{&o.Connection, o.Connections()}, "connection", "c", "type of queue pair")
	flags.VarP((*byteSize)(&o.Size), "size", "s", sizeUsage)
	flags.BoolVarP(&o.AllSizes, "all", "a", o.AllSizes, "run every size from 2 B to 8 MiB; for UD, to the MTU")
	flags.Uint64VarP(&o.Iterations, "iters", "n", o.Iterations, "`number` of messages of each size, on each queue pair")
	flags.VarP((*interval)(&o.Duration), "duration", "D", "run each size for this long, in place of -n")
	flags.Lookup("duration").DefValue = "0" // which the help leaves out
	flags.BoolVar(&o.Verify, "verify", o.Verify, "check the data of every operation, at some cost in speed")
	flags.BoolVarP(&o.Bidirectional, "bidirectional", "b", o.Bidirectional, "both ends post, and the result is their sum")
	flags.IntVarP(&o.QueuePairs, "qp", "q", o.QueuePairs, "`number` of queue pairs")
	flags.IntVarP(&o.TxDepth, "tx-depth", "t", o.TxDepth, "`requests` that a send queue holds")
	flags.IntVarP(&o.RxDepth, "rx-depth", "r", o.RxDepth, "`receives` that a receive queue holds")
	flags.BoolVar(&o.UseSRQ, "use-srq", o.UseSRQ, "use one shared receive queue")
	flags.IntVarP(&o.PostList, "post_list", "l", o.PostList, "`requests` to post in one call")
	flags.IntVarP(&o.SignalEvery, "cq-mod", "Q", o.SignalEvery, "`requests` for each completion (default 100; 1 for over 8K; with -l, that)")
	flags.IntVarP(&o.Inline, "inline_size", "I", o.Inline, "send up to so many `bytes` inline; -1 suits the device")
	flags.IntVarP(&o.Reads, "outs", "o", o.Reads, "Reads or atomics in flight, a `number` (default: the device's limit)")
	flags.VarP(choice{&o.AtomicType, []string{rdma.FetchAdd, rdma.CompareSwap}}, "atomic_type", "A", "the operation")
	flags.IntVarP(&o.MTU, "mtu", "m", o.MTU, "MTU in `bytes`, from 256 to 4096 (default: the port's)")
	flags.IntVarP(&o.QPTimeout, "qp-timeout", "u", o.QPTimeout, "wait 4.096 us times 2 to this `power` for an answer")
	flags.BoolVarP(&o.Events, "events", "e", o.Events, "sleep until each completion, and do not poll")
	flags.BoolVarP(&o.UseCM, "rdma_cm", "R", o.UseCM, "connect the queue pairs through the connection manager")
	flags.Var(choice{&o.Memory, []string{rdma.AllocMemory, rdma.HeapMemory}}, "memory", "buffers from verbs.Alloc, or ordinary Go memory")
}

// idlePerftestFlags names the flags that mean nothing to a tool. Its help leaves them out.
func idlePerftestFlags(tool rdma.Tool) (names []string) {
	hide := func(idle bool, flags ...string) {
		if idle {
			names = append(names, flags...)
		}
	}
	hide(tool.Latency, "bidirectional", "qp", "post_list", "report_gbits", "outs")
	hide(!tool.Latency, "report-histogram")
	hide(tool.Verb != rdma.Send, "rx-depth", "use-srq")
	hide(tool.Verb.Fetches(), "inline_size")
	hide(!tool.Verb.Fetches(), "outs")
	hide(tool.Verb.Fetches() && tool.Latency, "tx-depth", "cq-mod")
	hide(tool.Verb == rdma.Atomic, "size", "all")
	hide(tool.Verb != rdma.Atomic, "atomic_type")
	hide(tool == rdma.Tool{Verb: rdma.Write, Latency: true}, "events")
	return names
}

func foreignPerftestFlags() []foreignFlag {
	const (
		unset     = "none"
		oneClass  = "weft0 has one class of traffic; leave it out"
		onePort   = "a run uses one port; leave it out"
		noLimiter = "the tools run at full speed; leave it out"
		noCheck   = "compare the figures that --json prints"
		ownMemory = "see --memory for the kinds of memory"
		unicast   = "the tools have one receiver; leave it out"
	)
	return []foreignFlag{
		{name: "sl", shorthand: "S", neutral: "0", refusal: oneClass},
		{name: "tos", shorthand: "T", neutral: "0", refusal: oneClass},
		{name: "tclass", neutral: "0", refusal: oneClass},
		{name: "dualport", shorthand: "O", refusal: onePort},
		{name: "report-per-port", refusal: onePort},
		{name: "mcg", shorthand: "g", refusal: unicast},
		{name: "MGID", shorthand: "M", neutral: unset, refusal: unicast},
		{name: "rate_limit", neutral: unset, refusal: noLimiter},
		{name: "burst_size", neutral: unset, refusal: noLimiter},
		{name: "latency_gap", neutral: "0", refusal: noLimiter},
		{name: "limit_bw", shorthand: "w", neutral: unset, refusal: noCheck},
		{name: "limit_msgrate", shorthand: "y", neutral: unset, refusal: noCheck},
		{name: "use_hugepages", refusal: ownMemory},
		{name: "use_cuda", neutral: unset, refusal: ownMemory},
		{name: "mmap", neutral: unset, refusal: ownMemory},
		{name: "mr_per_qp", refusal: "the queue pairs share one region; leave it out"},
		{name: "report-unsorted", shorthand: "U", refusal: "single latencies are not kept; -H prints their histogram"},
		{name: "report-cycles", shorthand: "C", refusal: "times are in microseconds; leave it out"},
		{name: "report-counters", shorthand: "W", neutral: unset, refusal: "weft0 has no counters in sysfs; leave it out"},
		{name: "report-both", refusal: "-b reports the sum of both directions; leave it out"},
		{name: "out_json", refusal: "use --json"},
		{name: "out_json_file", neutral: unset, refusal: "use --json"},
		{name: "run_infinitely", refusal: "use -D"},
		{name: "reversed", refusal: "swap the client and the server"},
		{name: "write_with_imm", refusal: "ib_write_bw and ib_write_lat measure plain Writes; leave it out"},
		{name: "pkey_index", neutral: "0", refusal: "weft0 has one P_Key; leave it out"},
		{name: "dlid", neutral: unset, refusal: "the peer gives its own address; leave it out"},
		{name: "retry_count", neutral: "7", refusal: "the count is 7; -u sets the time for each try"},
		{name: "CPU-freq", shorthand: "F"},
		{name: "noPeak", shorthand: "N"},
		{name: "com_rdma_cm", shorthand: "z"},
		{name: "margin", shorthand: "f", neutral: unset},
		{name: "vector", shorthand: "X", neutral: unset},
		{name: "hop_limit", shorthand: "L", neutral: unset},
		{name: "recv_post_list", neutral: unset},
		{name: "inline_recv", neutral: unset},
		{name: "force-link", neutral: unset},
		{name: "perform_warm_up"},
		{name: "use_old_post_send"},
		{name: "disable_pcie_relaxed"},
		{name: "dont_xchg_versions"},
		{name: "bind_source_ip"},
		{name: "ipv6"},
		{name: "ipv6-addr"},
		{name: "odp"},
	}
}

// check finds what it can before the peer is involved, and completes f.config.
func (f *perftestFlags) check(flags *pflag.FlagSet) (err error) {
	for _, name := range []string{"size", "mtu", "cq-mod", "outs"} { // to the engine, 0 means the default
		if flag := flags.Lookup(name); flag.Changed && flag.Value.String() == "0" {
			return fmt.Errorf("%s is 0; it must be at least 1", flagName(flag))
		}
	}
	if flags.Changed("duration") && f.options.Duration == 0 {
		return errors.New("-D (--duration) is 0; give a time above zero, or a count with -n")
	}
	if f.options.AllSizes && flags.Changed("size") {
		return errors.New("-a (--all) runs every size and -s (--size) runs one; leave out one or the other")
	}
	if flags.Changed("duration") && flags.Changed("iters") {
		return errors.New("-n (--iters) and -D (--duration) each say when to stop; leave out one or the other")
	}
	if f.config.Addr, err = netip.ParseAddr(f.source); err != nil && f.source != "" {
		if f.config.Addr, err = resolveHost(f.source); err != nil {
			return err
		}
	}
	if f.plot != "" {
		if !strings.EqualFold(filepath.Ext(f.plot), ".svg") {
			return errors.New("--plot takes a name that ends in .svg")
		}
		if _, err := os.Stat(filepath.Dir(f.plot)); err != nil {
			return fmt.Errorf("--plot: %w", err)
		}
	}
	return f.options.Check()
}

// clientFlags returns flags that print a client's options.
func clientFlags(proposed rdma.Options) *pflag.FlagSet {
	flags := new(pflag.FlagSet)
	addPerftestAgreedFlags(flags, &proposed)
	return flags
}
