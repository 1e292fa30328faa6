package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/weft-rdma/weft/internal/perf/rdma"
	"github.com/weft-rdma/weft/verbs"
)

var (
	perftestRule = strings.Repeat("-", 87)
	verbTitles   = map[rdma.Verb]string{rdma.Send: "Send", rdma.Write: "RDMA_Write", rdma.Read: "RDMA_Read", rdma.Atomic: "Atomic"}
)

// A perftestReport is the document that --json prints.
type perftestReport struct {
	OK      bool          `json:"ok"`
	Error   string        `json:"error,omitempty"`
	Tool    string        `json:"tool"`
	Device  string        `json:"device"`
	Options rdma.Options  `json:"options"`
	Results []perftestRow `json:"results"`
}

type perftestRow struct {
	rdma.Result
	Bandwidth     float64        `json:"bytes_per_second,omitempty"`
	PeakBandwidth float64        `json:"peak_bytes_per_second,omitempty"`
	Histogram     []latencyCount `json:"histogram,omitempty"`
}

type latencyCount struct {
	Microseconds float64 `json:"us"`
	Count        uint64  `json:"count"`
}

type bandwidthUnit struct {
	name  string
	bytes float64 // in a second
}

func (f *perftestFlags) unit() bandwidthUnit {
	if f.gigabits {
		return bandwidthUnit{"Gb/sec", 1e9 / 8}
	}
	return bandwidthUnit{"MiB/sec", 1 << 20}
}

// A perftestPrinter shows a run as perftest's table while it goes on, or as JSON at its end.
type perftestPrinter struct {
	flags          *perftestFlags
	stdout, stderr io.Writer
	report         perftestReport
}

func (p *perftestPrinter) printsTable() bool { return !p.flags.asJSON && p.flags.output == "" }

// text prints a line of the table.
func (p *perftestPrinter) text(format string, args ...any) {
	if p.printsTable() {
		fmt.Fprintf(p.stdout, format+"\n", args...)
	}
}

// notice prints what matters even without the table.
func (p *perftestPrinter) notice(format string, args ...any) {
	w := p.stderr
	if p.printsTable() {
		w = p.stdout
	}
	fmt.Fprintf(w, format+"\n", args...)
}

func onOff(on bool) string {
	if on {
		return "ON"
	}
	return "OFF"
}

func perftestTitle(o *rdma.Options) string {
	words := []string{verbTitles[o.Verb]}
	if o.Verb == rdma.Atomic {
		words = append(words, o.AtomicType)
	}
	if o.Bidirectional {
		words = append(words, "Bidirectional")
	}
	if o.PostList > 1 {
		words = append(words, "Post List")
	}
	if o.Latency {
		return strings.Join(words, " ") + " Latency Test"
	}
	return strings.Join(words, " ") + " BW Test"
}

func (p *perftestPrinter) start(s *rdma.Session) {
	o := &s.Options
	p.report = perftestReport{Tool: o.String(), Device: s.Device, Options: *o, Results: []perftestRow{}}
	setting := func(shown bool, name string, value any) {
		if shown {
			p.text(" %-16s: %v", name, value)
		}
	}
	p.text("%s\n%20s%s", perftestRule, "", perftestTitle(o))
	p.text(" Dual-port       : OFF\t\tDevice         : %s", s.Device)
	p.text(" Number of qps   : %d\t\tTransport type : IB", o.QueuePairs)
	p.text(" Connection type : %s\t\tUsing SRQ      : %s", o.Connection, onOff(o.UseSRQ))
	setting(true, "TX depth", o.TxDepth)
	setting(o.PostList > 1, "Post List", min(o.PostList, o.TxDepth))
	setting(o.Verb == rdma.Send, "RX depth", o.RxDepth)
	setting(!o.Latency, "CQ Moderation", min(o.SignalEvery, o.TxDepth))
	setting(true, "Mtu", fmt.Sprintf("%d[B]", o.MTU))
	setting(true, "Link type", strings.Replace(s.LinkLayer, "InfiniBand", "IB", 1))
	setting(true, "GID index", p.flags.config.GIDIndex)
	setting(!o.Verb.Fetches(), "Max inline data", fmt.Sprintf("%d[B]", o.Inline))
	setting(o.Verb.Fetches(), "Outstand reads", o.Reads)
	setting(true, "rdma_cm QPs", onOff(o.UseCM))
	setting(o.Events, "Events", "ON")
	setting(true, "Memory", o.Memory)
	setting(true, "Data ex. method", "Ethernet")
	p.text("%s", perftestRule)
	p.addresses("local", s.Local)
	p.addresses("remote", s.Remote)
	p.text("%s", perftestRule)
	if !p.flags.histogram || !o.Latency || !s.Client {
		p.columns()
	}
}

