package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"strconv"
	"strings"
)

var (
	comparisonColumns = []string{"Work", "Transport", "Cores", "Weft", "Peer", "Peer's figure", "Ratio", "Spread", "Target", "Result"}
	excessColumns     = []string{"Work", "Transport", "Cores", "Weft", "Peer", "Peer's figure", "Excess", "Spread", "Target", "Result"}
	gaugeColumns      = []string{"Measure", "Transport", "Weft", "Target", "Result"}
)

// report measures the rows and prints them as Markdown. A missed target is a
// result; only a row that could not be measured is an error.
func (h *harness) report(ctx context.Context, rows []row) error {
	// Look for every peer first, so that a missing one costs no waiting.
	for _, r := range rows {
		if _, err := h.runners(ctx, r); err != nil {
			return err
		}
	}
	placing := fmt.Sprintf("pinned to CPUs %d and %d", h.cpus[0], h.cpus[1])
	if h.layout == unpinned {
		placing = "unpinned"
	}
	fmt.Printf("%s, %d CPUs, %s; processes %s unless a row says otherwise.\n", cpuModel(), len(h.allowed), runtime.Version(), placing)
	fmt.Printf("A ratio is Weft's figure over the peer's: the median of %d back-to-back pairs of %v runs.\n", h.pairs, h.duration)
	fmt.Println("Latency is half the mean round trip, so there a lower ratio is better. Near cores share a cache; far ones do not.")

	var table string
	var errs []error
	for _, r := range rows {
		columns, measure := comparisonColumns, h.comparisonCells
		if r.gauge != nil {
			columns, measure = gaugeColumns, h.gaugeCells
		} else if r.excess {
			columns = excessColumns
		}
		if r.table != table {
			table = r.table
			fmt.Printf("\n### %s\n\n%s\n|%s\n", table, markdownRow(columns), strings.Repeat("---|", len(columns)))
		}
		h.label, h.runs = r.id, 0
		cells, err := measure(ctx, r)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", r.id, err))
			cells = append(make([]string, len(columns)-3), "**failed**")
		}
		fmt.Println(markdownRow(append([]string{r.title, r.weft.job.Transport.title()}, cells...)))
	}
	return errors.Join(errs...)
}

func (h *harness) comparisonCells(ctx context.Context, r row) ([]string, error) {
	rs, err := h.runners(ctx, r)
	if err != nil {
		return nil, err
	}
	unit := "x"
	if r.excess {
		unit = " ns"
	}
	c, err := h.compare(ctx, r, rs)
	if err != nil {
		return nil, err
	}
	goal, result := r.target.cells(c.ratio, c.distance, unit)
	if c.pairs < h.pairs {
		result += fmt.Sprintf(" (only %d of %d pairs)", c.pairs, h.pairs)
	}
	peer := rs[c.peer]
	return []string{
		string(c.distance), rs[0].job.format(c.ours), peer.name, peer.job.format(c.theirs),
		digits(c.ratio) + unit, digits(c.low) + " to " + digits(c.high), goal, result,
	}, nil
}

func (h *harness) gaugeCells(ctx context.Context, r row) ([]string, error) {
	v, err := r.gauge(ctx, h, r.weft)
	if err != nil {
		return nil, err
	}
	goal, result := r.target.cells(v, irrelevant, r.unit)
	return []string{digits(v) + r.unit, goal, result}, nil
}

func markdownRow(cells []string) string { return "| " + strings.Join(cells, " | ") + " |" }

// digits prints three significant digits, but at most four decimals.
func digits(v float64) string {
	if math.Abs(v) < 0.00005 {
		return "0"
	}
	decimals := 2 - int(math.Floor(math.Log10(math.Abs(v))))
	return strconv.FormatFloat(v, 'f', min(max(decimals, 0), 4), 64)
}

func cpuModel() string {
	info, _ := os.ReadFile("/proc/cpuinfo") // only a label
	if model, ok := procField(string(info), "model name"); ok {
		return model
	}
	return runtime.GOARCH
}

// procField finds the first "key: value" line in a file from /proc.
func procField(text, key string) (string, bool) {
	for line := range strings.Lines(text) {
		if k, v, ok := strings.Cut(line, ":"); ok && strings.TrimSpace(k) == key {
			return strings.TrimSpace(v), true
		}
	}
	return "", false
}
