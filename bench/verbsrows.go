package main

import (
	"fmt"
	"strings"
)

// These functions build the kinds of row that verbstargets.go lists.

const (
	verbsCostTable = "Verbs: allocation and idle cost"
	verbsInfoTable = "Verbs: " + forInformation
)

// A verbsLoad is a work with one request, on ordinary memory unless it says otherwise.
type verbsLoad struct {
	id, title string
	work      work
	size      int
	verbs     verbsJob
}

func (l verbsLoad) onAlloc() verbsLoad {
	l.id += "-alloc"
	l.title += ", allocator's memory"
	l.verbs.Alloc = true
	return l
}

func (l verbsLoad) job(t transport) job {
	return job{Transport: t, Work: l.work, Size: l.size, Verbs: l.verbs}
}

func (l verbsLoad) row(kind, table string, t transport, goal target) row {
	return row{
		id: fmt.Sprintf("verbs/%s/%s/%s", kind, t, l.id), table: table, title: l.title, target: goal,
		weft: entry{contender: "verbs", job: l.job(t)},
	}
}

// A rival makes a peer's entry from Weft's job.
type rival func(job) entry

// alike is a peer that does the same operation.
func alike(contender string) rival {
	return func(j job) entry { return entry{contender: contender, job: j} }
}

// messages is a peer that moves as many bytes in plain messages, with a call for each.
func messages(contender string) rival {
	return func(j job) entry {
		j.Verbs = verbsJob{}
		if j.Work == batch {
			j.Work = rate
		}
		return entry{contender: contender, job: j}
	}
}

func (r row) against(peer rival) row {
	r.peers = []entry{peer(r.weft.job)}
	return r
}

func (l verbsLoad) speed(t transport, goal target, peer rival) row {
	return l.row("speed", "Verbs: speed", t, goal).against(peer)
}

func (l verbsLoad) info(t transport, peer rival) row {
	return l.row("info", verbsInfoTable, t, target{}).against(peer)
}

// onOneCPU uses CQ.Wait, since an end that spins there only keeps the other from running.
func (l verbsLoad) onOneCPU(t transport) row {
	l.verbs.Wait = true
	l.title = "Both ends on one CPU, with CQ.Wait: " + l.title
	r := l.row("onecpu", verbsInfoTable, t, target{})
	r.weft.job.Layout = oneCPU
	r = r.against(messages("net"))
	r.peers[0].job.Transport = tcp
	return r
}

func (l verbsLoad) besideIdle(t transport, goal target) row {
	r := l.row("scale", "Verbs: beside 10,000 idle queue pairs on the same CQ", t, goal).against(alike("verbs"))
	r.peers[0].as = "Weft, without them"
	r.weft.job.IdlePeers = idleQueuePairs
	return r
}

func (l verbsLoad) allocations(t transport, goal target) row {
	l.title = "Allocations per request: " + l.title
	r := l.row("allocs", verbsCostTable, t, goal)
	r.gauge = gaugeAllocations
	return r
}

// idleQPCost turns a row about RDS's idle peers into the same about queue pairs.
func idleQPCost(r row) row {
	r.id, r.table, r.title = "verbs/"+r.id, verbsCostTable, strings.Replace(r.title, "peer", "queue pair", 1)
	r.weft.contender, r.weft.job.Size = "verbs", visitLen
	return r
}
