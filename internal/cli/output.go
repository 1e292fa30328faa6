package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"
	"unicode/utf16"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/perf"
)

// escape makes text from another process or host safe to show on a terminal.
func escape(text string) string {
	return replaceUnprintable(text, func(r rune) string { return strings.Trim(strconv.QuoteRune(r), "'") })
}

// replaceUnprintable also turns bytes that are not UTF-8 into U+FFFD.
func replaceUnprintable(text string, replace func(rune) string) string {
	var out strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(replace(r))
		}
	}
	return out.String()
}

// printJSON also escapes the control characters that package json lets through, such as U+009B.
func printJSON(w io.Writer, value any) error {
	encoded, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(w, replaceUnprintable(string(encoded), func(r rune) string {
		if r == '\n' { // indentation: those in strings are escaped already
			return "\n"
		}
		var escaped []byte
		for _, unit := range utf16.AppendRune(nil, r) {
			escaped = fmt.Appendf(escaped, `\u%04x`, unit)
		}
		return string(escaped)
	}))
	return err
}

// A jsonOutput is the standard output of a tool that was given --json.
type jsonOutput struct {
	io.Writer
	written bool
}

func (o *jsonOutput) Write(b []byte) (int, error) {
	o.written = true
	return o.Writer.Write(b)
}

// expectJSON lets ensureJSON tell whether the tool has printed its document.
func expectJSON(cmd *cobra.Command) {
	if asJSON, err := cmd.Flags().GetBool("json"); err == nil && asJSON {
		cmd.SetOut(&jsonOutput{Writer: cmd.OutOrStdout()})
	}
}

// ensureJSON prints the document of a tool that failed before it had one of its own.
func ensureJSON(cmd *cobra.Command, failure error) error {
	out, expected := cmd.OutOrStdout().(*jsonOutput)
	if !expected || out.written {
		return nil
	}
	return printJSON(out, struct {
		OK    bool   `json:"ok"`
		Error string `json:"error"`
	}{Error: failure.Error()})
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

// A latency is a histogram's summary, in microseconds.
type latency struct {
	Min  float64 `json:"min"`
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p99_9"`
	Max  float64 `json:"max"`
}

func summarise(h *perf.Histogram) latency {
	return latency{
		Min: microseconds(h.Min()), Mean: microseconds(h.Mean()), Max: microseconds(h.Max()),
		P50: microseconds(h.Quantile(0.5)), P99: microseconds(h.Quantile(0.99)), P999: microseconds(h.Quantile(0.999)),
	}
}
