package inject

import (
	"slices"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/provider"
)

// losses returns the places of the lost requests among the next ones.
func losses(s *Stream, requests int) (places []int) {
	for i := range requests {
		if s.Post(0, 0).Outcome == Lost {
			places = append(places, i)
		}
	}
	return places
}

func TestSeedsKeepTheirMeaning(t *testing.T) {
	if got := mix(0, 0); got != 0xE220A8397B1DCDAF {
		t.Errorf("the first output of SplitMix64 is %#x", got)
	}
	s := NewAdapter(Spec{Seed: 7, LossPercent: 10}).NewStream(provider.UD)
	if got, want := losses(&s, 50), []int{10, 23, 24, 38, 41, 45, 47}; !slices.Equal(got, want) {
		t.Errorf("seed 7 loses %v, and has always lost %v", got, want)
	}
}

func TestStreamsAreIndependent(t *testing.T) {
	lost := func(spec Spec, queuePair int) []int {
		spec.LossPercent = 10
		adapter := NewAdapter(spec)
		for range queuePair {
			earlier := adapter.NewStream(provider.UC)
			losses(&earlier, 10)
		}
		s := adapter.NewStream(provider.UC)
		return losses(&s, 10000)
	}
	plain := lost(Spec{}, 0)
	if len(plain) < 900 || len(plain) > 1100 {
		t.Errorf("10%% of 10000 came to %d", len(plain))
	}
	if slices.Equal(plain, lost(Spec{Seed: 1}, 0)) || slices.Equal(plain, lost(Spec{}, 1)) {
		t.Error("another seed or another queue pair loses the same requests")
	}
	if !slices.Equal(plain, lost(Spec{Jitter: time.Second, RNRPercent: 50}, 0)) {
		t.Error("other faults change which requests are lost")
	}
}

func TestJitterSpansItsRange(t *testing.T) {
	s := NewAdapter(Spec{Delay: 1000, Jitter: 10}).NewStream(provider.RC)
	var dues []time.Duration
	for range 1000 {
		dues = append(dues, s.Post(500, 0).Due)
	}
	if least, most := slices.Min(dues), slices.Max(dues); least != 1500 || most != 1509 {
		t.Errorf("requests are due from %d to %d", least, most)
	}
}

func TestFatesDuringAnOutage(t *testing.T) {
	adapter := NewAdapter(Spec{PortDownAfter: 1, PortUpAfter: 100})
	rc, ud := adapter.NewStream(provider.RC), adapter.NewStream(provider.UD)
	for _, step := range []struct {
		why           string
		stream        *Stream
		now, patience time.Duration
		want          Fate
	}{
		{"before", &ud, 5, 0, Fate{Due: 5}},
		{"just patient enough", &rc, 10, 100, Fate{Due: 110, Held: true}},
		{"not quite", &rc, 10, 99, Fate{Due: 109, Held: true, Outcome: PortIsDown}},
		{"patient for ever", &rc, 20, 0, Fate{Due: 110, Held: true}},
		{"a datagram does not wait", &ud, 109, 0, Fate{Due: 109, Outcome: PortIsDown}},
		{"after", &ud, 110, 0, Fate{Due: 110}},
	} {
		if got := step.stream.Post(step.now, step.patience); got != step.want {
			t.Errorf("%s: got %+v, want %+v", step.why, got, step.want)
		}
	}
}

func TestAMessageThatHasPassedPassesAgain(t *testing.T) {
	s := NewAdapter(Spec{RNRPercent: 90}).NewStream(provider.RC)
	for message := range uint64(100) {
		for refused := true; refused; {
			refused = s.NotReady(message)
		}
		if s.NotReady(message) {
			t.Fatalf("message %d passed, and was then turned down", message)
		}
	}
}
