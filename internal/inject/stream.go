package inject

import (
	"time"

	"github.com/weft-rdma/weft/internal/provider"
)

// A Stream decides the faults of one queue pair, whose lock guards it. Each draw is a
// hash of the seed and of places in sequences, so that no draw depends on timing or on another.
type Stream struct {
	adapter *Adapter
	key     uint64
	typ     provider.QPType

	posted, postedAtReset uint64

	message, refusals uint64 // the last message that arrived, and how often it has been turned down
}

// NewStream returns the stream of the adapter's next queue pair.
func (a *Adapter) NewStream(t provider.QPType) Stream {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.streams++
	return Stream{adapter: a, key: mix(mix(0, a.spec.Seed), a.streams), typ: t}
}

// An Outcome is what becomes of a request in the end.
type Outcome uint8

// The outcomes. What the last two mean depends on whether the queue pair is reliable.
const (
	Delivered Outcome = iota
	Lost
	QPFails
	PeerIsDead
	PortIsDown // for longer than the request can wait
)

// A Fate is what is in store for a request.
type Fate struct {
	Due     time.Duration // on [clock.Now]; nothing happens before
	Outcome Outcome
	Held    bool // it waits for the port
}

// Post decides for the next request. On RC, patience is how long that may go unanswered, or 0 for ever.
func (s *Stream) Post(now, patience time.Duration) Fate {
	spec := &s.adapter.spec
	s.posted++
	beyond := func(limit uint64) bool { return limit != 0 && s.posted-s.postedAtReset > limit }
	upAt := s.adapter.countRequest(now)
	fate := Fate{Due: now + spec.Delay + time.Duration(s.draw(forJitter, s.posted, 0)*float64(spec.Jitter))}
	switch {
	case beyond(spec.QPErrorAfter):
		fate.Outcome = QPFails
	case s.typ != provider.UD && beyond(spec.PeerDeathAfter):
		fate.Outcome = PeerIsDead
	case s.typ != provider.RC && upAt > now:
		fate.Outcome = PortIsDown
	case s.typ != provider.RC && s.draw(forLoss, s.posted, 0)*100 < spec.LossPercent:
		fate.Outcome = Lost
	case patience != 0 && upAt-now > patience:
		fate = Fate{Due: now + patience, Outcome: PortIsDown, Held: true}
	case upAt > now:
		fate.Due, fate.Held = max(fate.Due, upAt), true
	}
	return fate
}

// Reset starts the counts toward an error and a death again, for a queue pair that has gone to RESET.
func (s *Stream) Reset() { s.postedAtReset = s.posted }

// NotReady reports whether to turn down a try of the message that follows so many received ones.
// Once it has let a message pass, it always does, however often that finds no receive.
func (s *Stream) NotReady(received uint64) bool {
	if s.message != received {
		s.message, s.refusals = received, 0
	}
	refuse := s.draw(forRNR, received, s.refusals)*100 < s.adapter.spec.RNRPercent
	if refuse {
		s.refusals++
	}
	return refuse
}

type purpose uint64

const (
	forJitter purpose = iota
	forLoss
	forRNR
)

// draw returns a number from 0 up to 1.
func (s *Stream) draw(p purpose, place, try uint64) float64 {
	return float64(mix(mix(mix(s.key, uint64(p)), place), try)>>11) / (1 << 53)
}

// mix is output n of SplitMix64. People record seeds in their tests, so it must never change.
func mix(state, n uint64) uint64 {
	z := state + (n+1)*0x9E3779B97F4A7C15
	z = (z ^ z>>30) * 0xBF58476D1CE4E5B9
	z = (z ^ z>>27) * 0x94D049BB133111EB
	return z ^ z>>31
}
