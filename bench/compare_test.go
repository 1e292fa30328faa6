package main

import (
	"errors"
	"slices"
	"strings"
	"testing"
)

func TestSummarizeTakesTheMedianOfRatios(t *testing.T) {
	// The ratio of the medians would be 20/10.
	got := summarize([]round{{10, 10}, {20, 5}, {30, 20}}, false, ratio)
	want := comparison{pairs: 3, peer: 1, ours: 20, theirs: 10, ratio: 1.5, low: 1, high: 4}
	if got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestSummarizeTakesTheMedianOfExcesses(t *testing.T) {
	// The medians differ by 2 s.
	if c := summarize([]round{{2, 1}, {4, 5}, {9, 2}}, true, excessNanoseconds); c.ratio != 1e9 || c.low != -1e9 || c.high != 7e9 {
		t.Errorf("got %+v, want 1 s, from -1 to 7", c)
	}
}

func TestSummarizePicksOnePeerForTheRow(t *testing.T) {
	rounds := []round{{8, 2, 4}, {8, 100, 4}, {8, 2, 4}}
	if c := summarize(rounds, false, ratio); c.peer != 2 || c.low != 2 {
		t.Errorf("rate: got %+v, want peer 2 in every pair, despite peer 1's lucky run", c)
	}
	if c := summarize(rounds, true, ratio); c.peer != 1 || c.ratio != 4 {
		t.Errorf("latency: got %+v, want peer 1 and ratio 4", c)
	}
}

func TestCollectKeepsRoundsOfOneDistance(t *testing.T) {
	for _, tc := range []struct {
		why    string
		probes []distance // repeated as needed
		rounds []float64
		want   distance
	}{
		{"steady", []distance{far}, []float64{0, 1}, far},
		{"a move spoils its round and the rest are not mixed", []distance{near, near, far, far, far}, []float64{2, 3}, far},
		{"too restless for two", []distance{near, near, far, near, far, near, far, near, far, near}, []float64{0}, near},
		{"never still", []distance{near, far}, nil, ""},
	} {
		probed := 0
		rounds, d, err := collect(2,
			func(n int) (round, error) { return round{float64(n)}, nil },
			func() (distance, error) { probed++; return tc.probes[(probed-1)%len(tc.probes)], nil })
		if got := slices.Concat(rounds...); !slices.Equal(got, tc.rounds) || d != tc.want || (err != nil) != (tc.want == "") {
			t.Errorf("%s: got rounds %v, %q, %v; want %v, %q", tc.why, got, d, err, tc.rounds, tc.want)
		}
	}
}

func TestOrderAlternates(t *testing.T) {
	got := slices.Concat(order(2, 0), order(2, 1), order(3, 0), order(3, 1))
	if want := []int{0, 1, 1, 0, 1, 0, 2, 2, 0, 1}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestTargets(t *testing.T) {
	for _, tc := range []struct {
		target target
		v      float64
		at     distance
		met    bool
	}{
		{target{atLeast, 3, 2}, 2.5, near, false},
		{target{atLeast, 3, 2}, 2, far, true},
		{target{atLeast, 3, 0}, 2.5, far, false},
		{target{atMost, 1, 0}, 1, near, true},
		{target{below, 1, 0}, 1, near, false},
		{target{above, 1, 0}, 1, near, false},
	} {
		if got := tc.target.met(tc.v, tc.at); got != tc.met {
			t.Errorf("%v met by %v on %s cores: got %v", tc.target, tc.v, tc.at, got)
		}
	}
}

func TestCombineCountsWallTimeOnce(t *testing.T) {
	inTurn := []endResult{{100, 0, 1e9, 1}, {messages: 100}, {100, 1e9, 2e9, 0}, {messages: 100, allocs: 1}}
	if s, err := combine(rate, inTurn); err != nil || s != (sample{figure: 100, allocs: 0.01}) {
		t.Errorf("rate: got %+v, %v", s, err)
	}
	if s, err := combine(latency, inTurn); err != nil || s.figure != 0.01 {
		t.Errorf("latency: got %+v, %v", s, err)
	}
	if _, err := combine(rate, []endResult{{100, 0, 1e9, 0}, {messages: 99}}); err == nil {
		t.Error("a lost message went unnoticed")
	}
}

func TestRowsAreWellFormed(t *testing.T) {
	seen := map[string]bool{}
	for _, r := range allRows() {
		if seen[r.id] || (r.target.bound == "") != strings.HasSuffix(r.table, forInformation) || (r.gauge == nil) == (len(r.peers) == 0) {
			t.Errorf("%s: needs its own id, a target unless it is for information, and either peers or a gauge", r.id)
		}
		for _, e := range append([]entry{r.weft}, r.peers...) {
			if err := errors.Join(e.job.check(), checkContender(e.contender, e.job)); err != nil || finders[e.contender] == nil {
				t.Errorf("%s: contender %q cannot run its job: %v", r.id, e.contender, err)
			}
		}
		seen[r.id] = true
	}
}
