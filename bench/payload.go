package main

import "fmt"

const wordLen = 8

// A payload is one end's source and destination. Every request reuses them, as
// in ucx_perftest and the plain stream. Each run has contents of its own, so a
// destination that holds them was written during that run.
type payload struct {
	out, in []byte
	run     int
}

func newPayload(out, in []byte) *payload {
	p := &payload{out: out, in: in}
	p.fill()
	return p
}

// content has a prime period, so that a piece in the wrong place shows.
func content(run, offset int) byte { return byte(1 + (run+offset)%251) }

func (p *payload) fill() {
	for i := range p.out {
		p.out[i] = content(p.run, i)
	}
}

// finishRun checks the first arrived bytes of the destination, and fills the source for the next run.
func (p *payload) finishRun(arrived int) error {
	for i, got := range p.in[:arrived] {
		if want := content(p.run, i); got != want {
			return fmt.Errorf("byte %d of the %d that arrived is %#x, want %#x", i, arrived, got, want)
		}
	}
	p.run++
	p.fill()
	return nil
}
