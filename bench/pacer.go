package main

import "time"

// A pacer ends a loop on time without reading the clock for each message,
// which would cost as much as sending it.
type pacer struct {
	start       time.Time
	limit, last time.Duration
	stride      int
}

func newPacer(d time.Duration) pacer { return pacer{start: time.Now(), limit: d} }

// next returns how many calls to make before asking again, or 0 to stop.
func (p *pacer) next() int { return p.nextAt(time.Since(p.start)) }

func (p *pacer) nextAt(now time.Duration) int {
	const interval = 100 * time.Microsecond
	switch {
	case now >= p.limit:
		return 0
	case now-p.last < interval:
		p.stride *= 2
	case now-p.last > 4*interval:
		p.stride /= 2
	}
	p.last, p.stride = now, max(p.stride, 1)
	return p.stride
}

// repeatFor has step do n rounds at a time, for about d and at least once.
func repeatFor(d time.Duration, step func(n int) error) error {
	p := newPacer(d)
	for n := 1; n > 0; n = p.next() {
		if err := step(n); err != nil {
			return err
		}
	}
	return nil
}
