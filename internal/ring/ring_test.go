package ring

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

var noise = func() []byte {
	b := make([]byte, 2*MinSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// newRing maps its memory, as real users do: the race detector does not follow the ring's ordering.
func newRing(t interface {
	Fatal(...any)
	Cleanup(func())
}) (*Writer, *Reader) {
	mem, err := unix.Mmap(-1, 0, ControlSize+MinSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(mem) })
	w, writerErr := NewWriter(mem)
	r, readerErr := NewReader(mem)
	if err := errors.Join(writerErr, readerErr); err != nil {
		t.Fatal(err)
	}
	return &w, &r
}

func mustTake(t *testing.T, r *Reader, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	remaining, ok := r.Peek()
	if n, _ := r.Take(got, remaining); !ok || n != remaining || !bytes.Equal(got, want) {
		t.Fatalf("got %d of %d bytes (ready: %v), want %d", n, remaining, ok, len(want))
	}
}

func TestAnyInterleavingDeliversWholeMessagesInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w, r := newRing(t)
		var sent [][]byte
		var writing, reading []byte
		midMessage := false
		buf := make([]byte, maxPiece)
		t.Repeat(map[string]func(*rapid.T){
			"write": func(t *rapid.T) {
				if !midMessage {
					writing = noise[len(sent):][:rapid.IntRange(0, MinSize+1).Draw(t, "size")]
					sent = append(sent, writing)
				}
				room, n, ok := w.HasRoom(len(writing)), len(writing), true
				if !rapid.Bool().Draw(t, "small") || !w.PutSmall(writing) {
					n, ok = w.Put(writing)
				}
				if _, ready := r.Peek(); ok != room || !ready {
					t.Fatalf("room %v, accepted %v, readable %v", room, ok, ready)
				}
				midMessage, writing = !ok || n < len(writing), writing[n:]
			},
			"read": func(t *rapid.T) {
				remaining, ok := r.Peek()
				if ok != (r.Position() < w.Position()) {
					t.Fatalf("ready is %v at %d, with the writer at %d", ok, r.Position(), w.Position())
				}
				if !ok {
					return
				}
				n, small := r.TakeSmall(buf[:rapid.IntRange(0, len(buf)).Draw(t, "room")])
				if !small {
					n, _ = r.Take(buf, remaining)
				}
				if reading = append(reading, buf[:n]...); n == remaining {
					if !bytes.Equal(reading, sent[w.Consumed()-1]) {
						t.Fatalf("message %d is wrong", w.Consumed()-1)
					}
					reading = nil
				}
			},
		})
	})
}

func TestAFullRingRefusesAndItsReaderWakesTheWriterOnce(t *testing.T) {
	w, r := newRing(t)
	count := 0
	for ; w.HasRoom(8); count++ {
		w.Put(noise[count:][:8])
	}
	if _, ok := w.Put(noise[:8]); ok || count != MinSize/16-1 {
		t.Fatalf("the ring took %d records of 16 bytes", count)
	}
	if !w.Ask(WantSpace) || w.Ask(WantSpace) || !w.Ask(WantDrain) {
		t.Fatal("only a new or a greater request is news")
	}
	wakes := 0
	for range count {
		if _, wake := r.Take(nil, 8); wake {
			wakes++
		}
	}
	if wakes != 1 || !w.HasRoom(maxPiece) || w.Consumed() != uint64(count) {
		t.Fatalf("%d wake-ups, %d consumed", wakes, w.Consumed())
	}
}

func TestPayloadThatLooksLikeTheNextLapIsNotARecord(t *testing.T) {
	w, r := newRing(t)
	forged := make([]byte, maxPiece)
	for at := 0; at < len(forged); at += wordSize { // its payload starts on the second line
		binary.NativeEndian.PutUint64(forged[at:], 8<<32|uint64(stamp(uint64(MinSize+lineSize+at))))
	}
	w.Put(forged)
	mustTake(t, r, forged)
	for w.Position() < 2*MinSize {
		if !w.PutSmall(noise[:8]) {
			w.Put(noise[:8])
		}
		mustTake(t, r, noise[:8])
		if _, ready := r.Peek(); ready {
			t.Fatalf("a record appeared at %d", r.Position())
		}
	}
}

func TestSmallMessagesWrapAtEveryOffset(t *testing.T) {
	w, r := newRing(t)
	random, got := rand.New(rand.NewPCG(1, 1)), make([]byte, 2*alignedFrom)
	for i := 0; w.Position() < 500*MinSize; i++ {
		message := noise[i%MinSize:][:random.IntN(1<<random.IntN(12))]
		for rest, done := message, w.PutSmall(message); !done; {
			n, _ := w.Put(rest)
			rest, done = rest[n:], n == len(rest)
		}
		n, done := r.TakeSmall(got)
		for !done {
			remaining, _ := r.Peek()
			piece, _ := r.Take(got[n:], remaining)
			n, done = n+piece, piece == remaining
		}
		if _, more := r.Peek(); more || !bytes.Equal(got[:n], message) {
			t.Fatalf("message %d, ending at %d, is wrong", i, r.Position())
		}
	}
}

