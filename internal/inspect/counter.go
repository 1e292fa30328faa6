package inspect

import "sync/atomic"

// A Set holds named counters. Fill it while packages initialise.
type Set map[string]*atomic.Uint64

// New adds a counter. Counting is atomic, so it belongs off the hot path.
func (s Set) New(name string) *atomic.Uint64 {
	s[name] = new(atomic.Uint64)
	return s[name]
}

// Values reads every counter.
func (s Set) Values() map[string]uint64 {
	values := make(map[string]uint64, len(s))
	for name, counter := range s {
		values[name] = counter.Load()
	}
	return values
}

// RDSCounters are the counters of package rds and its parts.
var RDSCounters = Set{}
