package cli

import (
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/inventory"
)

type ibstatFlags struct {
	query                  deviceQuery
	list, short, portGUIDs bool
}

func newIBStat(query deviceQuery) *cobra.Command {
	f := ibstatFlags{query: query}
	cmd := &cobra.Command{
		Use:   "ibstat [flags] [CA [PORT]]",
		Short: "Show the state of devices and their ports",
		Example: `  weft ibstat
  weft ibstat weft0 1`,
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.BoolVarP(&f.list, "list_of_cas", "l", false, "print only the names")
	flags.BoolVarP(&f.short, "short", "s", false, "leave out the ports")
	flags.BoolVarP(&f.portGUIDs, "port_list", "p", false, "print only the ports' GUIDs")
	addJSONFlag(cmd, &f.query.asJSON)
	addForeignFlags(cmd, foreignFlag{name: "verbose", shorthand: "v"}, foreignFlag{name: "debug", shorthand: "d"})
	return cmd
}

func (f *ibstatFlags) run(cmd *cobra.Command, args []string) (err error) {
	if err := wantArgs(cmd, args, 0, 2); err != nil {
		return err
	}
	if len(args) > 0 {
		f.query.name = args[0]
	}
	if f.query.byPort = len(args) > 1; f.query.byPort {
		if f.query.port, err = strconv.Atoi(args[1]); err != nil {
			return fmt.Errorf("%q is not a port's number", args[1])
		}
	}
	return f.query.show(cmd, func(w io.Writer, devices []inventory.Device) {
		for _, device := range devices {
			f.print(w, device)
		}
	})
}

func (f *ibstatFlags) print(w io.Writer, d inventory.Device) {
	name, kind := escape(d.Name), nameOf(d.NodeType, "???", "CA", "Switch", "Router", "iWARP RNIC")
	switch {
	case f.portGUIDs:
		for _, port := range d.Ports {
			if port.GUID != 0 {
				fmt.Fprintf(w, "0x%016x\n", uint64(port.GUID))
			}
		}
	case f.list:
		fmt.Fprintln(w, name)
	case f.query.byPort && !f.short:
		fmt.Fprintf(w, "%s: '%s'\n", kind, name)
		printPortStatus(w, d.Ports[0], "", "")
	default:
		fmt.Fprintf(w, "%s '%s'\n", kind, name)
		printLines(w, "\t",
			kind+" type: "+d.Model,
			fmt.Sprint("Number of ports: ", d.PortCount),
			"Firmware version: "+d.Firmware,
			"Hardware version: "+d.Hardware,
			fmt.Sprintf("Node GUID: 0x%016x", uint64(d.NodeGUID)),
			fmt.Sprintf("System image GUID: 0x%016x", uint64(d.SystemGUID)))
		if !f.short {
			for _, port := range d.Ports {
				printPortStatus(w, port, "\t", "\t\t")
			}
		}
	}
}

func printPortStatus(w io.Writer, port inventory.Port, headingIndent, indent string) {
	rate := fmt.Sprint(port.Rate.Gbits)
	if port.Rate.Speed == "FDR10" { // QDR has the same number
		rate += " (FDR10)"
	}
	fmt.Fprintf(w, "%sPort %d:\n", headingIndent, port.Number)
	printLines(w, indent,
		"State: "+nameOf(port.State, "???", "Down", "Initializing", "Armed", "Active"),
		"Physical state: "+nameOf(port.PhysicalState,
			"No state change", "Sleep", "Polling", "Disabled", "PortConfigurationTraining", "LinkUp", "LinkErrorRecovery", "PhyTest"),
		"Rate: "+rate,
		fmt.Sprint("Base lid: ", port.LID),
		fmt.Sprint("LMC: ", port.LMC),
		fmt.Sprint("SM lid: ", port.SMLID),
		fmt.Sprintf("Capability mask: 0x%08x", port.Capabilities),
		fmt.Sprintf("Port GUID: 0x%016x", uint64(port.GUID)),
		"Link layer: "+port.LinkLayer)
}

func printLines(w io.Writer, indent string, lines ...string) {
	for _, line := range lines {
		fmt.Fprintf(w, "%s%s\n", indent, escape(line))
	}
}
