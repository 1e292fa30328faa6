package sysfs

import (
	"path/filepath"

	"github.com/weft-rdma/weft/internal/tally"
	"github.com/weft-rdma/weft/verbs"
)

// linkCounters tell of cables and switches, so they stay at zero. Monitors expect to find them.
var linkCounters = []string{
	"symbol_error", "link_error_recovery", "link_downed", "local_link_integrity_errors", "excessive_buffer_overrun_errors",
	"port_rcv_errors", "port_rcv_remote_physical_errors", "port_rcv_switch_relay_errors", "port_rcv_constraint_errors",
	"port_xmit_discards", "port_xmit_constraint_errors", "port_xmit_wait", "VL15_dropped",
}

// PortDir returns the directory of the tree at root to which [PortCounts] are added.
func PortDir(root string) tally.Dir {
	return tally.Dir(filepath.Join(root, portDir(verbs.DefaultDevice, 1)))
}

// PortCounts returns the value of each of a port's counter files, for the totals named in [tally.Stats].
// A message counts as one packet.
func PortCounts(stats tally.Counts) tally.Counts {
	const word = 4 // InfiniBand's unit of data
	counts := tally.Counts{
		"counters/port_xmit_data":    stats[tally.BytesSent] / word,
		"counters/port_rcv_data":     stats[tally.BytesReceived] / word,
		"counters/port_xmit_packets": stats[tally.Sends] + stats[tally.Writes] + stats[tally.Reads] + stats[tally.Atomics] + stats[tally.DatagramsSent],
		"counters/port_rcv_packets":  stats[tally.Receives] + stats[tally.DatagramsReceived],
	}
	for _, name := range linkCounters {
		counts["counters/"+name] = 0
	}
	for _, name := range tally.Stats {
		counts["hw_counters/"+name] = stats[name]
	}
	return counts
}
