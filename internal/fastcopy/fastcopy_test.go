package fastcopy

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"time"
)

func TestEveryMethodCopiesExactly(t *testing.T) {
	src := make([]byte, 1<<16)
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)
	for i, m := range methods {
		for _, size := range []int{0, 1, 63, 64, 65, MinSize, MinSize + 17, 32 << 10} {
			dst := make([]byte, 1<<16) // large enough to start on a page
			if m.copy(dst[:size], src[3:]); !bytes.Equal(dst[:size], src[3:][:size]) || bytes.Count(dst[size:], []byte{0}) != len(dst)-size {
				t.Errorf("method %d, %d bytes: wrong copy", i, size)
			}
		}
	}
}

func TestTheCopierFollowsTheFastestMethodAndIgnoresOneSlowTrial(t *testing.T) {
	var c Copier
	for fastest := len(methods) - 1; fastest >= 0; fastest-- {
		for range 10 {
			for m := range methods {
				cost := 100 * time.Microsecond
				if m == fastest {
					cost /= 3
				}
				c.record(m, cost)
			}
		}
		if c.record(fastest, time.Second); c.chosen != fastest {
			t.Fatalf("chose method %d, want %d, with costs %v", c.chosen, fastest, c.cost)
		}
	}
}
