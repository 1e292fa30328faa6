package main

import "fmt"

// These functions build the kinds of row that cookietargets.go lists.

func (l verbsLoad) kept() verbsLoad {
	l.id += "-kept"
	l.title += ", cookies kept"
	l.verbs.Keep = true
	return l
}

func (l verbsLoad) cookieRow(kind, table string, t transport, goal target) row {
	r := l.row(kind, "Cookies: "+table, t, goal)
	r.id, r.weft.contender = fmt.Sprintf("cookie/%s/%s/%s", kind, t, l.id), "cookie"
	return r
}

func (l verbsLoad) cookieSpeed(t transport, goal target) row {
	return l.cookieRow("speed", "speed", t, goal)
}

func (l verbsLoad) cookieInfo(t transport) row {
	return l.cookieRow("info", forInformation, t, target{})
}

func (l verbsLoad) cookieAllocations(t transport) row {
	r := l.cookieRow("allocs", "allocations per fetch, "+forInformation, t, target{})
	r.gauge = gaugeAllocations
	return r
}

// againstGRPC sets a page fetch against every form of it in gRPC. On one host, those include a Unix socket.
func (r row) againstGRPC() row {
	j := r.weft.job
	j.Transport, j.Verbs = tcp, verbsJob{Depth: j.Verbs.Depth}
	r.peers = []entry{{contender: "grpc-stream", job: j}, {contender: "grpc-unary", job: j}}
	if j.Transport = r.weft.job.Transport; j.Transport == shm {
		const suffix = ", Unix socket"
		r.peers = append(r.peers, entry{"grpc-stream", j, grpcStreamName + suffix}, entry{"grpc-unary", j, grpcUnaryName + suffix})
	}
	return r
}
