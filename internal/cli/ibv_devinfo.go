package cli

import (
	"fmt"
	"io"
	"math/bits"
	"net/netip"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/inventory"
)

func newIBVDevinfo(query deviceQuery) *cobra.Command {
	var list, verbose bool
	cmd := &cobra.Command{
		Use:   "ibv_devinfo [flags]",
		Short: "Describe devices and their ports",
		Long: `Describe the software devices and the kernel's adapters. An adapter is described
from sysfs, so the lines that only its driver can answer, such as its MTU and its
limits, are left out.`,
		Example: `  weft ibv_devinfo
  weft ibv_devinfo -v -d weft0`,
		Args: exactArgs(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			query.byPort = cmd.Flags().Changed("ib-port")
			if list {
				return query.show(cmd, printHCAList)
			}
			return query.show(cmd, func(w io.Writer, devices []inventory.Device) {
				for _, device := range devices {
					devinfoPrinter{w: w, verbose: verbose}.device(device)
				}
			})
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&query.name, "ib-dev", "d", "", "describe only this `device`")
	flags.IntVarP(&query.port, "ib-port", "i", 0, "describe only this `port` of each device")
	flags.BoolVarP(&list, "list", "l", false, "print only the names")
	flags.BoolVarP(&verbose, "verbose", "v", false, "print limits and GIDs too")
	addJSONFlag(cmd, &query.asJSON)
	return cmd
}

func printHCAList(w io.Writer, devices []inventory.Device) {
	noun := "HCAs"
	if len(devices) == 1 {
		noun = "HCA"
	}
	fmt.Fprintf(w, "%d %s found:\n", len(devices), noun)
	for _, name := range deviceNames(devices) {
		fmt.Fprintf(w, "\t%s\n", name)
	}
	fmt.Fprintln(w)
}

type devinfoPrinter struct {
	w       io.Writer
	verbose bool
	indent  int // in tabs
}

// field prints a line, unless its value is empty. Tabs lead to the value's column.
func (p devinfoPrinter) field(label, format string, args ...any) {
	const tab = 8
	valueTab := 5 + p.indent/3 // a port's values are one further right
	if value := escape(fmt.Sprintf(format, args...)); value != "" {
		gap := max(valueTab-p.indent-len(label+":")/tab, 1)
		fmt.Fprintf(p.w, "%s%s:%s%s\n", strings.Repeat("\t", p.indent), label, strings.Repeat("\t", gap), value)
	}
}

func (p devinfoPrinter) device(d inventory.Device) {
	fmt.Fprintf(p.w, "hca_id:\t%s\n", escape(d.Name))
	p.indent = 1
	p.field("transport", "%s", transportOf(d.NodeType))
	p.field("fw_ver", "%s", d.Firmware)
	p.field("node_guid", "%v", d.NodeGUID)
	p.field("sys_image_guid", "%v", d.SystemGUID)
	if d.Vendor != nil {
		p.field("vendor_id", "0x%04x", d.Vendor.ID)
		p.field("vendor_part_id", "%d", d.Vendor.Part)
	}
	if revision, err := strconv.ParseUint(strings.TrimPrefix(d.Hardware, "0x"), 16, 32); err == nil {
		p.field("hw_ver", "0x%X", revision)
	}
	p.field("board_id", "%s", d.BoardID)
	p.field("phys_port_cnt", "%d", d.PortCount)
	if p.verbose && d.Limits != nil {
		p.limits(*d.Limits)
	}
	p.indent = 3
	for _, port := range d.Ports {
		fmt.Fprintf(p.w, "\t\tport:\t%d\n", port.Number)
		if p.port(port); p.verbose {
			p.portDetails(port, d.NodeType)
		}
		fmt.Fprintln(p.w)
	}
}

func transportOf(t inventory.NodeType) string {
	switch t {
	case inventory.CA, inventory.Switch, inventory.Router:
		return "InfiniBand (0)"
	case inventory.RNIC:
		return "iWARP (1)"
	}
	return "unspecified (4)"
}

func (p devinfoPrinter) limits(l inventory.Limits) {
	p.field("max_mr_size", "%#x", l.MRSize)
	for _, limit := range []struct {
		label string
		value int
	}{
		{"max_qp", l.QP}, {"max_qp_wr", l.WR}, {"max_sge", l.SGE}, {"max_sge_rd", l.SGE}, {"max_inline_data", l.Inline},
		{"max_cq", l.CQ}, {"max_cqe", l.CQE}, {"max_mr", l.MR}, {"max_pd", l.PD},
		{"max_qp_rd_atom", l.Reads}, {"max_qp_init_rd_atom", l.Reads}, {"max_mw", l.MR}, {"max_mcast_grp", l.MulticastGroups},
		{"max_ah", l.AH}, {"max_srq", l.SRQ}, {"max_srq_wr", l.WR}, {"max_srq_sge", l.SGE},
	} {
		p.field(limit.label, "%d", limit.value)
	}
}

func (p devinfoPrinter) port(port inventory.Port) {
	p.field("state", "%s (%d)", nameOf(port.State, "PORT_NOP", "PORT_DOWN", "PORT_INIT", "PORT_ARMED", "PORT_ACTIVE"), port.State)
	if port.MTU != 0 {
		code := bits.Len(uint(port.MTU / 256))
		p.field("max_mtu", "%d (%d)", port.MTU, code)
		p.field("active_mtu", "%d (%d)", port.MTU, code)
	}
	p.field("sm_lid", "%d", port.SMLID)
	p.field("port_lid", "%d", port.LID)
	p.field("port_lmc", "0x%02x", port.LMC)
	p.field("link_layer", "%s", port.LinkLayer)
}

func (p devinfoPrinter) portDetails(port inventory.Port, node inventory.NodeType) {
	if port.MaxMessage != 0 {
		p.field("max_msg_sz", "%#x", port.MaxMessage)
	}
	p.field("port_cap_flags", "0x%08x", port.Capabilities)
	p.field("sm_sl", "%d", port.SMSL)
	p.field("pkey_tbl_len", "%d", port.PKeyTableLen)
	p.field("gid_tbl_len", "%d", port.GIDTableLen)
	if rate := port.Rate; rate.WidthCode() != 0 {
		p.field("active_width", "%dX (%d)", rate.Lanes, rate.WidthCode())
		p.field("active_speed", "%.1f Gbps (%d)", rate.Gbits/float64(rate.Lanes), rate.SpeedCode())
	}
	if node <= inventory.Router {
		p.field("phys_state", "%s (%d)", nameOf(port.PhysicalState,
			"???", "SLEEP", "POLLING", "DISABLED", "PORT_CONFIGURATION_TRAINING", "LINK_UP", "LINK_ERROR_RECOVERY", "PHY TEST"), port.PhysicalState)
	}
	for _, entry := range port.GIDs {
		p.field(fmt.Sprintf("GID[%3d]", entry.Index), "%s", describeGID(entry, port.LinkLayer))
	}
}

// describeGID shortens only those GIDs that RoCE v2 uses as IP addresses.
func describeGID(entry inventory.GIDEntry, linkLayer string) string {
	full := netip.AddrFrom16(entry.GID).StringExpanded()
	switch {
	case linkLayer != "Ethernet":
		return full
	case entry.Type == "RoCE v2":
		return entry.GID.String() + ", RoCE v2"
	}
	return full + ", RoCE v1"
}
