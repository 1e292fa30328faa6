package main

import "slices"

// This file holds every row of verbs and its target.

const idleQueuePairs = 10000

var (
	sendLatency = verbsLoad{"send-latency", "Send, 64 B latency", latency, 64, verbsJob{}}
	waitLatency = verbsLoad{"wait-latency", "Send, 64 B latency, with CQ.Wait", latency, 64, verbsJob{Wait: true}}
	udLatency   = verbsLoad{"ud-latency", "UD Send, 64 B latency", latency, 64, verbsJob{Op: opDatagram}}
	sendLists   = verbsLoad{"send-lists", "Send, 64 B rate, lists of 32", batch, 64, verbsJob{}}
	sendCalls   = verbsLoad{"send-calls", "Send, 64 B rate, a call per message", rate, 64, verbsJob{}}
	sendMedium  = verbsLoad{"send-8k", "Send, 8 KiB", rate, 8 * kib, verbsJob{}}
	sendLarge   = verbsLoad{"send-1m", "Send, 1 MiB", rate, mib, verbsJob{}}

	writeLatency    = verbsLoad{"write-latency", "Write, 8 B latency", latency, 8, verbsJob{Op: opWrite}}
	readLatency     = verbsLoad{"read-latency", "Read, 8 B round trip", latency, 8, verbsJob{Op: opRead}}
	fetchAddLatency = verbsLoad{"fetchadd-latency", "Fetch-add round trip", latency, 8, verbsJob{Op: opFetchAdd}}
	writeLarge      = verbsLoad{"write-1m", "Write, 1 MiB", rate, mib, verbsJob{Op: opWrite}}
	readLarge       = verbsLoad{"read-1m", "Read, 1 MiB", rate, mib, verbsJob{Op: opRead}}
)

func verbsRows() []row {
	return slices.Concat(
		verbsSpeedRows(),
		verbsScaleRows(shm), verbsScaleRows(tcp),
		verbsCostRows(shm), verbsCostRows(tcp),
		verbsInfoRows(),
	)
}

func verbsSpeedRows() []row {
	ofCopy, ofUCX, ofStream := target{bound: atLeast, limit: 0.95}, target{bound: atLeast, limit: 1}, target{bound: atLeast, limit: 0.8}
	return []row{
		sendLatency.speed(shm, target{bound: atMost, limit: 1.5}, messages("ucx")),
		sendLists.speed(shm, ofUCX, messages("ucx")),
		writeLatency.onAlloc().speed(shm, target{bound: atMost, limit: 1.25}, alike("ucx")),
		writeLarge.onAlloc().speed(shm, ofCopy, alike("copy")),
		readLarge.onAlloc().speed(shm, ofCopy, alike("copy")),
		sendLarge.speed(shm, ofUCX, messages("ucx")),
		writeLarge.speed(shm, ofUCX, messages("ucx")),
		readLarge.speed(shm, ofUCX, messages("ucx")),

		sendLatency.speed(tcp, target{bound: atMost, limit: 1.15}, messages("ucx")),
		sendLists.speed(tcp, target{bound: atLeast, limit: 2}, messages("zeromq")),
		writeLarge.onAlloc().speed(tcp, ofStream, messages("net")),
		readLarge.onAlloc().speed(tcp, ofStream, messages("net")),
		sendLarge.speed(tcp, ofStream, messages("net")),
		writeLarge.speed(tcp, ofStream, messages("net")),
		readLarge.speed(tcp, ofStream, messages("net")),
	}
}

func verbsScaleRows(t transport) []row {
	return []row{
		sendLists.besideIdle(t, target{bound: atLeast, limit: 0.9}),
		sendLatency.besideIdle(t, target{bound: atMost, limit: 1.11}), // 0.9 of the speed
	}
}

func verbsCostRows(t transport) []row {
	loads := []verbsLoad{sendLatency, waitLatency, udLatency, sendLists, sendCalls, sendLarge, writeLarge, readLarge, fetchAddLatency}
	if t == shm {
		loads = append(loads, writeLatency.onAlloc(), writeLarge.onAlloc(), readLarge.onAlloc())
	}
	var rows []row
	for _, l := range loads {
		rows = append(rows, l.allocations(t, noAllocations))
	}
	return append(rows,
		idleQPCost(idleCPU(t, idleQueuePairs, target{bound: below, limit: 1})),      // percent of a core
		idleQPCost(idleMemory(t, idleQueuePairs, target{bound: atMost, limit: 64})), // KiB per queue pair
	)
}

func verbsInfoRows() []row {
	rows := []row{
		sendCalls.info(shm, messages("ucx")),
		sendMedium.info(shm, messages("ucx")),
		waitLatency.info(shm, messages("ucx")),
		udLatency.info(shm, messages("ucx")),
		writeLatency.info(shm, alike("ucx")),
		readLatency.onAlloc().info(shm, alike("ucx")),
		readLatency.info(shm, alike("ucx")),
		fetchAddLatency.onAlloc().info(shm, alike("ucx")),
		fetchAddLatency.info(shm, alike("ucx")),

		sendCalls.info(tcp, messages("zeromq")),
		sendMedium.info(tcp, messages("ucx")),
		waitLatency.info(tcp, messages("net")),
		udLatency.info(tcp, messages("net")),
		readLatency.info(tcp, alike("ucx")),
		fetchAddLatency.info(tcp, alike("ucx")),
	}
	for _, t := range []transport{shm, tcp} {
		rows = append(rows, sendLatency.onOneCPU(t), sendLists.onOneCPU(t), sendLarge.onOneCPU(t))
	}
	return rows
}
