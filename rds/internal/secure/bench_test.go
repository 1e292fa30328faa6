package secure

import (
	"fmt"
	"testing"

	"github.com/weft-rdma/weft/internal/sock"
)

// BenchmarkStream does both ends' work on one core, so two cores give up to twice its rate.
func BenchmarkStream(b *testing.B) {
	for _, shape := range []struct{ payload, frames int }{{64, 1}, {64, 500}, {8 << 10, 23}, {256 << 10, 1}} {
		b.Run(fmt.Sprintf("%dx%dB", shape.frames, shape.payload), func(b *testing.B) {
			from, to := streamPair(b)
			var v sock.Vector
			for range shape.frames {
				v.Add(make([]byte, 16))
				v.Add(make([]byte, shape.payload))
			}
			total := shape.frames * (16 + shape.payload)
			buf := make([]byte, 256<<10)
			b.SetBytes(int64(total))
			b.ReportAllocs()
			for b.Loop() {
				taken, err := from.Write(v)
				for err == nil && taken > 0 {
					var n int
					if n, err = to.Read(buf); n == 0 && err == nil {
						_, err = from.Flush()
					}
					taken -= n
				}
				if err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

func BenchmarkEmptyPoll(b *testing.B) {
	s, _ := streamPair(b)
	buf := make([]byte, 1024)
	b.Run("stream", func(b *testing.B) {
		for b.Loop() {
			_, _ = s.Read(buf)
		}
	})
	b.Run("socket", func(b *testing.B) {
		for b.Loop() {
			_, _ = s.socket.Read(buf)
		}
	})
}
