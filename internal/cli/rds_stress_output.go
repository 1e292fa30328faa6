package cli

import (
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/perf"
	"github.com/weft-rdma/weft/internal/wire/stress"
)

// A stressReport is the document that --json prints.
type stressReport struct {
	OK        bool           `json:"ok"`
	Error     string         `json:"error,omitempty"`
	Params    stressParams   `json:"params"`
	Checked   uint64         `json:"datagrams_checked"`
	RDMA      *rdmaTotals    `json:"rdma,omitempty"`
	Summary   stressRates    `json:"summary"`
	Intervals []stressRates  `json:"intervals,omitempty"`
	Histogram []histogramRow `json:"histogram,omitempty"`
}

type stressParams struct {
	Active      netip.Addr  `json:"active"`
	Passive     netip.Addr  `json:"passive"`
	Tasks       uint16      `json:"tasks"`
	Depth       uint32      `json:"depth"`
	RequestSize uint32      `json:"request_bytes"`
	AckSize     uint32      `json:"ack_bytes"`
	Verify      bool        `json:"verify"`
	OneWay      bool        `json:"one_way"`
	RDMA        *rdmaParams `json:"rdma,omitempty"`
}

type stressRates struct {
	Seconds    float64  `json:"seconds"`
	Sent       float64  `json:"tx_per_second"`
	Received   float64  `json:"rx_per_second"`
	Bytes      float64  `json:"bytes_per_second"`
	RDMAIn     float64  `json:"rdma_in_bytes_per_second"`
	RDMAOut    float64  `json:"rdma_out_bytes_per_second"`
	SendCall   float64  `json:"send_call_us"`
	RTT        latency  `json:"rtt_us"`
	CPUPercent *float64 `json:"cpu_percent,omitempty"`
}

type histogramRow struct {
	From  int64  `json:"from_us"`
	Below int64  `json:"below_us"`
	Count uint64 `json:"count"`
}

// A stressPrinter shows a run as text while it goes on, or as JSON at its end.
type stressPrinter struct {
	flags          *stressFlags
	stdout, stderr io.Writer
	summaryOnly    bool
	report         stressReport
}

func newStressPrinter(cmd *cobra.Command, flags *stressFlags) *stressPrinter {
	return &stressPrinter{flags: flags, stdout: cmd.OutOrStdout(), stderr: cmd.ErrOrStderr()}
}

func (p *stressPrinter) status(format string, args ...any) {
	w := p.stdout
	if p.flags.asJSON {
		w = p.stderr
	}
	fmt.Fprintf(w, format+"\n", args...)
}

// text prints what has no place beside JSON.
func (p *stressPrinter) text(format string, args ...any) {
	if !p.flags.asJSON {
		p.status(format, args...)
	}
}

func (p *stressPrinter) start(o stress.Options) {
	p.summaryOnly = o.SummaryOnly || p.flags.options.SummaryOnly
	p.report.Params = stressParams{
		Active: o.Active, Passive: o.Passive, Tasks: o.Tasks, Depth: o.Depth,
		RequestSize: o.RequestSize, AckSize: o.AckSize, Verify: o.Verify, OneWay: o.OneWay,
		RDMA: newRDMAParams(o.RDMA),
	}
	if p.flags.showParams {
		p.text("Options:\n  Tasks      %d\n  Depth      %d\n  Req size   %d\n  ACK size   %d\n%v", o.Tasks, o.Depth, o.RequestSize, o.AckSize, p.report.Params.RDMA.lines())
	}
	p.text("%4s %8s %8s %12s %11s %11s %7s %8s %6s", "tsks", "tx/s", "rx/s", "tx+rx K/s", "mbi K/s", "mbo K/s", "tx us/c", "rtt us", "cpu %")
}

func (p *stressPrinter) interval(sample *perf.StressSample) {
	switch {
	case p.summaryOnly:
	case p.flags.asJSON:
		p.report.Intervals = append(p.report.Intervals, p.rates(sample))
	default:
		p.row(p.rates(sample), "")
	}
}

func (p *stressPrinter) rates(s *perf.StressSample) stressRates {
	rates := stressRates{
		Seconds: s.Elapsed.Seconds(), Sent: s.PerSecond(s.RequestsSent), Received: s.PerSecond(s.RequestsReceived),
		Bytes: s.PerSecond(s.Bytes), SendCall: microseconds(s.MeanSend()), RTT: summarise(&s.RTT),
		RDMAIn: s.PerSecond(s.RDMAIn), RDMAOut: s.PerSecond(s.RDMAOut),
	}
	if p.flags.config.MeasureCPU {
		rates.CPUPercent = new(s.CPUPercent)
	}
	return rates
}

// row has the columns of rds-tools, widened for higher rates.
func (p *stressPrinter) row(r stressRates, suffix string) {
	cpu := -1.0
	if r.CPUPercent != nil {
		cpu = *r.CPUPercent
	}
	p.text("%4d %8.0f %8.0f %12.2f %11.2f %11.2f %7.2f %8.2f %6.2f%s",
		p.report.Params.Tasks, r.Sent, r.Received, r.Bytes/1024, r.RDMAIn/1024, r.RDMAOut/1024, r.SendCall, r.RTT.Mean, cpu, suffix)
}

func (p *stressPrinter) summary(result *perf.StressResult, verdict error) error {
	r, rtts := &p.report, &result.Measured.RTT
	r.OK, r.Error, r.Checked, r.Summary = verdict == nil, errorText(verdict), result.Checked, p.rates(&result.Measured)
	r.RDMA = newRDMATotals(result.RDMA, r.Params.RDMA)
	if p.flags.histogram {
		r.Histogram = histogramRows(rtts)
	}
	if p.flags.asJSON {
		return printJSON(p.stdout, r)
	}
	if !p.summaryOnly {
		p.text("%s", strings.Repeat("-", 83))
	}
	p.row(r.Summary, "  (average)")
	if p.flags.histogram {
		p.text("\nRTT histogram\n%-19s %12s", "RTT (us)", "Count")
		for _, row := range r.Histogram {
			p.text("[%7d - %7d] %12d (%.2f%%)", row.From, row.Below, row.Count, 100*float64(row.Count)/float64(rtts.Count()))
		}
	}
	if rtt := r.Summary.RTT; rtts.Count() > 0 {
		p.text("round-trip latency, us: min %.2f, median %.2f, 99%% %.2f, 99.9%% %.2f, max %.2f", rtt.Min, rtt.P50, rtt.P99, rtt.P999, rtt.Max)
	}
	if r.RDMA != nil {
		p.text("%s", r.RDMA.lines(r.Params.Verify))
	}
	switch {
	case verdict != nil:
		p.text("FAILED after %d good datagrams", r.Checked)
	case r.Params.Verify:
		p.text("ok: %d datagrams received and verified; none lost, repeated, reordered or corrupted", r.Checked)
	default:
		p.text("ok: %d datagrams received; none lost, repeated or reordered (-v checks payloads too)", r.Checked)
	}
	return nil
}

// histogramRows doubles the limit from row to row, until every duration is counted.
func histogramRows(h *perf.Histogram) []histogramRow {
	var rows []histogramRow
	var counted uint64
	for from, below := time.Duration(0), time.Microsecond; counted < h.Count(); from, below = below, 2*below {
		upTo := h.Count()
		if below <= h.Max() {
			upTo = h.CountBelow(below)
		}
		rows = append(rows, histogramRow{From: from.Microseconds(), Below: below.Microseconds(), Count: upTo - counted})
		counted = upTo
	}
	return rows
}
