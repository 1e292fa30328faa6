package ring

import (
	"bytes"
	"testing"

	"pgregory.net/rapid"
)

// Messages are reserved and published, reserved and dropped, and taken in any order,
// by a reader that sometimes sleeps, so that laps end in skips and quiet rings restart.
func TestRecordsArriveWholeAndInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		mem := make([]byte, ControlSize+MinSize)
		w, _ := NewWriter(mem)
		r, _ := NewReader(mem)
		var want [][]byte
		take := func() bool {
			size, ok := r.Peek()
			if ok && size != Skip {
				if len(want) == 0 || !bytes.Equal(r.Record(size), want[0]) {
					t.Fatalf("a record of %d bytes is not the next of %d that were published", size, len(want))
				}
				want = want[1:]
			}
			if ok {
				r.Take(nil, size)
			}
			return ok
		}
		sizes := rapid.OneOf(rapid.IntRange(1, 100), rapid.IntRange(1, MaxRecord), rapid.Just(MaxRecord))
		for i := range rapid.IntRange(1, 400).Draw(t, "steps") {
			switch step := rapid.IntRange(0, 9).Draw(t, "step"); {
			case step < 6:
				size := sizes.Draw(t, "size")
				room, ok := w.Reserve(size)
				if _, pending := r.Peek(); !ok && !pending {
					t.Fatalf("an empty ring has no room for %d bytes", size)
				}
				message := bytes.Repeat([]byte{byte(i)}, size)
				if copy(room, message); ok && step > 0 {
					w.Publish()
					want = append(want, message)
				}
			case step < 9:
				take()
			default:
				for take() {
					continue
				}
				r.Sleep()
			}
			if w.Drained() && len(want) > 0 {
				t.Fatalf("drained, with %d records unread", len(want))
			}
		}
		for take() {
			continue
		}
		if len(want) > 0 {
			t.Fatalf("%d records never came", len(want))
		}
	})
}
