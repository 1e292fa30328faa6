package rdma

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/weft-rdma/weft/verbs"
)

// ErrCorrupt is matched by the error of the end that finds wrong data.
var ErrCorrupt = errors.New("verification failed")

// fill writes the content of one message, which differs with the pass, the lane, the index and the end that holds it.
func (s *Session) fill(message []byte, atClient bool, lane, index int) {
	seed := uint64(s.pass.Number)<<48 | uint64(lane)<<32 | uint64(index)<<1
	if atClient {
		seed++
	}
	random, rest := rand.NewPCG(seed, seed), message
	for ; len(rest) >= 8; rest = rest[8:] {
		binary.LittleEndian.PutUint64(rest, random.Uint64())
	}
	for i := range rest {
		rest[i] = byte(random.Uint64())
	}
	message[0] |= 1 // even the shortest message differs from a cleared slot
	if s.Options.Verb == Write && s.Options.Latency {
		message[len(message)-1] = s.pass.marker(uint64(index))
	}
}

func (s *Session) fillSources() {
	o := &s.Options
	supplies := o.Verb == Read && s.isTarget() || !o.Verb.Fetches() && (s.initiates() || o.Latency)
	if !o.Verify || !supplies {
		return
	}
	for lane := range s.lanes {
		for index := range int(s.pass.Count) {
			s.fill(s.memory.slot(source, lane, index)[:s.pass.Size], s.Client, lane, index)
		}
	}
}

// verifyArrival checks a message that has completed a receive.
func (s *Session) verifyArrival(wc *verbs.WC) error {
	if !s.Options.Verify {
		return nil
	}
	l, m := s.laneOfQP[wc.QPN], &s.memory
	index := l.arrived
	if l.arrived++; wc.Flags&verbs.WithImm != 0 {
		index = indexOf(wc.Imm)
	}
	if size := int(wc.Len) - m.header; size != s.pass.Size {
		return s.corrupt(l.number, index, "it has %d bytes", size)
	}
	if uint64(index) >= s.pass.Count {
		return s.corrupt(l.number, index, "the pass has only %d", s.pass.Count)
	}
	if wc.Op == verbs.OpRecvWriteImm {
		return s.verifyMessage(m.slot(sink, l.number, index), l.number, index)
	}
	return s.verifyMessage(s.receives[wc.ID].SGL[0].Buf[m.header:], l.number, index)
}

// verifyPass checks what the one-sided requests of a pass have left in this end's memory.
func (s *Session) verifyPass(ours, theirs tally) error {
	o := &s.Options
	if !o.Verify || o.usesReceives() {
		return nil
	}
	var landed uint64 // in each lane's sink
	switch {
	case o.pingPong():
		answered := ours.Sent - ours.Unanswered
		if !s.Client {
			answered = theirs.Sent - theirs.Unanswered
		}
		landed = min(answered, s.pass.Count)
	case o.Verb == Write && s.isTarget(), o.Verb.Fetches() && s.initiates():
		landed = s.pass.Count
	}
	for i := range s.lanes {
		l := &s.lanes[i]
		for index := range int(landed) {
			if err := s.verifySlot(l, index); err != nil {
				return err
			}
		}
		if o.Verb == Atomic && s.isTarget() {
			if err := s.verifyCounter(l); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *Session) verifySlot(l *lane, index int) error {
	slot := s.memory.slot(sink, l.number, index)
	if s.Options.Verb != Atomic {
		return s.verifyMessage(slot, l.number, index)
	}
	if got, want := binary.NativeEndian.Uint64(slot), counterStart+l.first+uint64(index); got != want {
		return s.corrupt(l.number, index, "the atomic returned %d in place of %d", got, want)
	}
	return nil
}

func (s *Session) verifyCounter(l *lane) error {
	l.peerAtomics += s.pass.Count
	if got, want := binary.NativeEndian.Uint64(s.memory.slot(source, l.number, 0)), counterStart+l.peerAtomics; got != want {
		return fmt.Errorf("%w: after %d atomics the counter of queue pair %d is %d in place of %d", ErrCorrupt, l.peerAtomics, l.number, got, want)
	}
	return nil
}

// verifyMessage checks the message that starts slot, and clears it.
func (s *Session) verifyMessage(slot []byte, lane, index int) error {
	if s.expected == nil {
		s.expected = make([]byte, s.Options.largest())
	}
	got, want := slot[:s.pass.Size], s.expected[:s.pass.Size]
	if s.fill(want, !s.Client, lane, index); !bytes.Equal(got, want) {
		at := 0
		for at < len(got)-1 && got[at] == want[at] {
			at++
		}
		return s.corrupt(lane, index, "byte %d is %#02x in place of %#02x", at, got[at], want[at])
	}
	clear(got)
	return nil
}

func (s *Session) corrupt(lane, index int, format string, args ...any) error {
	return fmt.Errorf("%w: message %d of pass %d, of %d bytes on queue pair %d: %s",
		ErrCorrupt, index, s.pass.Number, s.pass.Size, lane, fmt.Sprintf(format, args...))
}
