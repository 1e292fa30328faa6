package perf

import (
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestHistogramAgreesWithSorting(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		durations := rapid.SliceOfN(rapid.Int64Range(0, int64(10*time.Minute)), 1, 200).Draw(t, "durations")
		q := rapid.Float64Range(0, 1).Draw(t, "q")
		var halves [2]Histogram
		var sum int64
		for i, d := range durations {
			halves[i%2].Record(time.Duration(d))
			sum += d
		}
		h := &halves[1]
		h.Merge(&halves[0])

		slices.Sort(durations)
		n := len(durations)
		if int(h.Count()) != n || int64(h.Min()) != durations[0] || int64(h.Max()) != durations[n-1] || int64(h.Mean()) != sum/int64(n) {
			t.Fatalf("count %d, min %d, max %d, mean %d", h.Count(), h.Min(), h.Max(), h.Mean())
		}
		want := durations[max(int(math.Ceil(q*float64(n))), 1)-1]
		if got := int64(h.Quantile(q)); max(got-want, want-got) > want/100 {
			t.Fatalf("quantile %v is %d, want %d within 1%%", q, got, want)
		}
	})
}

func TestHistogramExtremes(t *testing.T) {
	var h Histogram
	if h.Quantile(0.5) != 0 || h.Mean() != 0 {
		t.Error("an empty histogram has statistics")
	}
	h.Record(time.Microsecond)
	h.Record(100 * time.Hour)
	if h.Max() != 100*time.Hour || h.CountBelow(time.Second) != 1 {
		t.Errorf("max %v, %d below a second", h.Max(), h.CountBelow(time.Second))
	}
}

func TestCPUMeterReportsTheChange(t *testing.T) {
	var m CPUMeter
	for _, step := range []struct {
		stat string
		want float64
	}{
		{"cpu  10 0 10 80 0 0 0 0\ncpu0 1", 20},
		{"cpu  40 10 20 100 5 10 15 0\n", 75},
		{"cpu  40 10 20 100 5 10 15 0\n", 0},
	} {
		if got, err := m.advance(step.stat); got != step.want || err != nil {
			t.Errorf("%q: %v, %v; want %v", step.stat, got, err, step.want)
		}
	}
}

func TestStdDev(t *testing.T) {
	var h Histogram
	if got := h.StdDev(); got != 0 {
		t.Errorf("of nothing: %v", got)
	}
	for _, d := range []time.Duration{20, 40, 40, 40, 50, 50, 70, 90} {
		h.Record(d)
	}
	if got := h.StdDev(); got != 20 {
		t.Errorf("got %v, want 20ns", got)
	}
}
