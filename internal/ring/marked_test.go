package ring

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestMarkedMessagesArriveWholeAmongOthersOverManyLaps(t *testing.T) {
	type message struct {
		data   []byte
		marked bool
	}
	w, r := newRing(t)
	random := rand.New(rand.NewPCG(1, 1))
	var sent []message
	var got message
	midMessage, refusals, splitHeads := false, 0, 0
	drain := func() {
		for remaining, ok := r.Peek(); ok; remaining, ok = r.Peek() {
			if remaining == Skip {
				r.Take(nil, Skip)
				continue
			}
			if remaining&Marked != 0 {
				if got.marked, remaining = true, remaining&^Marked; midMessage {
					t.Fatal("a mark in the middle of a message")
				}
			}
			got.data = append(got.data, r.Piece(remaining)...)
			n, _ := r.Take(nil, remaining)
			if midMessage = n < remaining; midMessage {
				continue
			}
			if want := sent[0]; got.marked != want.marked || !bytes.Equal(got.data, want.data) {
				t.Fatalf("got %d bytes (marked: %v), want %d (%v)", len(got.data), got.marked, len(want.data), want.marked)
			}
			sent, got = sent[1:], message{data: got.data[:0]}
		}
	}

	const headLen = 32
	for i := range 100_000 {
		m := message{noise[i%256:][:headLen+random.IntN(1<<random.IntN(17))>>random.IntN(8)], random.IntN(2) == 0}
		sent = append(sent, m)
		for rest := m.data; len(rest) > 0; {
			n, ok := len(rest), true
			if m.marked && len(rest) == len(m.data) {
				if n, ok = w.PutMarked(rest[:headLen], rest[headLen:]); ok && n < headLen {
					splitHeads++
				}
			} else if !w.PutSmall(rest) {
				n, ok = w.Put(rest)
			}
			if rest = rest[n:]; !ok {
				refusals++
				drain()
			}
		}
	}
	if drain(); len(sent) > 0 || refusals == 0 || splitHeads == 0 {
		t.Fatalf("%d never arrived; the ring was full %d times, and %d heads were split", len(sent), refusals, splitHeads)
	}
}
