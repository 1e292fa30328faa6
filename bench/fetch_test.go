package main

import (
	"fmt"
	"testing"
	"time"
)

func TestEveryCookieRowIsCountedAndChecked(t *testing.T) {
	var h harness
	seen := map[entry]bool{}
	for _, r := range cookieRows() {
		for _, e := range append([]entry{r.weft}, r.peers...) {
			if seen[e] || parties[e.contender] == nil {
				continue
			}
			seen[e] = true
			t.Run(fmt.Sprintf("%s/%s/%s", r.id, e.contender, e.job.Transport), func(t *testing.T) {
				joinPair(t, e, [2]string{h.newHost(), h.newHost()}).runTwice(t)
			})
		}
	}
}

func newPools(t *testing.T, j job) (pages, frames *pool) {
	t.Helper()
	var memory holdings
	pages, err := newPool(j, false, memory.buffer)
	if err != nil {
		t.Fatal(err)
	}
	if frames, err = newPool(j, true, memory.buffer); err != nil {
		t.Fatal(err)
	}
	return pages, frames
}

func TestPoolNoticesATransferThatMovedNothing(t *testing.T) {
	for _, l := range []verbsLoad{pageFetch(1), pageFetch(16), pageFetch(maxOutstanding), cookieWrite} {
		pages, frames := newPools(t, l.job(shm))
		for n := range uint64(3 * len(pages.slots)) {
			if frames.arrived(n) == nil {
				t.Fatalf("%s: transfer %d passed before it was made", l.id, n)
			}
			copy(frames.at(n), pages.at(n))
			if err := frames.arrived(n); err != nil {
				t.Fatalf("%s: transfer %d: %v", l.id, n, err)
			}
		}
	}
}

func TestPoolNoticesOneWrongByte(t *testing.T) {
	for _, l := range []verbsLoad{pageFetch(1), cookieWrite} {
		for _, at := range []int{0, l.size / 2, l.size - 1} {
			pages, frames := newPools(t, l.job(shm))
			copy(frames.at(0), pages.at(0))
			frames.at(0)[at] = 0
			onTheClock := l.size == 8*kib || at != l.size/2
			if err := frames.arrived(0); (err != nil) != onTheClock {
				t.Errorf("%s, byte %d: on the clock, got %v", l.id, at, err)
			}
			if frames.check() == nil {
				t.Errorf("%s, byte %d: the check after the run passed", l.id, at)
			}
		}
	}
}

// A countingClient completes every fetch, and has a server that misses some.
type countingClient struct{ asked, done, most, missed uint64 }

func (c *countingClient) request(uint64) error {
	c.asked++
	c.most = max(c.most, c.asked-c.done)
	return nil
}

func (c *countingClient) await(uint64) error {
	c.done++
	return nil
}

func (c *countingClient) finish() (uint64, error) { return c.done - c.missed, nil }

func TestFetchLoopKeepsItsNumberOutstanding(t *testing.T) {
	for _, outstanding := range []uint64{1, 16} {
		c := new(countingClient)
		count, err := (&fetchLoop{client: c, outstanding: outstanding}).drive(time.Millisecond)
		if err != nil || count != c.asked || c.done != c.asked || c.most != min(outstanding, count) {
			t.Errorf("with %d outstanding: counted %d of %+v: %v", outstanding, count, c, err)
		}
	}
}

func TestFetchLoopChecksTheServersCount(t *testing.T) {
	l := fetchLoop{client: &countingClient{missed: 1}, outstanding: 1}
	if _, err := l.drive(0); err == nil {
		t.Error("no error though the server counted one too few")
	}
}
