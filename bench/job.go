package main

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// A transport is the path between two ends.
type transport string

const (
	shm transport = "shm"
	tcp transport = "tcp"
)

func (t transport) title() string {
	if t == shm {
		return "same host"
	}
	return "TCP"
}

// A work is a pattern of traffic.
type work string

const (
	latency work = "latency" // one message each way, in turn
	rate    work = "rate"    // one way, a call per message
	batch   work = "batch"   // one way, a call per batchLen messages
)

// A layout says how many pairs of processes run, and on which CPUs.
type layout string

const (
	pinned   layout = "pinned"   // a CPU for each end
	unpinned layout = "unpinned" // wherever the kernel puts them
	oneCPU   layout = "onecpu"   // both ends on one CPU
	crowded  layout = "crowded"  // crowdPairs pairs at once, sharing two CPUs
)

// A side is one of the two ends.
type side string

const (
	sending   side = "sender"
	receiving side = "receiver"
)

const (
	batchLen   = 32
	crowdPairs = 8
	kib        = 1 << 10
	mib        = 1 << 20
)

// A job describes one run, whichever contender does it.
type job struct {
	Transport transport
	Work      work
	Size      int
	Layout    layout        // empty: the harness's default
	Senders   int           // goroutines sharing the sending end; 0 means one
	IdlePeers int           // further peers that each end has talked to
	Attached  side          // the end whose node a third process hosts, or empty
	TLS       bool          // mutual TLS 1.3
	Duration  time.Duration // of the measured part; set by the harness
	Verbs     verbsJob
	Call      call // the verbs call to time, in place of any traffic between two ends
	Peak      bool // the best bandwidth at any size up to Size, counted in messages of Size
}

// setUp is how long the idle peers may take to connect.
func (j job) setUp() time.Duration { return time.Duration(j.IdlePeers) * 3 * time.Millisecond }

// warmup is a tenth of the run because ucx_perftest allows itself no more.
func (j job) warmup() time.Duration { return j.Duration / 10 }

func (j job) check() error {
	switch {
	case j.Transport != shm && j.Transport != tcp:
		return fmt.Errorf("unknown transport %q; use shm or tcp", j.Transport)
	case !slices.Contains([]work{latency, rate, batch}, j.Work):
		return fmt.Errorf("unknown work %q; use latency, rate or batch", j.Work)
	case !slices.Contains([]layout{"", pinned, unpinned, oneCPU, crowded}, j.Layout):
		return fmt.Errorf("unknown layout %q; use pinned, unpinned, onecpu or crowded", j.Layout)
	case j.Size < headerLen:
		return fmt.Errorf("size %d cannot hold a sequence number; use at least %d", j.Size, headerLen)
	case j.Senders < 0 || j.Senders > maxLanes:
		return fmt.Errorf("%d senders; use 1 to %d", j.Senders, maxLanes)
	case j.Senders > 1 && j.Work == latency:
		return fmt.Errorf("latency has one sender, not %d; use rate or batch", j.Senders)
	case j.IdlePeers < 0 || j.IdlePeers > maxIdlePeers:
		return fmt.Errorf("%d idle peers; use 0 to %d", j.IdlePeers, maxIdlePeers)
	}
	return errors.Join(j.checkNode(), j.checkVerbs(), j.Call.check())
}

func (j job) checkNode() error {
	switch {
	case j.Attached == "" && !j.TLS:
		return nil
	case !slices.Contains([]side{"", sending, receiving}, j.Attached):
		return fmt.Errorf("unknown end %q; use sender or receiver", j.Attached)
	case j.Transport != tcp:
		return errors.New("-tls and -attached change nothing within a host; add -transport tcp")
	case j.TLS && j.IdlePeers > 0:
		return errors.New("idle peers have no certificates; leave out -idle or -tls")
	}
	return nil
}

const maxIdlePeers = 10000

// A sample is the outcome of one run.
type sample struct {
	// figure is seconds per half round trip (or per Read, atomic or Call) for latency, else messages per second.
	figure float64
	// allocs is heap allocations per message, both ends together (Go contenders only).
	allocs float64
}

// format prints a figure in the unit that suits the job.
func (j job) format(figure float64) string {
	switch {
	case j.Call != "", j.Work == latency && figure < 1e-6:
		return digits(figure*1e9) + " ns"
	case j.Work == latency:
		return digits(figure*1e6) + " µs"
	case j.Size < kib:
		return digits(figure/1e6) + " M/s"
	}
	return digits(figure*float64(j.Size)/1e9) + " GB/s"
}
