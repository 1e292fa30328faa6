package main

import (
	"io"
	"testing"
	"time"
)

// A script is an endpoint that receives prepared headers and discards the rest.
type script struct {
	endpoint
	headers []uint64
}

func (s *script) Send([]byte) error { return nil }

func (s *script) Recv(p []byte) (int, error) {
	if len(s.headers) == 0 {
		return 0, io.EOF
	}
	le.PutUint64(p, s.headers[0])
	s.headers = s.headers[1:]
	return len(p), nil
}

func TestReceiverChecksSequence(t *testing.T) {
	const lane1 = 1 << laneShift
	for _, tc := range []struct {
		why     string
		work    work
		headers []uint64
		count   uint64 // 0 for an error
	}{
		{"in order", rate, []uint64{0, 1, 2 | lastBit}, 3},
		{"lanes may interleave", rate, []uint64{lane1, 0, lane1 + 1, 1 | lastBit}, 4},
		{"lost", rate, []uint64{0, 2 | lastBit}, 0},
		{"repeated", rate, []uint64{0, 0, 1 | lastBit}, 0},
		{"reordered", rate, []uint64{1, 0, 2 | lastBit}, 0},
		{"a round trip counts two", latency, []uint64{0, 1 | lastBit}, 4},
		{"a lost ping", latency, []uint64{0, 2 | lastBit}, 0},
	} {
		l, err := newLoop(&script{headers: tc.headers}, job{Work: tc.work, Size: 64})
		if err != nil {
			t.Fatal(err)
		}
		if count, err := l.serve(); count != tc.count || (err != nil) != (tc.count == 0) {
			t.Errorf("%s: got %d, %v; want %d", tc.why, count, err, tc.count)
		}
	}
}

func TestPacerRarelyReadsTheClock(t *testing.T) {
	for _, cost := range []time.Duration{10 * time.Nanosecond, time.Millisecond} {
		p := pacer{limit: time.Second}
		var now time.Duration
		reads := 0
		for n := p.nextAt(now); n > 0; n = p.nextAt(now) {
			now += time.Duration(n) * cost
			reads++
		}
		if reads > 10100 || now < time.Second || now > time.Second+time.Millisecond {
			t.Errorf("at %v a message: %d clock reads, stopped at %v", cost, reads, now)
		}
	}
}
