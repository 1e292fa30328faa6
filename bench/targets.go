package main

import "slices"

// This file holds every row of RDS's datagrams and its target. A latency ratio compares
// times, so lower is better; the other ratios compare rates.

func rdsRows() []row {
	return slices.Concat(
		speedRows(),
		[]row{floor(medium, target{bound: atLeast, limit: 0.9})},
		scaleRows(shm), scaleRows(tcp),
		weatherRows(shm), weatherRows(tcp),
		costRows(shm), costRows(tcp),
		attachedRows(sending), attachedRows(receiving),
		tlsRows(), nodeInfoRows(),
	)
}

// A load is a work at one message size.
type load struct {
	id, title string
	work      work
	size      int
}

var (
	smallLatency = load{"latency", "64 B latency", latency, 64}
	smallRate    = load{"rate", "64 B rate, a call per message", rate, 64}
	smallBatches = load{"batch", "64 B rate, batches of 32", batch, 64}
	medium       = load{"8k", "8 KiB", rate, 8 * kib}
	large        = load{"1m", "1 MiB", rate, mib}
)

func speedRows() []row {
	return []row{
		speed(shm, smallLatency, target{bound: atMost, limit: 1.1}, "ucx"),
		speed(shm, smallRate, target{bound: atLeast, limit: 0.9}, "ucx"),
		speed(shm, smallBatches, target{bound: atLeast, limit: 3, far: 2}, "ucx"),
		speed(shm, medium, target{bound: atLeast, limit: 2, far: 1}, "ucx"),
		speed(shm, large, target{bound: atLeast, limit: 2, far: 1}, "ucx"),

		speed(tcp, smallLatency, target{bound: atMost, limit: 1}, "ucx"),
		speed(tcp, smallRate, target{bound: atLeast, limit: 3}, "zeromq"),
		speed(tcp, smallBatches, target{bound: atLeast, limit: 4}, "zeromq"),
		speed(tcp, medium, target{bound: atLeast, limit: 2.5}, "ucx", "zeromq", "grpc"),
		speed(tcp, large, target{bound: atLeast, limit: 0.8}, "net"),
	}
}

func scaleRows(t transport) []row {
	withinTwo := target{bound: atLeast, limit: 0.5}
	return []row{
		scale(t, "peers", "1,000 idle peers at each end", job{IdlePeers: 1000}, withinTwo),
		// Goroutines pinned to one CPU would take turns and never contend.
		scale(t, "goroutines", "8 goroutines sending, unpinned", job{Senders: 8, Layout: unpinned}, withinTwo),
	}
}

func weatherRows(t transport) []row {
	var rows []row
	for _, l := range []layout{crowded, oneCPU} {
		rows = append(rows,
			weather(t, l, smallLatency, target{bound: below, limit: 1}),
			weather(t, l, smallRate, target{bound: above, limit: 1}),
			weather(t, l, large, target{bound: atLeast, limit: 0.6}),
		)
	}
	return rows
}

// noAllocations is not 0: the count covers the whole process, and the runtime allocates too.
var noAllocations = target{bound: below, limit: 0.01}

func costRows(t transport) []row {
	var rows []row
	for _, l := range []load{smallLatency, smallRate, smallBatches, medium, large} {
		rows = append(rows, allocations(t, l, noAllocations))
	}
	return append(rows,
		idleCPU(t, 100, target{bound: below, limit: 1}),       // percent of a core
		idleMemory(t, 1000, target{bound: atMost, limit: 64}), // KiB per peer
	)
}

func attachedRows(s side) []row {
	half := target{bound: atLeast, limit: 0.5}
	return []row{attached(s, smallRate, half), attached(s, medium, half), attached(s, large, half)}
}

func tlsRows() []row {
	twice := target{bound: atLeast, limit: 2}
	return []row{overTLS(smallRate, twice), overTLS(medium, twice)}
}

func nodeInfoRows() []row {
	rows := []row{attached(sending, smallLatency, target{}), overTLS(smallLatency, target{})} // a ping-pong is the same from either end
	for i := range rows {
		rows[i].table = "Attached processes and TLS: " + forInformation
	}
	return rows
}
