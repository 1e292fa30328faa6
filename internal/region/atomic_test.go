package region

import (
	"encoding/binary"
	"math"
	"sync"
	"testing"

	"pgregory.net/rapid"
)

// anyWord favours long runs of ones, which is where carries travel.
var anyWord = rapid.Custom(func(t *rapid.T) uint64 {
	return rapid.Uint64().Draw(t, "bits")<<rapid.IntRange(0, 64).Draw(t, "shift") ^ rapid.SampledFrom([]uint64{0, math.MaxUint64}).Draw(t, "flip")
})

func newWord(value uint64) []byte {
	return binary.NativeEndian.AppendUint64(make([]byte, 0, 16), value)
}

func TestMaskedFetchAddMatchesARippleAdder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		old, delta, noCarry := anyWord.Draw(t, "old"), anyWord.Draw(t, "delta"), anyWord.Draw(t, "noCarry")
		var want, carry uint64
		for i := range 64 {
			sum := old>>i&1 + delta>>i&1 + carry
			want, carry = want|sum&1<<i, sum>>1&^(noCarry>>i)
		}
		mem := newWord(old)
		if got := MaskedFetchAdd(mem, delta, noCarry); got != old || word(mem).Load() != want {
			t.Fatalf("returned %#x and left %#x, want %#x and %#x", got, word(mem).Load(), old, want)
		}
	})
}

func TestMaskedCompareSwapMatchesOneBitAtATime(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		old, compared, next, stored := anyWord.Draw(t, "old"), anyWord.Draw(t, "compared"), anyWord.Draw(t, "next"), anyWord.Draw(t, "stored")
		expected := old ^ anyWord.Draw(t, "noise")&^compared ^ 1<<rapid.IntRange(0, 64).Draw(t, "wrong bit")
		var want uint64
		for i := range 64 {
			bit := uint64(1) << i
			if compared&bit != 0 && old&bit != expected&bit {
				want = old
				break
			}
			if stored&bit != 0 {
				want |= next & bit
			} else {
				want |= old & bit
			}
		}
		mem := newWord(old)
		if got := MaskedCompareSwap(mem, expected, compared, next, stored); got != old || word(mem).Load() != want {
			t.Fatalf("returned %#x and left %#x, want %#x and %#x", got, word(mem).Load(), old, want)
		}
	})
}

func TestMaskedAddsFromManyGoroutinesAllCount(t *testing.T) {
	const tops, rounds = 0x8000_8000_8000_8000, 1<<16 + 5
	mem := newWord(0)
	var adders sync.WaitGroup
	for field := range 4 {
		adders.Go(func() {
			for range rounds {
				MaskedFetchAdd(mem, 1<<(16*field), tops)
			}
		})
	}
	if adders.Wait(); word(mem).Load() != 0x0005_0005_0005_0005 {
		t.Fatalf("the fields are %#x, want each to have wrapped to 5", word(mem).Load())
	}
}
