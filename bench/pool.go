package main

import (
	"bytes"
	"fmt"
)

// maxOutstanding keeps a pool's pages fewer than the period of content, so that they all differ.
const maxOutstanding = 128

// A pool is one end's memory in a run of transfers: the pages that they come
// from, or the frames that they go to. Transfer n takes the nth of each, in
// rotation. There is one page more than there are frames, so a frame never
// holds already what the next transfer brings.
type pool struct {
	slots   [][]byte
	pages   uint64
	pattern []byte   // page i is this from byte i on
	held    []uint64 // for each frame, the page that it got last; nil in a pool of pages
}

// frameCount fills about 1 MiB. It is a multiple of the depth, so that goroutines
// which take every depth'th transfer share no frame.
func frameCount(j job) int {
	return j.outstanding() * max(1, min(mib/j.Size, maxOutstanding)/j.outstanding())
}

// newPool takes its memory from one call of buffer, as a database's cache does.
func newPool(j job, ofFrames bool, buffer func(size int) ([]byte, error)) (*pool, error) {
	slots := frameCount(j) + 1
	p := &pool{pages: uint64(slots), pattern: make([]byte, j.Size+slots)}
	for i := range p.pattern {
		p.pattern[i] = content(0, i)
	}
	if ofFrames {
		slots--
		p.held = make([]uint64, slots)
	}
	memory, err := buffer(slots * j.Size)
	if err != nil {
		return nil, err
	}
	for i := range slots {
		slot, page := memory[i*j.Size:][:j.Size:j.Size], uint64(i)
		if ofFrames {
			page++
			p.held[i] = page
		}
		copy(slot, p.pattern[page:])
		p.slots = append(p.slots, slot)
	}
	return p, nil
}

func (p *pool) index(n uint64) int { return int(n % uint64(len(p.slots))) }

// at returns the page or frame of transfer n.
func (p *pool) at(n uint64) []byte { return p.slots[p.index(n)] }

// arrived checks the frame of transfer n, on the clock: all of 8 KiB, and that
// much of the two ends of a larger one, whose peers check no contents at all.
func (p *pool) arrived(n uint64) error {
	i := p.index(n)
	p.held[i] = n % p.pages
	size := len(p.slots[i])
	head := min(size, 4*kib)
	if err := p.compare(i, 0, head); err != nil {
		return err
	}
	return p.compare(i, max(head, size-4*kib), size)
}

// check compares every frame in full.
func (p *pool) check() error {
	for i := range p.held {
		if err := p.compare(i, 0, len(p.slots[i])); err != nil {
			return err
		}
	}
	return nil
}

func (p *pool) compare(frame, from, to int) error {
	if page := p.held[frame]; !bytes.Equal(p.slots[frame][from:to], p.pattern[page:][from:to]) {
		return fmt.Errorf("bytes %d to %d of frame %d are not those of page %d", from, to, frame, page)
	}
	return nil
}
