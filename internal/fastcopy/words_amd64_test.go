package fastcopy

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestCopyWordsIsCopy(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	src := make([]byte, 200)
	for i := range src {
		src[i] = byte(i + 1)
	}
	for range 1000 {
		got, want := make([]byte, 200), make([]byte, 200)
		at, room, from := random.IntN(100), random.IntN(100), src[random.IntN(100):][:random.IntN(100)]
		copyWords(got[at:][:room], from)
		if copy(want[at:][:room], from); !bytes.Equal(got, want) {
			t.Fatalf("%d bytes into %d at %d: got %v", len(from), room, at, got)
		}
	}
}
