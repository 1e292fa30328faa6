package ring

import "github.com/weft-rdma/weft/internal/spin"

// The cursor is published once per this fraction of the ring, so that a writer
// waiting for room does not pull its cache line away after every message.
const cursorSteps = 8

// A Reader is the consuming end of a ring. One goroutine uses it at a time.
type Reader struct {
	view
	published uint64 // the cursor that the writer can see
	consumed  uint64
}

// NewReader returns the reader of a ring in mem, which starts out zeroed.
func NewReader(mem []byte) (Reader, error) {
	v, err := newView(mem)
	return Reader{view: v}, err
}

// Peek reports whether a record is ready, and how many bytes of its message
// remain, its own included. The writer chose that number: check it.
func (r *Reader) Peek() (remaining int, ok bool) {
	word := r.word(r.pos).Load()
	return int(word >> 32), uint32(word) == stamp(r.pos)
}

// Anticipate loads the line after the one that Peek polls. A record that spills
// into it then arrives in one transfer between cores instead of two in a row.
func (r *Reader) Anticipate() { r.word(r.pos + lineSize).Load() }

// TakeSmall is a faster [Reader.Peek] and [Reader.Take] for a whole small message
// that fits dst, or the end of a longer one. If it reports false, it has done nothing.
func (r *Reader) TakeSmall(dst []byte) (size int, ok bool) {
	size, ready := r.Peek()
	payload, next, ok := r.small(size)
	if !ready || !ok || size > len(dst) {
		return 0, false
	}
	r.pos = next
	copy(dst[:size], payload[:size])
	r.count()
	return size, true
}

// Take consumes the record that Peek announced, copying what fits into dst. It
// returns the piece's length, which equals remaining at the end of a message.
// If wake is true, the writer was waiting for room and the caller must wake it.
func (r *Reader) Take(dst []byte, remaining int) (n int, wake bool) {
	payload, next := r.piece(remaining)
	copy(dst, payload)
	r.pos = next
	if len(payload) == remaining {
		r.count()
	}
	step := uint64(len(r.data)) / cursorSteps
	if next-r.published >= step {
		r.published = next
		r.control.cursor.Swap(next)
		wake = r.Answer()
	}
	r.smallUntil = min(r.published+step, r.endOfLap())
	return len(payload), wake
}

func (r *Reader) count() {
	r.consumed++
	spin.StoreRelease(&r.control.consumed, r.consumed)
}

// Sleep asks the writer for a wake-up at its next record. It reports false if
// a record is already there.
func (r *Reader) Sleep() bool {
	r.control.asleep.Swap(1)
	if _, ready := r.Peek(); ready {
		r.control.asleep.Store(0)
		return false
	}
	return true
}

// Awake withdraws the request that Sleep made.
func (r *Reader) Awake() { r.control.asleep.Store(0) }

// Request returns what the writer is waiting for.
func (r *Reader) Request() Request { return Request(r.control.request.Load()) }

// Answer withdraws the writer's request. It reports whether there was one, in
// which case the caller must wake the writer.
func (r *Reader) Answer() (wake bool) {
	return r.control.request.Load() != 0 && r.control.request.Swap(0) != 0
}

// SetFlags publishes a word that is cheap for the writer to check on every message.
func (r *Reader) SetFlags(flags uint32) { r.control.flags.Store(flags) }

// Consumed returns how many messages have been taken.
func (r *Reader) Consumed() uint64 { return r.consumed }
