package ring

import (
	"unsafe"

	"github.com/weft-rdma/weft/internal/spin"
)

// This file is a second way to use a ring: messages of one record, which are
// built and read where they lie. A writer keeps to one way or the other.

// MaxRecord is the length of the longest message that [Writer.Reserve] takes.
const MaxRecord = maxPiece

// Reserve returns room for a message of size bytes, or false if the ring is full.
// Either way, call [Writer.Commit] afterwards.
func (w *Writer) Reserve(size int) ([]byte, bool) {
	payload, next, ok := w.small(size)
	if !ok {
		return w.reserveAny(size)
	}
	w.reserved, w.reservedNext = size, next
	return payload[:size], true
}

func (w *Writer) reserveAny(size int) ([]byte, bool) {
	w.smallUntil = 0
	if w.WorthRestarting(size) && w.Drained() {
		w.Restart()
	}
	for {
		payload, next := w.piece(size)
		if next >= w.limit && !w.refresh(next) {
			return nil, false
		}
		if len(payload) == size {
			w.reserved, w.reservedNext = size, next
			return payload, true
		}
		w.clearLookAlike(next)
		spin.StoreRelease(w.advance(Skip, next))
	}
}

// Padding returns how much longer a small message must be for the next to start on a cache line.
func (w *Writer) Padding(size int) int { return int(-(w.pos + wordSize + uint64(size)) % lineSize) }

// Address returns where the next record will start.
func (w *Writer) Address() uintptr { return uintptr(unsafe.Pointer(w.word(w.pos))) }

// Publish hands the reserved message to the reader.
func (w *Writer) Publish() {
	next := w.reservedNext
	w.clearLookAlike(next)
	word, value := w.advance(w.reserved, next)
	if w.withholding {
		w.withholding, w.withheldAt, word = false, word, &w.withheld
	}
	spin.StoreRelease(word, value)
	w.published++
	if w.publishedEnd = next; w.smallUntil == 0 {
		w.prepareSmall(next, w.reserved)
	}
}

// Withhold hides the messages that are published from now until [Writer.Reveal]. A
// reader on the writer's heels pulls each cache line away while it is being written,
// which between far cores costs three quarters of the rate.
func (w *Writer) Withhold() { w.withholding = true }

// Reveal ends Withhold. Call [Writer.Commit] afterwards.
func (w *Writer) Reveal() {
	if w.withholding = false; w.withheldAt != nil {
		spin.StoreRelease(w.withheldAt, w.withheld.Load())
		w.withheldAt = nil
	}
}

// Drained reports whether the reader has taken everything that was published or skipped.
func (w *Writer) Drained() bool { return w.publishedEnd == w.pos && w.Consumed() == w.published }

// Record returns the message that [Reader.Peek] announced, where it lies, or nil if
// it is not one record. The writer can change it at any time. Consume it with [Reader.Take].
func (r *Reader) Record(size int) []byte {
	if payload, _ := r.piece(size); len(payload) == size {
		return payload
	}
	return nil
}

// Piece is [Reader.Record] for any part of a message, of which so many bytes remain.
func (r *Reader) Piece(remaining int) []byte {
	payload, _ := r.piece(remaining)
	return payload
}

// PeekSmall is a faster [Reader.Peek] and [Reader.Record] for a small message, most
// of the time. Otherwise its size is 0.
func (r *Reader) PeekSmall() (message *[alignedFrom]byte, size int) {
	word := r.word(r.pos).Load()
	if uint32(word) != stamp(r.pos) || word>>32 >= alignedFrom || r.pos+word>>32+2*wordSize > r.smallUntil {
		return nil, 0
	}
	return (*[alignedFrom]byte)(unsafe.Pointer(r.word(r.pos + wordSize))), int(word >> 32)
}

// DropSmall consumes the message that PeekSmall returned.
func (r *Reader) DropSmall(size int) {
	r.pos += wordSize + roundUp(uint64(size), wordSize)
	r.count()
}
