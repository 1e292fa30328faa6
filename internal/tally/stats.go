package tally

import (
	"fmt"
	"strings"
)

// StatsVariable names the [Dir] of the nearest weft run --stats above a process.
const StatsVariable = "WEFT_STATS"

// The counters of weft run --stats.
const (
	Processes         = "processes" // that started Weft's engine
	Sends             = "sends"
	Receives          = "receives"
	Writes            = "writes"
	Reads             = "reads"
	Atomics           = "atomics"
	DatagramsSent     = "datagrams_sent"
	DatagramsReceived = "datagrams_received"
	BytesSent         = "bytes_sent"
	BytesReceived     = "bytes_received"
	Errors            = "errors"
)

// Stats lists those counters, in the order in which they are printed.
var Stats = []string{Processes, Sends, Receives, Writes, Reads, Atomics, DatagramsSent, DatagramsReceived, BytesSent, BytesReceived, Errors}

// StatsLine is the line with which weft run --stats ends.
func StatsLine(counts Counts) string {
	var line strings.Builder
	line.WriteString("weft:")
	for _, name := range Stats {
		fmt.Fprintf(&line, " %s=%d", name, counts[name])
	}
	return line.String()
}
