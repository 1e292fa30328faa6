package main

import (
	"context"
	"fmt"
)

// These functions build the kinds of row that targets.go lists.

const costTable = "Allocation and idle cost"

func (l load) job(t transport) job { return job{Transport: t, Work: l.work, Size: l.size} }

func speed(t transport, l load, goal target, peers ...string) row {
	r := row{
		id: fmt.Sprintf("speed/%s/%s", t, l.id), table: "Speed", title: l.title,
		weft: entry{contender: "weft", job: l.job(t)}, target: goal,
	}
	if l.work == batch {
		l.work = rate // no peer has batch calls
	}
	for _, name := range peers {
		r.peers = append(r.peers, entry{contender: name, job: l.job(t)})
	}
	return r
}

// floor shows how much is left to gain on one host where a peer is near the limit too.
func floor(l load, goal target) row {
	r := speed(shm, l, goal, "ring")
	r.id, r.table = "floor/shm/"+l.id, "Against the floor"
	return r
}

// scale compares Weft, under the conditions in extra, with Weft without them.
func scale(t transport, id, title string, extra job, goal target) row {
	simple := smallRate.job(t)
	simple.Layout = extra.Layout
	loaded := simple
	loaded.Senders, loaded.IdlePeers = extra.Senders, extra.IdlePeers
	return row{
		id: fmt.Sprintf("scale/%s/%s", t, id), table: "Many peers and goroutines", title: "64 B rate, " + title,
		weft: entry{contender: "weft", job: loaded}, target: goal,
		peers: []entry{{contender: "weft", job: simple, as: "Weft, simple case"}},
	}
}

func weather(t transport, where layout, l load, goal target) row {
	title := "Both ends on one CPU: "
	if where == crowded {
		title = fmt.Sprintf("%d busy processes on 2 cores: ", 2*crowdPairs)
	}
	ours, theirs := l.job(t), l.job(tcp)
	ours.Layout, theirs.Layout = where, where
	return row{
		id: fmt.Sprintf("%s/%s/%s", where, t, l.id), table: "Too few CPUs", title: title + l.title,
		weft: entry{contender: "weft", job: ours}, target: goal,
		peers: []entry{{contender: "net", job: theirs}},
	}
}

// attached compares an end whose node another process hosts with one that hosts its own.
func attached(s side, l load, goal target) row {
	relayed := l.job(tcp)
	relayed.Attached = s
	return row{
		id: fmt.Sprintf("attached/%s/%s", s, l.id), table: "A process that does not host its node", title: fmt.Sprintf("Attached %s: %s", s, l.title),
		weft: entry{contender: "weft", job: relayed}, target: goal,
		peers: []entry{{contender: "weft", job: l.job(tcp), as: "Weft, hosting"}},
	}
}

func overTLS(l load, goal target) row {
	r := speed(tcp, l, goal, "grpc")
	r.id, r.table, r.title = "tls/"+l.id, "With mutual TLS 1.3", "TLS: "+l.title
	r.weft.job.TLS, r.peers[0].job.TLS = true, true
	return r
}

func allocations(t transport, l load, goal target) row {
	return row{
		id: fmt.Sprintf("allocs/%s/%s", t, l.id), table: costTable, title: "Allocations per message: " + l.title,
		weft: entry{contender: "weft", job: l.job(t)}, target: goal, gauge: gaugeAllocations,
	}
}

func gaugeAllocations(ctx context.Context, h *harness, e entry) (float64, error) {
	cs, err := h.contenders(ctx, e.contender)
	if err != nil {
		return 0, err
	}
	j := h.complete(e.job)
	if j.Size >= mib {
		j.Duration *= 5 // enough messages to dwarf the runtime's own allocations
	}
	s, err := cs[0].run(ctx, j)
	return s.allocs, err
}

func idleCPU(t transport, peers int, goal target) row {
	return row{
		id: fmt.Sprintf("idle/%s/cpu", t), table: costTable, title: fmt.Sprintf("Share of a core with %d idle peers", peers),
		weft: entry{contender: "weft", job: job{Transport: t, Work: rate, Size: mib, IdlePeers: peers}}, target: goal,
		gauge: gaugeIdleCPU, unit: "%",
	}
}

func idleMemory(t transport, peers int, goal target) row {
	return row{
		id: fmt.Sprintf("idle/%s/memory", t), table: costTable, title: fmt.Sprintf("Resident memory per idle peer, of %d", peers),
		weft: entry{contender: "weft", job: job{Transport: t, Work: rate, Size: mib, IdlePeers: peers}}, target: goal,
		gauge: gaugeIdleMemory, unit: " KiB",
	}
}
