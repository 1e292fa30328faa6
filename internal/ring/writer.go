package ring

import "github.com/weft-rdma/weft/internal/fastcopy"

const (
	prefetchStep  = 512
	prefetchAhead = 4 << 10
)

// A Writer is the producing end of a ring. One goroutine uses it at a time.
type Writer struct {
	view
	limit      uint64 // the reader's last known cursor, plus the ring's size
	prefetched uint64
	fenced     uint32 // target of the fence, on a line that the peer never sees
	copier     fastcopy.Copier
}

// NewWriter returns the writer of a ring in mem, which starts out zeroed.
func NewWriter(mem []byte) (Writer, error) {
	v, err := newView(mem)
	return Writer{view: v, limit: uint64(len(v.data))}, err
}

// Put writes the next piece of a message, of which rest is all that remains.
// It returns the piece's length, or false if the ring is full. The message is
// complete when the length equals len(rest). Call [Writer.Commit] afterwards.
func (w *Writer) Put(rest []byte) (n int, ok bool) {
	payload, next := w.piece(len(rest))
	// The line after the record must be free too, to be examined below.
	if next >= w.limit && !w.refresh(next) {
		return 0, false
	}
	if len(payload) >= fastcopy.MinSize {
		w.copier.Copy(payload, rest)
	} else {
		copy(payload, rest)
	}
	// Payload from an earlier lap may look like the next record. Clearing that
	// word every time would cost up to 45% of the message rate.
	if following := w.word(next); uint32(following.Load()) == stamp(next) {
		following.Store(0)
	}
	storeRelease(w.word(w.pos), uint64(len(rest))<<32|uint64(stamp(w.pos)))
	w.pos = next
	if next >= w.prefetched {
		w.prefetch(len(payload))
	}
	return len(payload), true
}

// prefetch takes lines back from the reader's cache ahead of a stream of small
// records, whose stores would each wait for that.
func (w *Writer) prefetch(size int) {
	w.prefetched = w.pos&^(prefetchStep-1) + prefetchStep
	if ahead := w.prefetched + prefetchAhead; size < fastcopy.MinSize && ahead+prefetchStep <= w.limit {
		fastcopy.PrefetchForWrite(w.data[w.offset(ahead):][:prefetchStep])
	}
}

// refresh reads the reader's cursor and reports whether the ring has room past
// next. A reader that lies about its cursor only loses its own messages.
func (w *Writer) refresh(next uint64) bool {
	w.limit = min(w.control.cursor.Load(), w.pos) + uint64(len(w.data))
	return next < w.limit
}

// HasRoom reports whether [Writer.Put] would take a piece of so many remaining bytes.
func (w *Writer) HasRoom(remaining int) bool {
	_, next := w.piece(remaining)
	return w.refresh(next)
}

// Commit reports whether the reader is asleep, in which case the caller must wake it.
func (w *Writer) Commit() (wake bool) {
	fence(&w.fenced)
	return w.control.asleep.Load() != 0 && w.control.asleep.Swap(0) != 0
}

// Ask leaves a request for the reader. It reports whether that is news to the
// reader, in which case the caller must wake it.
func (w *Writer) Ask(r Request) (wake bool) {
	if Request(w.control.request.Load()) >= r {
		return false
	}
	w.control.request.Store(uint32(r))
	return true
}

// Flags returns what the reader last passed to [Reader.SetFlags].
func (w *Writer) Flags() uint32 { return w.control.flags.Load() }

// Consumed returns how many messages the reader claims to have taken.
func (w *Writer) Consumed() uint64 { return w.control.consumed.Load() }

// Data returns the data area. While every message has been consumed, its pages
// may be replaced by zeroes.
func (w *Writer) Data() []byte { return w.data }
