package main

import (
	"math"
	"slices"
	"strings"
	"testing"
	"time"
)

func within(got, want float64) bool { return math.Abs(got/want-1) < 1e-3 }

func TestParsePerftest(t *testing.T) {
	const warning = "Couldn't get context 5\n"
	if v, err := parsePerftestRate(warning+"0.250000\n", ibSendLat.job(shm)); v != 4e6 || err != nil {
		t.Errorf("latency: got %v, %v", v, err)
	}
	if v, err := parsePerftestRate("100.000000\n"+warning, ibSendBW64K.job(shm)); v != 1600 || err != nil {
		t.Errorf("bandwidth: got %v, %v; want its MB to be 2^20 bytes", v, err)
	}
	for _, out := range []string{"", warning, "inf\n", "-nan\n", "nan\n", "0.000000\n"} {
		if v, err := parsePerftestRate(out, ibSendLat.job(shm)); err == nil {
			t.Errorf("%q: got %v, want an error", out, v)
		}
	}
}

func TestParseNetPIPE(t *testing.T) {
	got, err := parseNetPIPE("      64 48.201510   0.00001013\n 1048576 73459.431887   0.00010890\n")
	if err != nil || len(got) != 2 || got[1].size != mib || !within(got[0].seconds, 10.13e-6) || !within(got[1].seconds, 108.9e-6) {
		t.Errorf("got %v, %v; want the times of the third column", got, err)
	}
	for _, text := range []string{"", "64 48.2\n", "64 inf 0\n", "0 1 1\n"} {
		if got, err := parseNetPIPE(text); err == nil {
			t.Errorf("%q: got %v, want an error", text, got)
		}
	}
}

func TestParseCalls(t *testing.T) {
	if r, err := parseCalls("a warning\ntimed 64 6400 128\n"); r != (callsResult{64, 6400, 128}) || err != nil {
		t.Errorf("got %v, %v", r, err)
	}
	for _, out := range []string{"", "timed 64 6400\n", "timed 0 0 64\n"} {
		if r, err := parseCalls(out); err == nil {
			t.Errorf("%q: got %v, want an error", out, r)
		}
	}
}

const someStats = "weft: processes=1 sends=1 receives=1 writes=0 reads=0 atomics=0 datagrams_sent=0 datagrams_received=0 bytes_sent=60 bytes_received=40 errors=0\n"

func TestTrafficThatAvoidedWeftIsRefused(t *testing.T) {
	if err := checkCarried("1.5\n"+someStats, 100); err != nil {
		t.Error(err)
	}
	if err := checkCarried(someStats, 101); err == nil || !strings.Contains(err.Error(), "only 100 of") {
		t.Errorf("too few bytes: got %v", err)
	}
	if err := checkCarried("1.5\n", 0); err == nil {
		t.Error("no error without statistics")
	}
}

func FuzzToolOutput(f *testing.F) {
	for _, seed := range []string{someStats, "0.25\n", "64 48.2 0.00001\n", "timed 64 6400 128\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, out string) {
		if v, err := parsePerftestRate(out, ibSendLat.job(shm)); err == nil && !(v > 0) {
			t.Errorf("perftest: a rate of %v", v)
		}
		if points, err := parseNetPIPE(out); err == nil && len(points) == 0 {
			t.Error("NetPIPE: no points and no error")
		}
		if r, err := parseCalls(out); err == nil && r.calls <= 0 {
			t.Errorf("%d calls", r.calls)
		}
		if checkCarried(out, 1) == nil && !strings.Contains(out, "bytes_sent=") {
			t.Error("traffic counted without statistics")
		}
	})
}

func TestAShortRunOnlyCalibrates(t *testing.T) {
	var counts []int
	known, j := paces{}, job{Duration: time.Second}
	for range 2 {
		s, err := known.run(j, 16, func(n int) (sample, float64, error) {
			counts = append(counts, n)
			return sample{figure: float64(n)}, 1.0 / 1024, nil
		})
		if s.figure != 1024 || err != nil {
			t.Errorf("got %v, %v; want the full run's sample", s, err)
		}
	}
	if want := []int{16, 1024, 1024}; !slices.Equal(counts, want) {
		t.Errorf("got runs of %v, want %v", counts, want)
	}
}

func TestTheGoTwinTimesEveryCall(t *testing.T) {
	h := &harness{found: map[string][]contender{}}
	if err := h.chooseCPUs(""); err != nil {
		t.Skip(err)
	}
	twins, err := h.contenders(t.Context(), "calls-go")
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range allCalls {
		if !strings.Contains(callsSource, `"`+string(c)+`"`) {
			t.Errorf("dropin/calls.c lacks %s", c)
		}
		j := job{Transport: shm, Size: 64, Layout: oneCPU, Call: c, Duration: 100 * time.Millisecond}
		if s, err := twins[0].run(t.Context(), j); err != nil || s.figure <= 0 {
			t.Errorf("%s: got %v, %v", c, s, err)
		}
	}
}
