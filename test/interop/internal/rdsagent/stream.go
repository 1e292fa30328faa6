//go:build interop

package rdsagent

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
)

// A Stream is a run of numbered datagrams. A datagram's size and bytes follow
// from its number, so a receiver can check it without being told anything.
type Stream struct {
	First, Count int
	Sizes        []int // datagram n has Sizes[n mod len(Sizes)] bytes
}

// Next returns the count datagrams that follow s.
func (s Stream) Next(count int) Stream {
	return Stream{First: s.First + s.Count, Count: count, Sizes: s.Sizes}
}

// Part returns count datagrams of s, starting with its ith.
func (s Stream) Part(i, count int) Stream {
	return Stream{First: s.First + i, Count: count, Sizes: s.Sizes}
}

func (s Stream) size(i int) int { return s.Sizes[(s.First+i)%len(s.Sizes)] }

// datagram builds the ith datagram of s in buf: its number, then noise seeded
// by that number, cut to size.
func (s Stream) datagram(buf []byte, i int) []byte {
	n := s.First + i
	size := s.size(i)
	noise := rand.NewPCG(uint64(n), 0)
	buf = binary.LittleEndian.AppendUint64(buf[:0], uint64(n))
	for len(buf) < size {
		buf = binary.LittleEndian.AppendUint64(buf, noise.Uint64())
	}
	return buf[:size]
}

// check says how got differs from the ith datagram of s.
func (s Stream) check(got []byte, i int) error {
	n, want := s.First+i, s.datagram(make([]byte, 0, len(got)+8), i)
	if bytes.Equal(got, want) {
		return nil
	}
	if len(got) >= 8 {
		if m := binary.LittleEndian.Uint64(got); m != uint64(n) {
			return fmt.Errorf("got datagram %d, want %d: lost, duplicated or reordered", m, n)
		}
	}
	if len(got) != len(want) {
		return fmt.Errorf("got %d bytes, want datagram %d with %d", len(got), n, len(want))
	}
	return fmt.Errorf("datagram %d (%d bytes) is corrupt", n, len(want))
}