func (p *perftestPrinter) addresses(whose string, endpoints []verbs.Endpoint) {
	for _, e := range endpoints {
		p.text(" %s address: LID %#04x QPN %#06x PSN %#06x", whose, e.LID, e.QPN, e.PSN)
	}
	p.text(" GID: %v", endpoints[0].GID)
}

func (p *perftestPrinter) columns() {
	const percentiles = "   99% percentile[usec]   99.9% percentile[usec]"
	var line string
	switch o, unit := &p.report.Options, "["+p.flags.unit().name+"]"; {
	case !o.Latency:
		line = fmt.Sprintf(" #bytes     #iterations    %-19s %-21s MsgRate[Mpps]", "BW peak"+unit, "BW average"+unit)
	case o.Duration > 0:
		line = " #bytes        #iterations       t_avg[usec]    tps average    t_typical[usec]" + percentiles
	default:
		line = " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]" + percentiles
	}
	if p.flags.config.MeasureCPU {
		line += "    CPU_Util[%]"
	}
	p.text("%s", line)
}

func (p *perftestPrinter) result(r rdma.Result) {
	row := perftestRow{Result: r}
	if r.Latency == nil {
		row.Bandwidth, row.PeakBandwidth = r.Rate*float64(r.Size), r.PeakRate*float64(r.Size)
	}
	if p.flags.histogram && r.Times != nil {
		p.text("usec, count")
		for d, count := range r.Times.Buckets() {
			row.Histogram = append(row.Histogram, latencyCount{microseconds(d), count})
			p.text("%.3f, %d", microseconds(d), count)
		}
		p.text("%s", perftestRule)
		p.columns()
	}
	p.report.Results = append(p.report.Results, row)
	switch p.flags.output {
	case "latency":
		fmt.Fprintf(p.stdout, "%f\n", r.Latency.Mean)
	case "bandwidth":
		fmt.Fprintf(p.stdout, "%f\n", row.Bandwidth/p.flags.unit().bytes)
	case "message_rate":
		fmt.Fprintf(p.stdout, "%f\n", r.Rate/1e6)
	default:
		p.row(row)
	}
}

// row has perftest's columns. Latencies have a third decimal, since they can be a tenth of a microsecond.
func (p *perftestPrinter) row(r perftestRow) {
	var line string
	switch l, unit := r.Latency, p.flags.unit().bytes; {
	case l == nil:
		line = fmt.Sprintf(" %-10d %-14d %-19.2f %-21.2f %-16.6f", r.Size, r.Iterations, r.PeakBandwidth/unit, r.Bandwidth/unit, r.Rate/1e6)
	case p.report.Options.Duration > 0:
		line = fmt.Sprintf(" %-13d %-17d %-14.3f %-14.2f %-17.3f %-22.3f %-25.3f", r.Size, r.Iterations, l.Mean, r.Rate, l.P50, l.P99, l.P999)
	default:
		line = fmt.Sprintf(" %-7d %-13d %-14.3f %-12.3f %-18.3f %-14.3f %-15.3f %-22.3f %-25.3f",
			r.Size, r.Iterations, l.Min, l.Max, l.P50, l.Mean, l.StdDev, l.P99, l.P999)
	}
	if r.CPUPercent != nil {
		line += fmt.Sprintf(" %.2f", *r.CPUPercent)
	}
	p.text("%s", strings.TrimRight(line, " "))
}

func (p *perftestPrinter) finish(verdict error) error {
	p.report.OK, p.report.Error = verdict == nil, errorText(verdict)
	if p.flags.asJSON {
		return printJSON(p.stdout, p.report)
	}
	p.text("%s", perftestRule)
	var delivered uint64
	for _, r := range p.report.Results {
		if r.Partial {
			p.notice(" interrupted: the figures for %d bytes are of the first %.2f seconds", r.Size, r.Seconds)
		}
		if delivered += r.Messages - r.Lost; r.Lost > 0 {
			p.notice(" lost: %d of %d messages of %d bytes (%.2f%%); the figures count the rest",
				r.Lost, r.Messages, r.Size, 100*float64(r.Lost)/float64(r.Messages))
		}
	}
	if verdict == nil && p.report.Options.Verify {
		p.text(" verified: the data of %d operations", delivered)
	}
	return nil
}
