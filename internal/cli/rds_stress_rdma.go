package cli

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/weft-rdma/weft/internal/perf"
	"github.com/weft-rdma/weft/internal/wire/stress"
)

// An rdmaMode is a flag that takes the numbers of rds-tools, or their names.
type rdmaMode stress.Mode

var rdmaModeNames = []string{stress.ReadsAndWrites: "readwrite", stress.ReadsOnly: "readonly", stress.WritesOnly: "writeonly"}

func (m *rdmaMode) Type() string   { return "0|1|2" }
func (m *rdmaMode) String() string { return strconv.Itoa(int(*m)) }

func (m *rdmaMode) Set(text string) error {
	text = strings.Replace(strings.ToLower(strings.TrimSpace(text)), "-only", "only", 1)
	for mode, name := range rdmaModeNames {
		if slices.Contains([]string{strconv.Itoa(mode), name, strings.TrimSuffix(name, "only")}, text) {
			*m = rdmaMode(mode)
			return nil
		}
	}
	return errors.New("write 0 (readwrite), 1 (readonly) or 2 (writeonly)")
}

// addRDMAFlags resets o, and adds its flags.
func addRDMAFlags(flags *pflag.FlagSet, o *stress.RDMAOptions) {
	*o = stress.DefaultRDMAOptions()
	flags.VarP((*byteSize)(&o.Size), "rdma-bytes", "D", "answer each request with an RDMA transfer of this size (times -I); both ends must be Weft")
	flags.Uint32VarP(&o.Segments, "rdma-buffers", "I", o.Segments, "`number` of local segments in a transfer, each of -D bytes")
	flags.VarP((*rdmaMode)(&o.Mode), "rdma-mode", "M", "0 for Reads and Writes in turn, 1 for Reads, 2 for Writes")
	flags.Var((*zeroOrOne)(&o.UseOnce), "rdma-use-once", "let the transfer release its cookie")
	flags.Var((*zeroOrOne)(&o.GetMR), "rdma-use-get-mr", "register a buffer and send its cookie in two calls rather than one")
	flags.Var((*zeroOrOne)(&o.Fence), "rdma-use-fence", "hold a Read's ack with a fence, rather than send it after the notification")
	flags.Var((*zeroOrOne)(&o.CacheMRs), "rdma-cache-mrs", "register each buffer once, and keep its cookie")
	flags.Var((*byteSize)(&o.Alignment), "rdma-alignment", "start each buffer this far into a page")
	flags.BoolVar(&o.KeyOMeter, "rdma-key-o-meter", false, "count the cookies that are issued twice")
}

// completeRDMAOptions applies what one flag implies for another.
func completeRDMAOptions(given *pflag.FlagSet, o *stress.RDMAOptions, active bool) (err error) {
	if active && o.Size == 0 {
		given.Visit(func(flag *pflag.Flag) {
			if strings.HasPrefix(flag.Name, "rdma-") && flag.Value.String() != flag.DefValue {
				err = fmt.Errorf("%s applies to RDMA transfers; give their size with -D", flagName(flag))
			}
		})
	}
	if o.CacheMRs && !given.Changed("rdma-use-get-mr") {
		o.GetMR = true
	}
	return err
}

type rdmaParams struct {
	Size      uint32 `json:"bytes"`
	Segments  uint32 `json:"buffers"`
	Mode      string `json:"mode"`
	Alignment uint32 `json:"alignment"`
	UseOnce   bool   `json:"use_once"`
	GetMR     bool   `json:"use_get_mr"`
	Fence     bool   `json:"use_fence"`
	CacheMRs  bool   `json:"cache_mrs"`
	KeyOMeter bool   `json:"key_o_meter"`
}

// newRDMAParams returns nil for a run without RDMA.
func newRDMAParams(o stress.RDMAOptions) *rdmaParams {
	if o.Size == 0 {
		return nil
	}
	return &rdmaParams{
		Size: o.Size, Segments: o.Segments, Mode: rdmaModeNames[o.Mode], Alignment: o.Alignment,
		UseOnce: o.UseOnce, GetMR: o.GetMR, Fence: o.Fence, CacheMRs: o.CacheMRs, KeyOMeter: o.KeyOMeter,
	}
}

// lines continues the text of --show-params.
func (p *rdmaParams) lines() string {
	if p == nil {
		return ""
	}
	return fmt.Sprintf("  RDMA size  %d x %d\n  RDMA mode  %s\n  Alignment  %d\n  Use once   %t\n  Get MR     %t\n  Fence      %t\n  Cache MRs  %t\n",
		p.Size, p.Segments, p.Mode, p.Alignment, p.UseOnce, p.GetMR, p.Fence, p.CacheMRs)
}

type rdmaTotals struct {
	In       uint64  `json:"transfers_in"`
	Out      uint64  `json:"transfers_out"`
	Cookies  uint64  `json:"cookies_issued"`
	Reissued *uint64 `json:"cookies_reissued,omitempty"`
}

func newRDMATotals(counted perf.RDMATotals, params *rdmaParams) *rdmaTotals {
	if params == nil {
		return nil
	}
	totals := &rdmaTotals{In: counted.In, Out: counted.Out, Cookies: counted.Cookies}
	if params.KeyOMeter {
		totals.Reissued = &counted.Reissued
	}
	return totals
}

func (t *rdmaTotals) lines(verified bool) string {
	checked := "not verified"
	if verified {
		checked = "verified"
	}
	text := fmt.Sprintf("RDMA: %d transfers in (%s), %d out; %d cookies issued", t.In, checked, t.Out, t.Cookies)
	if t.Reissued != nil {
		text += fmt.Sprintf("\nkey-o-meter: %d cookies reissued", *t.Reissued)
	}
	return text
}
