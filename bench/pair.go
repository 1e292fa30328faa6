package main

import (
	"context"
	"fmt"
	"math"
	"time"
)

// The harness holds this dialogue, in lines, with each end of a pair:
//
//  1. The end binds and prints its address, then reads the other end's.
//  2. It warms up and prints "warm".
//  3. The sender reads a line, so that the pairs of a crowd start together.
//  4. It measures, and prints an endResult as four numbers.
//  5. It exits when its input closes.

// An endResult is what one end reports.
type endResult struct {
	messages    uint64 // one-way, so a round trip counts two
	start, stop int64  // CLOCK_MONOTONIC in nanoseconds; senders only
	allocs      uint64
}

func parseEndResult(line string) (r endResult, err error) {
	if _, err := fmt.Sscan(line, &r.messages, &r.start, &r.stop, &r.allocs); err != nil {
		return r, fmt.Errorf("result %q: %w", line, err)
	}
	return r, nil
}

// An endCommand returns the command line of one end.
type endCommand func(s spec) ([]string, error)

// runPairs runs a job with a contender that follows the dialogue.
func (h *harness) runPairs(ctx context.Context, key string, j job, command endCommand) (sample, error) {
	g := newGroup(ctx, j.setUp()+j.Duration)
	defer g.kill()

	pairs := 1
	if j.Layout == crowded {
		pairs = crowdPairs
	}
	var ends []*process // a sender, its receiver, the next sender...
	var relays []*process
	for range pairs {
		host := h.newHost()
		for _, sender := range []bool{true, false} {
			if !sender && j.Transport == tcp {
				host = h.newHost()
			}
			s := spec{Contender: key, Job: j, Hosts: []string{host}, Sender: sender}
			if j.TLS {
				s.TLS = h.certify(host)
			}
			argv, err := command(s)
			if err != nil {
				return sample{}, err
			}
			if j.Attached == s.side() {
				relays = append(relays, h.startRelay(g, s))
			}
			ends = append(ends, g.start(argv, weftEnv(j.Transport), h.cpusFor(j.Layout, sender)))
		}
	}
	addrs := readLines(ends)
	if j.IdlePeers > 0 {
		h.startIdlePeers(g, key, job{Transport: j.Transport, IdlePeers: j.IdlePeers, Size: headerLen}, addrs)
		g.sleep(time.Second) // lets the timers of those first exchanges run out
	}
	for i, p := range ends {
		p.writeLine(addrs[i^1])
	}
	readLines(ends)
	markRun(relays)
	for i := 0; i < len(ends); i += 2 {
		ends[i].writeLine("go")
	}
	lines := readLines(ends)
	markRun(relays)
	dismiss(ends) // while their relays still carry what closing sends
	if err := g.finish(); err != nil {
		return sample{}, err
	}

	results := make([]endResult, len(lines))
	for i, line := range lines {
		var err error
		if results[i], err = parseEndResult(line); err != nil {
			return sample{}, err
		}
	}
	return combine(j.Work, results)
}

// combine turns results, each sender's before its receiver's, into a sample.
func combine(w work, results []endResult) (sample, error) {
	var messages, allocs, busy float64
	first, last := int64(math.MaxInt64), int64(0)
	for i := 0; i < len(results); i += 2 {
		s, r := results[i], results[i+1]
		if s.messages != r.messages {
			return sample{}, fmt.Errorf("the sender counted %d messages, the receiver %d", s.messages, r.messages)
		}
		messages += float64(s.messages)
		allocs += float64(s.allocs + r.allocs)
		busy += time.Duration(s.stop - s.start).Seconds()
		first, last = min(first, s.start), max(last, s.stop)
	}
	if w == latency {
		return sample{figure: busy / messages, allocs: allocs / messages}, nil
	}
	// Adding up the pairs' own rates would reward pairs that took turns.
	return sample{figure: messages / time.Duration(last-first).Seconds(), allocs: allocs / messages}, nil
}

// weftEnv chooses Weft's transport. Other programs ignore it.
func weftEnv(t transport) []string {
	if t == tcp {
		return []string{"WEFT_SHM=off"}
	}
	return nil
}
