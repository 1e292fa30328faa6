package main

import "slices"

// This file holds every row of stock programs under weft run, and its target.

var (
	ibSendLat   = verbsLoad{"send-lat", "ib_send_lat, 64 B", latency, 64, verbsJob{}}
	ibEventsLat = verbsLoad{"send-lat-events", "ib_send_lat -e, 64 B", latency, 64, verbsJob{Wait: true}}
	ibSendLat4K = verbsLoad{"send-lat-4k", "ib_send_lat, 4 KiB", latency, 4 * kib, verbsJob{}}
	ibWriteLat  = verbsLoad{"write-lat", "ib_write_lat, 8 B", latency, 8, verbsJob{Op: opWrite}}
	ibReadLat   = verbsLoad{"read-lat", "ib_read_lat, 8 B round trip", latency, 8, verbsJob{Op: opRead}}

	ibSendBW64   = verbsLoad{"send-bw-64", "ib_send_bw, 64 B", rate, 64, verbsJob{}}
	ibSendBW64K  = verbsLoad{"send-bw-64k", "ib_send_bw, 64 KiB", rate, 64 * kib, verbsJob{}}
	ibSendBW1M   = verbsLoad{"send-bw-1m", "ib_send_bw, 1 MiB", rate, mib, verbsJob{}}
	ibWriteBW64K = verbsLoad{"write-bw-64k", "ib_write_bw, 64 KiB", rate, 64 * kib, verbsJob{Op: opWrite}}
	ibWriteBW1M  = verbsLoad{"write-bw-1m", "ib_write_bw, 1 MiB", rate, mib, verbsJob{Op: opWrite}}
	ibReadBW64K  = verbsLoad{"read-bw-64k", "ib_read_bw, 64 KiB", rate, 64 * kib, verbsJob{Op: opRead}}
	ibReadBW1M   = verbsLoad{"read-bw-1m", "ib_read_bw, 1 MiB", rate, mib, verbsJob{Op: opRead}}
)

func dropInRows() []row {
	return slices.Concat(
		callRows(),
		afrdsRows(),
		perftestRows(),
		netPIPERows("ucx", "UCX PML"), netPIPERows("openib", "openib BTL"),
		guestRows(ibSendBW64K), guestRows(ibWriteBW64K), guestRows(ibSendLat),
	)
}

func callRows() []row {
	cost := func(c call, title string) row {
		j := job{Transport: shm, Work: latency, Size: 64, Layout: oneCPU, Call: c}
		return row{
			id: "dropin/call/" + string(c), table: "Drop-in: a call from C, less the same from Go", title: title,
			weft: entry{contender: "calls-c", job: j}, excess: true, target: target{bound: atMost, limit: 100},
		}.against(alike("calls-go"))
	}
	return []row{
		cost(callPollEmpty, "ibv_poll_cq, empty"),
		cost(callPollOne, "ibv_poll_cq, one completion"),
		cost(callPostRecv, "ibv_post_recv"),
		cost(callPostSend, "ibv_post_send, 64 B"),
		cost(callStartPollEmpty, "ibv_start_poll, empty"),
		cost(callStartPollOne, "ibv_start_poll to ibv_end_poll, one completion"),
		cost(callWrSend, "ibv_wr_start to ibv_wr_complete, 64 B"),
	}
}

func perftestRows() []row {
	speed := func(l verbsLoad, goal target) row {
		return l.stock("perftest/"+l.id, "Drop-in: perftest", entry{contender: "perftest", job: l.job(shm)}, goal).against(messages("ucx"))
	}
	info := func(l verbsLoad, peer rival) row {
		return l.stock("info/"+l.id, "Drop-in: perftest, "+forInformation, entry{contender: "perftest", job: l.job(shm)}, target{}).against(peer)
	}
	return []row{
		speed(ibSendLat, target{bound: below, limit: 4}),
		speed(ibWriteBW1M, target{bound: atLeast, limit: 1}),
		speed(ibReadBW1M, target{bound: atLeast, limit: 1}),

		info(ibEventsLat, messages("ucx")),
		info(ibSendLat4K, messages("ucx")),
		info(ibWriteLat, alike("ucx")),
		info(ibReadLat, alike("ucx")),
		info(ibSendBW64, messages("ucx")),
		info(ibSendBW64K, messages("ucx")),
		info(ibSendBW1M, messages("ucx")),
		info(ibWriteBW64K, messages("ucx")),
		info(ibReadBW64K, messages("ucx")),
	}
}

func netPIPERows(path, title string) []row {
	overTCP := func(id, work string, j job, times float64) row {
		j.Transport = shm
		return row{
			id: "dropin/mpi/" + path + "/" + id, table: "Drop-in: NetPIPE over Open MPI", title: title + ", " + work,
			weft: entry{contender: "mpi-" + path, job: j}, target: timesBetter(j.Work, times),
		}.against(alike("mpi-tcp"))
	}
	return []row{
		overTCP("latency", "8 B latency", job{Work: latency, Size: 8}, 5),
		overTCP("1m", "1 MiB", job{Work: rate, Size: mib}, 2),
		overTCP("peak", "the peak from 64 KiB to 4 MiB", job{Work: rate, Size: 4 * mib, Peak: true}, 2),
	}
}

func guestRows(l verbsLoad) []row {
	over := func(id string, t transport, times float64, peers ...string) row {
		weft := entry{contender: "guest-weft", job: l.job(t)}
		r := l.stock("guest/"+id+"/"+l.id, "Drop-in: perftest in the lab's guest, emulated", weft, timesBetter(l.work, times))
		r.inGuest = true
		for _, peer := range peers {
			r.peers = append(r.peers, entry{contender: "guest-" + peer, job: l.job(shm)}) // the kernel has one way only
		}
		return r
	}
	return []row{over("shm", shm, 2, "siw", "rxe"), over("tcp-siw", tcp, 1, "siw"), over("tcp-rxe", tcp, 2, "rxe")}
}

func (l verbsLoad) stock(id, table string, weft entry, goal target) row {
	return row{id: "dropin/" + id, table: table, title: l.title, weft: weft, target: goal}
}

// timesBetter is the target of so many times the peer's rate, or that fraction of its latency.
func timesBetter(w work, times float64) target {
	if w == latency {
		return target{bound: atMost, limit: 1 / times}
	}
	return target{bound: atLeast, limit: times}
}
