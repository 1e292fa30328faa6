package main

import (
	"fmt"
	"slices"
)

// This file holds every row of RDS's transfers by cookie, and its target.

var (
	cookieWrite = verbsLoad{"write-1m", "Request, 1 MiB Write and ACK", rate, mib, verbsJob{Op: opWrite, Depth: 4}}
	cookieRead  = verbsLoad{"read-1m", "Request, 1 MiB Read and ACK", rate, mib, verbsJob{Op: opRead, Depth: 4}}
)

func pageFetch(outstanding int) verbsLoad {
	return verbsLoad{
		fmt.Sprintf("page-%d", outstanding), fmt.Sprintf("8 KiB page fetch, %d outstanding", outstanding),
		rate, 8 * kib, verbsJob{Op: opWrite, Depth: outstanding},
	}
}

func cookieRows() []row {
	return slices.Concat(cookieSpeedRows(), cookieInfoRows(), cookieCostRows())
}

func cookieSpeedRows() []row {
	ofUCX, ofStream, ofGRPC := target{bound: atLeast, limit: 2}, target{bound: atLeast, limit: 0.8}, target{bound: atLeast, limit: 5}
	return []row{
		cookieWrite.onAlloc().cookieSpeed(shm, ofUCX).against(messages("ucx")),
		cookieRead.onAlloc().cookieSpeed(shm, ofUCX).against(messages("ucx")),
		pageFetch(1).onAlloc().cookieSpeed(shm, ofGRPC).againstGRPC(),
		pageFetch(16).onAlloc().cookieSpeed(shm, ofGRPC).againstGRPC(),
		pageFetch(1).cookieSpeed(shm, ofGRPC).againstGRPC(),
		pageFetch(16).cookieSpeed(shm, ofGRPC).againstGRPC(),

		cookieWrite.cookieSpeed(tcp, ofStream).against(messages("net")),
		cookieRead.cookieSpeed(tcp, ofStream).against(messages("net")),
		pageFetch(1).cookieSpeed(tcp, ofGRPC).againstGRPC(),
		pageFetch(16).cookieSpeed(tcp, ofGRPC).againstGRPC(),
	}
}

func cookieInfoRows() []row {
	return []row{
		cookieWrite.cookieInfo(shm).against(messages("ucx")),
		cookieRead.cookieInfo(shm).against(messages("ucx")),
		pageFetch(16).kept().onAlloc().cookieInfo(shm).againstGRPC(),
		fetchAddLatency.onAlloc().cookieInfo(shm).against(alike("ucx")),
		fetchAddLatency.cookieInfo(shm).against(alike("ucx")),

		pageFetch(16).kept().cookieInfo(tcp).againstGRPC(),
		fetchAddLatency.cookieInfo(tcp).against(alike("ucx")),
	}
}

func cookieCostRows() []row {
	page := pageFetch(16)
	return []row{
		page.onAlloc().cookieAllocations(shm), page.cookieAllocations(shm), page.kept().onAlloc().cookieAllocations(shm),
		page.cookieAllocations(tcp), page.kept().cookieAllocations(tcp),
	}
}
