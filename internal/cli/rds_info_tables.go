package cli

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/weft-rdma/weft/internal/inspect"
)

// An infoTable is one section of rds-info's output.
type infoTable struct {
	flag, shorthand, usage string
	title, columns         string
	rows                   rowSource
}

type (
	rowSource func([]inspect.Process, addRow)
	addRow    func(cells ...any)
)

// infoTables keeps the order and the titles of rds-tools. Nodes, routes, flows and regions are Weft's own.
var infoTables = []infoTable{
	{
		"tcp", "T", "show the TCP connections between nodes",
		"TCP Connections", "LocalAddr LPort RemoteAddr RPort State Peer Connects RemoteNode TLS Routes Silent LastError", perConnection(tcpRow),
	},
	{
		"counters", "c", "show the counters, summed over the processes",
		"Counters", "CounterName Value", counterRows,
	},
	{
		"sockets", "k", "show the sockets",
		"RDS Sockets", "BoundAddr BPort ConnAddr CPort SndBuf RcvBuf Inode Cong Pid Comm", perSocket(socketRow),
	},
	{
		"connections", "n", "show the connections to other nodes",
		"RDS Connections", "LocalAddr RemoteAddr Tos NextTX NextRX Flgs", perConnection(connectionRow),
	},
	{
		"nodes", "", "show each process's part in the nodes of its addresses, and their settings",
		"RDS Nodes", "Addr Role Guests TLS Paths Allow Pid Comm", nodeRows,
	},
	{
		"routes", "", "show every known way to each peer, best first; failing over takes two",
		"RDS Routes", "LocalNode RemoteNode LocalAddr RemoteAddr InUse", perConnection(routeRows),
	},
	{
		"regions", "", "show the sockets that have memory registered for RDMA",
		"RDMA Regions", "LocalAddr LPort Regions", perSocket(regionRow),
	},
	{
		"flows", "f", "show each socket's destinations, on this host and others",
		"RDS Flows", flowColumns + " Trans State Datagrams QueuedBytes", perFlow(flowCells),
	},
	{
		"receive-queues", "r", "show what has arrived and is unread",
		"Receive Message Queue", "LocalAddr LPort Datagrams Bytes", perSocket(receiveQueueRow),
	},
	{
		"send-queues", "s", "show what waits to be sent",
		"Send Message Queue", flowColumns + " Datagrams", perFlow(func(f inspect.Flow) []any { return unlessZero(f.Unsent) }),
	},
	{
		"retransmit-queues", "t", "show what is sent and not yet acknowledged",
		"Retransmit Message Queue", flowColumns + " Datagrams", perFlow(func(f inspect.Flow) []any { return unlessZero(f.Unacknowledged) }),
	},
}

// perConnection adds a row for each pair of nodes. Every process of an address reports the connection,
// with its own datagrams. The host knows the rest best, but another user's host cannot be asked.
func perConnection(row func(node netip.Addr, c inspect.Connection, add addRow)) rowSource {
	type pair struct{ node, peer netip.Addr }
	return func(processes []inspect.Process, add addRow) {
		var order []pair
		merged := map[pair]inspect.Connection{}
		for _, process := range processes {
			for _, c := range process.RDS.Connections {
				key := pair{nodeOf(process, c.Local.Addr()), c.Peer}
				best, known := merged[key]
				sent, received := best.Sent+c.Sent, best.Received+c.Received
				if !known {
					order = append(order, key)
				}
				if !known || !c.Relayed {
					best = c
				}
				best.Sent, best.Received = sent, received
				merged[key] = best
			}
		}
		for _, key := range order {
			row(key.node, merged[key], add)
		}
	}
}

// nodeOf returns the address of the node that has a path from local.
func nodeOf(p inspect.Process, local netip.Addr) netip.Addr {
	for _, node := range p.RDS.Nodes {
		if slices.Contains(node.Paths, local) {
			return node.Addr
		}
	}
	return local
}

