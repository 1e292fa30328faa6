package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/inventory"
)

// A deviceQuery is what the three device tools have in common.
type deviceQuery struct {
	sysfs  fs.FS
	name   string // empty for every device
	port   int
	byPort bool // show that port alone
	asJSON bool
}

// newDeviceTools returns the tools that describe the software devices, and the adapters in sysfs.
func newDeviceTools(sysfs fs.FS) []*cobra.Command {
	query := deviceQuery{sysfs: sysfs}
	return []*cobra.Command{newIBVDevices(query), newIBVDevinfo(query), newIBStat(query)}
}

// show prints the devices that q selects, even if others cannot be read.
func (q deviceQuery) show(cmd *cobra.Command, printText func(io.Writer, []inventory.Device)) error {
	devices, softwareErr := inventory.Software()
	adapters, adapterErr := inventory.Adapters(q.sysfs)
	devices = append(devices, adapters...)
	failure := errors.Join(softwareErr, adapterErr)

	if q.name != "" {
		i := slices.IndexFunc(devices, func(d inventory.Device) bool { return d.Name == q.name })
		if i < 0 {
			return errors.Join(fmt.Errorf("there is no device %q; there is %s", q.name, strings.Join(deviceNames(devices), ", ")), failure)
		}
		devices, failure = devices[i:i+1], nil
	}
	shown := []inventory.Device{}
	for _, device := range devices {
		if q.byPort {
			device.Ports = slices.DeleteFunc(device.Ports, func(p inventory.Port) bool { return p.Number != q.port })
			if len(device.Ports) == 0 {
				failure = errors.Join(failure, fmt.Errorf("%s has no port %d", device.Name, q.port))
				continue
			}
		}
		shown = append(shown, device)
	}
	if q.asJSON {
		return errors.Join(failure, printJSON(cmd.OutOrStdout(), shown))
	}
	printText(cmd.OutOrStdout(), shown)
	return failure
}

func deviceNames(devices []inventory.Device) (names []string) {
	for _, device := range devices {
		names = append(names, escape(device.Name))
	}
	return names
}

// nameOf returns the name of one of InfiniBand's numbers.
func nameOf[N ~uint8](number N, names ...string) string {
	if int(number) >= len(names) {
		return "???"
	}
	return names[number]
}

func newIBVDevices(query deviceQuery) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ibv_devices",
		Short:   "List the software devices and the kernel's adapters",
		Example: "  weft ibv_devices",
		Args:    exactArgs(0),
		RunE:    func(cmd *cobra.Command, _ []string) error { return query.show(cmd, printDeviceList) },
	}
	addJSONFlag(cmd, &query.asJSON)
	return cmd
}

func printDeviceList(w io.Writer, devices []inventory.Device) {
	row := func(name, guid string) { fmt.Fprintf(w, "    %-16s\t%s\n", name, guid) }
	row("device", "   node GUID")
	row("------", "----------------")
	for _, device := range devices {
		row(escape(device.Name), fmt.Sprintf("%016x", uint64(device.NodeGUID)))
	}
}
