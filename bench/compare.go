package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// A runner is one build of a contender with its job.
type runner struct {
	contender
	job job
}

// A round is Weft's figure, then each peer's, taken back to back. It makes one
// pair with whichever peer turns out fastest.
type round []float64

// A comparison is the outcome of a row that has peers.
type comparison struct {
	distance         distance
	pairs            int
	peer             int     // the fastest one's index in a round
	ours, theirs     float64 // medians
	ratio, low, high float64 // the median and the extremes of the pairs' ratios, or of another contrast
}

// A contrast sets Weft's figure against a peer's.
type contrast func(ours, theirs float64) float64

func ratio(ours, theirs float64) float64 { return ours / theirs }

func excessNanoseconds(ours, theirs float64) float64 { return (ours - theirs) * 1e9 }

// runners returns Weft, then every build of the row's peers.
func (h *harness) runners(ctx context.Context, r row) ([]runner, error) {
	var rs []runner
	for _, e := range append([]entry{r.weft}, r.peers...) {
		cs, err := h.contenders(ctx, e.contender)
		if err != nil {
			return nil, err
		}
		for _, c := range cs {
			if e.as != "" {
				c.name = e.as
			}
			rs = append(rs, runner{c, h.complete(e.job)})
		}
	}
	return rs, nil
}

// collect runs rounds until want of them agree on the distance of the CPUs, and
// returns those. On a machine too restless for that it returns fewer.
func collect(want int, run func(n int) (round, error), probe func() (distance, error)) ([]round, distance, error) {
	kept := map[distance][]round{}
	var most distance
	before, err := probe()
	if err != nil {
		return nil, "", err
	}
	for n := 0; len(kept[most]) < want && n < 3*want+3; n++ {
		r, err := run(n)
		if err != nil {
			return nil, "", err
		}
		after, err := probe()
		if err != nil {
			return nil, "", err
		}
		if after == before {
			kept[after] = append(kept[after], r)
			if len(kept[after]) > len(kept[most]) {
				most = after
			}
		}
		before = after
	}
	if most == "" {
		return nil, "", errors.New("the CPUs moved between near and far during every pair")
	}
	return kept[most], most, nil
}

// collectAt is collect for one distance, which it waits for.
func collectAt(ctx context.Context, d distance, want int, run func(n int) (round, error), probe func() (distance, error)) ([]round, error) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	var kept []round
	for len(kept) < want && ctx.Err() == nil {
		if now, err := probe(); err != nil {
			return nil, err
		} else if now != d {
			time.Sleep(100 * time.Millisecond) // the host moves CPUs that have been idle
			continue
		}
		r, err := run(len(kept))
		if err != nil {
			return nil, err
		}
		if after, err := probe(); err != nil {
			return nil, err
		} else if after == d {
			kept = append(kept, r)
		}
	}
	if len(kept) == 0 {
		return nil, fmt.Errorf("the cores were never %s for a whole pair", d)
	}
	return kept, nil
}

func (h *harness) compare(ctx context.Context, r row, rs []runner) (comparison, error) {
	run := func(n int) (round, error) {
		figures := make(round, len(rs))
		for _, i := range order(len(rs), n) {
			s, err := rs[i].run(ctx, rs[i].job)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", rs[i].name, err)
			}
			if h.verbose {
				logf("  %s: %s", rs[i].name, rs[i].job.format(s.figure))
			}
			figures[i] = s.figure
		}
		return figures, nil
	}
	probe := func() (distance, error) { return h.distance(rs[0].job.Layout) }
	if r.inGuest && h.cores == "" {
		// Its runs are so long that many pairs would be dropped.
		probe = func() (distance, error) { return emulated, nil }
	}
	var rounds []round
	var d distance
	var err error
	if h.cores == "" || rs[0].job.Layout == oneCPU {
		rounds, d, err = collect(h.pairs, run, probe)
	} else {
		d = h.cores
		rounds, err = collectAt(ctx, d, h.pairs, run, probe)
	}
	if err != nil {
		return comparison{}, err
	}
	against := ratio
	if r.excess {
		against = excessNanoseconds
	}
	c := summarize(rounds, rs[0].job.Work == latency, against)
	c.distance = d
	return c, nil
}

// order is the sequence of round n. Weft, runner 0, goes in the middle, close to
// every peer, and alternate rounds run backwards so that drift favours nobody.
func order(runners, n int) []int {
	var seq []int
	for i := 1; i < runners; i++ {
		seq = append(seq, i)
	}
	seq = slices.Insert(seq, len(seq)/2, 0)
	if n%2 == 1 {
		slices.Reverse(seq)
	}
	return seq
}

// summarize compares Weft with the peer whose median is best. Taking each
// round's best instead would set Weft against the luckiest of several runs.
func summarize(rounds []round, lowerIsBetter bool, against contrast) comparison {
	each := func(f func(round) float64) []float64 {
		vs := make([]float64, len(rounds))
		for i, r := range rounds {
			vs[i] = f(r)
		}
		return vs
	}
	c := comparison{pairs: len(rounds), ours: median(each(func(r round) float64 { return r[0] }))}
	for i := 1; i < len(rounds[0]); i++ {
		m := median(each(func(r round) float64 { return r[i] }))
		if i == 1 || (m < c.theirs) == lowerIsBetter {
			c.peer, c.theirs = i, m
		}
	}
	ratios := each(func(r round) float64 { return against(r[0], r[c.peer]) })
	c.ratio, c.low, c.high = median(ratios), slices.Min(ratios), slices.Max(ratios)
	return c
}

func median(vs []float64) float64 {
	s := slices.Sorted(slices.Values(vs))
	return (s[(len(s)-1)/2] + s[len(s)/2]) / 2
}