func perSocket(row func(inspect.Process, inspect.Socket, addRow)) rowSource {
	return func(processes []inspect.Process, add addRow) {
		for _, process := range processes {
			for _, socket := range process.RDS.Sockets {
				row(process, socket, add)
			}
		}
	}
}

const flowColumns = "LocalAddr LPort RemoteAddr RPort"

// perFlow adds, after flowColumns, a row for each flow that has cells.
func perFlow(cells func(inspect.Flow) []any) rowSource {
	return perSocket(func(_ inspect.Process, s inspect.Socket, add addRow) {
		for _, flow := range s.Flows {
			if rest := cells(flow); rest != nil {
				add(append([]any{s.Addr.Addr(), s.Addr.Port(), flow.Dst.Addr(), flow.Dst.Port()}, rest...)...)
			}
		}
	})
}

func unlessZero(count uint64) []any {
	if count == 0 {
		return nil
	}
	return []any{count}
}

func counterRows(processes []inspect.Process, add addRow) {
	totals := map[string]uint64{}
	for _, process := range processes {
		for name, value := range process.RDS.Counters {
			totals[name] += value
		}
	}
	for _, name := range slices.Sorted(maps.Keys(totals)) {
		add(name, totals[name])
	}
}

func nodeRows(processes []inspect.Process, add addRow) {
	for _, p := range processes {
		for _, n := range p.RDS.Nodes {
			add(n.Addr, n.Role, n.Guests, yesOrNo(n.TLS), cmp.Or(joinItems(n.Paths), "-"), cmp.Or(joinItems(n.Allow), "all"), p.PID, p.Command)
		}
	}
}

func yesOrNo(on bool) string {
	if on {
		return "yes"
	}
	return "no"
}

func regionRow(_ inspect.Process, s inspect.Socket, add addRow) {
	if s.Regions > 0 {
		add(s.Addr.Addr(), s.Addr.Port(), s.Regions)
	}
}

func tcpRow(_ netip.Addr, c inspect.Connection, add addRow) {
	add(c.Local.Addr(), c.Local.Port(), c.Remote.Addr(), c.Remote.Port(), c.State, cmp.Or(c.Dialect, "-"), c.Connects,
		c.Peer, yesOrNo(c.TLS), len(c.Routes), silence(c.Silent), cmp.Or(c.LastError, "-"))
}

func silence(d time.Duration) string {
	if d == 0 {
		return "-"
	}
	return d.Round(time.Millisecond).String()
}

func routeRows(node netip.Addr, c inspect.Connection, add addRow) {
	for _, r := range c.Routes {
		inUse := c.State == "up" && r.Local == c.Local.Addr() && r.Remote == c.Remote.Addr()
		add(node, c.Peer, r.Local, r.Remote, yesOrNo(inUse))
	}
}

func connectionRow(node netip.Addr, c inspect.Connection, add addRow) {
	const tos = 0
	flags := cmp.Or(map[string]string{"up": "--C-", "connecting": "-c--"}[c.State], "----")
	add(node, c.Peer, tos, c.Sent+1, c.Received+1, flags)
}

// socketRow keeps the columns that Weft has no use for, so that scripts find the others in their places.
func socketRow(p inspect.Process, s inspect.Socket, add addRow) {
	const connectedPort, inode = 0, 0
	congested := 0
	if s.Congested {
		congested = 1
	}
	add(s.Addr.Addr(), s.Addr.Port(), netip.IPv4Unspecified(), connectedPort, s.SendBuffer, s.ReceiveBuffer, inode, congested, p.PID, p.Command)
}

func receiveQueueRow(_ inspect.Process, s inspect.Socket, add addRow) {
	if s.QueuedDatagrams > 0 {
		add(s.Addr.Addr(), s.Addr.Port(), s.QueuedDatagrams, s.QueuedBytes)
	}
}

func flowCells(f inspect.Flow) []any {
	state := "open"
	if !f.Open {
		state = "seeking"
	} else if f.Congested {
		state = "congested"
	}
	return []any{cmp.Or(f.Transport, "-"), state, f.Accepted, f.QueuedBytes}
}
