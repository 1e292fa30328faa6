package ring

import (
	"sync/atomic"
	"unsafe"

	"github.com/weft-rdma/weft/internal/fastcopy"
	"github.com/weft-rdma/weft/internal/spin"
)

// Small records take their lines back from the reader's cache this far ahead, so
// many bytes at a time. Each store would otherwise wait for its line.
const (
	prefetchAhead = 4 << 10
	prefetchStep  = 1 << 10
)

// A quiet ring restarts once it is this far in, plus room for two such messages.
const restartFrom = 4 << 10

// A Writer is the producing end of a ring. One goroutine uses it at a time.
type Writer struct {
	view
	limit  uint64 // the reader's last known cursor, plus the ring's size
	fenced uint32 // target of the fence, on a line that the peer never sees
	copier fastcopy.Copier

	reserved     int    // the length of the record that Reserve began
	reservedNext uint64 // and the position after it
	published    uint64 // by Publish
	publishedEnd uint64 // the position after the last of those

	withholding bool          // the next record
	withheld    atomic.Uint64 // the word that will publish it
	withheldAt  *atomic.Uint64
}

// NewWriter returns the writer of a ring in mem, which starts out zeroed.
func NewWriter(mem []byte) (Writer, error) {
	v, err := newView(mem)
	return Writer{view: v, limit: uint64(len(v.data))}, err
}

// PutSmall is a faster [Writer.Put] that takes a whole small message, most of the
// time. If it reports false, it has done nothing.
func (w *Writer) PutSmall(message []byte) bool {
	payload, next, ok := w.small(len(message))
	if !ok {
		return false
	}
	w.clearLookAlike(next)
	word, value := w.advance(len(message), next)
	copy(payload[:len(message)], message)
	spin.StoreRelease(word, value)
	return true
}

// Put writes the next piece of a message, of which rest is all that remains.
// It returns the piece's length, or false if the ring is full. The message is
// complete when the length equals len(rest). Call [Writer.Commit] afterwards.
func (w *Writer) Put(rest []byte) (n int, ok bool) {
	payload, next := w.piece(len(rest))
	// The word after the record must be free too, for clearLookAlike.
	if next >= w.limit && !w.refresh(next) {
		return 0, false
	}
	if len(payload) >= fastcopy.MinSize {
		w.copier.Copy(payload, rest)
	} else {
		copy(payload, rest)
	}
	w.clearLookAlike(next)
	spin.StoreRelease(w.advance(len(rest), next))
	w.prepareSmall(next, len(payload))
	return len(payload), true
}

// PutMarked is [Writer.Put] for the first piece of a [Marked] message that is head and then
// body. It returns how much of the two it took.
func (w *Writer) PutMarked(head, body []byte) (n int, ok bool) {
	size := len(head) + len(body)
	payload, next := w.piece(size)
	if next >= w.limit && !w.refresh(next) {
		return 0, false
	}
	if len(payload) == 0 && size > 0 {
		// The lap has room for the word alone, and a caller could not tell such a piece from none.
		w.clearLookAlike(next)
		spin.StoreRelease(w.advance(Skip, next))
		w.smallUntil = 0
		return w.PutMarked(head, body)
	}
	if n := copy(payload, head); len(payload) >= lineSize+fastcopy.MinSize && n <= lineSize {
		w.copier.Copy(payload[lineSize:], body[copy(payload[n:lineSize], body):])
	} else {
		copy(payload[n:], body)
	}
	w.clearLookAlike(next)
	spin.StoreRelease(w.advance(size|Marked, next))
	w.prepareSmall(next, len(payload))
	return len(payload), true
}

// prepareSmall opens the fast path for the records that follow one of size bytes, which ends at next.
func (w *Writer) prepareSmall(next uint64, size int) {
	step := roundUp(next+1, prefetchStep) // never beyond the lap
	if ahead := step + prefetchAhead; size < alignedFrom && ahead+prefetchStep <= w.limit {
		fastcopy.PrefetchForWrite(uintptr(unsafe.Pointer(w.word(ahead))), prefetchStep)
	}
	w.smallUntil = min(step, w.limit)
}

// WorthRestarting reports whether to check if [Writer.Restart] may be called before
// a message of size bytes. That check costs a cache miss, which a busy ring is spared.
func (w *Writer) WorthRestarting(size int) bool {
	return int(w.pos&w.mask) >= restartFrom+2*size && w.control.asleep.Load() != 0
}

// Restart skips to the start of the data area, so that a quiet ring keeps to a few
// warm pages instead of faulting in all of them. Every message must have been consumed.
func (w *Writer) Restart() {
	w.limit, w.smallUntil = w.pos+uint64(len(w.data)), 0
	w.clearLookAlike(w.endOfLap())
	spin.StoreRelease(w.advance(Skip, w.endOfLap()))
}

// clearLookAlike makes sure that payload from an earlier lap does not pass for the
// record at pos. Clearing that word every time would cost up to 45% of the rate.
func (w *Writer) clearLookAlike(pos uint64) {
	if word := w.word(pos); uint32(word.Load()) == stamp(pos) {
		word.Store(0)
	}
}

// advance moves past the current record, and returns the store that publishes it.
func (w *Writer) advance(remaining int, next uint64) (word *atomic.Uint64, value uint64) {
	word, value = w.word(w.pos), uint64(remaining)<<32|uint64(stamp(w.pos))
	w.pos = next
	return word, value
}

// refresh reads the reader's cursor and reports whether the ring has room past
// next. A reader that lies about its cursor only loses its own messages.
func (w *Writer) refresh(next uint64) bool {
	w.limit = max(w.limit, min(w.control.cursor.Load(), w.pos)+uint64(len(w.data)))
	return next < w.limit
}

// HasRoom reports whether [Writer.Put] would take a piece of so many remaining bytes.
func (w *Writer) HasRoom(remaining int) bool {
	_, next := w.piece(remaining)
	return w.refresh(next)
}

// Commit reports whether the reader is asleep, in which case the caller must wake it.
func (w *Writer) Commit() (wake bool) {
	spin.Fence(&w.fenced)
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