func TestAQuietRingKeepsToItsFirstPagesAndLosesNoRoom(t *testing.T) {
	w, r := newRing(t)
	for i := range 1000 {
		message := noise[i:][:i]
		if r.Sleep(); w.WorthRestarting(i) {
			w.Restart()
		}
		if n, ok := w.Put(message); !ok || n != i || !w.Commit() {
			t.Fatalf("message %d: put %d bytes", i, n)
		}
		if remaining, _ := r.Peek(); remaining == Skip {
			r.Take(nil, remaining)
		}
		mustTake(t, r, message)
	}
	if bytes.Count(w.Data()[8<<10:], []byte{0}) != MinSize-8<<10 || w.Consumed() != 1000 {
		t.Fatalf("%d consumed, or more than 8 KiB touched", w.Consumed())
	}
	for range 3 {
		if _, ok := w.Put(noise[:maxPiece]); !ok {
			t.Fatal("the ring is full too early")
		}
	}
}

func TestReleasedPagesHoldNoRecord(t *testing.T) {
	w, r := newRing(t)
	w.Put(noise[:100])
	mustTake(t, r, noise[:100])
	clear(w.Data())
	if _, ready := r.Peek(); ready {
		t.Fatal("zeroes passed for a record")
	}
	w.Put(nil)
	mustTake(t, r, nil)
}

func TestNoWakeUpIsLost(t *testing.T) {
	w, r := newRing(t)
	bell, done := make(chan struct{}, 1), make(chan struct{})
	go func() {
		defer close(done)
		for {
			if remaining, ok := r.Peek(); ok {
				if r.Take(nil, remaining); remaining == 0 {
					return
				}
			} else if r.Sleep() {
				<-bell
			}
		}
	}()
	// On a busy machine each message may take a time slice, so the run is bounded by time too.
	end := time.Now().Add(2 * time.Second)
	for i, size := uint64(0), 56; size > 0; i++ { // the end of the ring never splits this size
		sentAt := time.Now()
		if i == 200_000 || sentAt.After(end) {
			size = 0
		}
		if w.Put(noise[:size]); w.Commit() {
			select {
			case bell <- struct{}{}:
			default:
			}
		}
		for spins := 1; w.Consumed() <= i; spins++ {
			if spins%256 != 0 {
				continue
			}
			if runtime.Gosched(); time.Since(sentAt) > 20*time.Second {
				t.Fatalf("the reader slept through message %d", i)
			}
		}
	}
	<-done
}

func TestBadSizesAreRefused(t *testing.T) {
	for _, size := range []int{0, ControlSize, ControlSize + MinSize + 4096, ControlSize + 2*MaxSize} {
		if _, err := NewWriter(make([]byte, size)); !errors.Is(err, ErrCorrupt) {
			t.Errorf("%d bytes: got %v", size, err)
		}
	}
}

// Whatever the peer writes, each end stays inside the ring and moves forward.
func FuzzScribbledRing(f *testing.F) {
	f.Add([]byte{1, 2, 3}, binary.NativeEndian.AppendUint64(nil, 0xffffffff<<32|uint64(stamp(0))), uint16(100))
	f.Fuzz(func(t *testing.T, control, data []byte, size uint16) {
		mem := make([]byte, ControlSize+MinSize)
		copy(mem[:ControlSize], control)
		copy(mem[ControlSize:], data)
		w, _ := NewWriter(mem)
		r, _ := NewReader(mem)
		for range 16 {
			r.TakeSmall(make([]byte, size))
			w.PutSmall(noise[:size])
			if remaining, ok := r.Peek(); ok {
				before := r.Position()
				if n, _ := r.Take(make([]byte, 100), remaining); n > remaining || r.Position() <= before {
					t.Fatalf("took %d of %d bytes, moving from %d to %d", n, remaining, before, r.Position())
				}
			}
			if n, _ := w.Put(noise[:size]); n > int(size) {
				t.Fatalf("put %d of %d bytes", n, size)
			}
		}
	})
}

func TestAMarkedMessageNeverStartsWithAnEmptyPiece(t *testing.T) {
	for _, size := range []int{32, alignedFrom} {
		w, r := newRing(t)
		for w.Position() < MinSize-wordSize {
			w.Put(nil)
			mustTake(t, r, nil)
		}
		if n, ok := w.PutMarked(noise[:8], noise[8:size]); n != size || !ok {
			t.Fatalf("at the lap's last word, PutMarked took %d of %d bytes (%v)", n, size, ok)
		}
		if remaining, _ := r.Peek(); remaining != Skip {
			t.Fatalf("the lap ends with a record of %d bytes", remaining)
		}
		r.Take(nil, Skip)
		if remaining, ok := r.Peek(); !ok || remaining != size|Marked || !bytes.Equal(r.Piece(size), noise[:size]) {
			t.Errorf("the next lap starts with %#x (%v)", remaining, ok)
		}
	}
}
