// Package ring passes messages of any length from one [Writer] to one [Reader]
// through memory that two processes share.
//
// # Format
//
// A control page is followed by a power-of-two data area. A message is one or
// more records, each starting with an aligned 64-bit word: a stamp
// derived from the record's position, and the number of message bytes still to
// come. Both ends work out the record's length from those two, so there is no
// length to get wrong, and the reader polls the very line that holds the data.
//
// # Trust
//
// The peer can rewrite the memory at any time. Each end keeps its own position
// privately, reads a shared value once, and never takes an offset from the
// peer. A writer that dies in mid-record has published nothing.
//
// # Memory ordering
//
// The writer stores a record's word after its payload with release ordering,
// and the reader loads it with acquire ordering; the read cursor goes back the
// same way. Sleeping is a store-then-load on both sides (the reader stores
// "asleep" and looks for a record, the writer stores a record and looks for
// "asleep"), which needs a full fence on both, or each may miss the other.
// Those stores are swaps, because under the race detector an atomic store to
// mapped memory is a plain move, with no fence.
package ring

import (
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"unsafe"
)

// Sizes of the data area. A ring smaller than the largest works, but the two
// ends then fight over the same lines of their L2 caches: 512 KiB costs a
// third of the throughput at 8 KiB.
const (
	MinSize = 128 << 10
	MaxSize = 1 << 20
)

// ControlSize is the size of the control page. It is a multiple of every page
// size in use, so that the data area's pages can be given back on their own.
const ControlSize = 64 << 10

const (
	lineSize = 64
	wordSize = 8
	maxPiece = 32 << 10 // lets the reader copy one piece while the writer copies the next

	// From this length a payload starts on a line of its own, where it copies faster.
	alignedFrom = 1 << 10
)

// Skip stands in place of the bytes that remain, in a record that is no part of a
// message and fills the rest of the lap.
const Skip = math.MaxUint32

// Marked is added to the bytes that remain, in the first record of a message that
// [Writer.PutMarked] began. Its meaning is the ring's user's, who takes it off again.
const Marked = 1 << 30

// ErrCorrupt means that the peer wrote something that no correct peer writes.
var ErrCorrupt = errors.New("shared ring is corrupt")

// A Request is what a waiting writer wants from the reader.
type Request uint32

// A later request includes the earlier ones.
const (
	NoRequest Request = iota
	WantSpace
	WantDrain
)

// control is the layout of the control page. Each group has one writer on the
// hot path and a pair of cache lines to itself, since lines are prefetched in pairs.
type control struct {
	asleep atomic.Uint32 // the reader wants to be woken
	flags  atomic.Uint32 // the reader's, with a meaning that the ring's user gives
	_      [2*lineSize - 8]byte

	cursor  atomic.Uint64 // the writer may reuse everything before this position
	request atomic.Uint32
	_       [2*lineSize - 12]byte

	consumed atomic.Uint64 // whole messages
}

// A view is one end's map of the ring, with that end's position in it.
type view struct {
	control *control
	data    []byte
	mask    uint64
	pos     uint64 // bytes since the ring was made

	// A small record that ends before this position needs nothing but its copy. It
	// lies within the current lap, and before anything else that is due.
	smallUntil uint64
}

func newView(mem []byte) (view, error) {
	size := len(mem) - ControlSize
	if size < MinSize || size > MaxSize || size&(size-1) != 0 {
		return view{}, fmt.Errorf("%w: its size is %d bytes", ErrCorrupt, len(mem))
	}
	return view{control: (*control)(unsafe.Pointer(&mem[0])), data: mem[ControlSize:], mask: uint64(size - 1)}, nil
}

// Position returns how many bytes this end has passed since the ring was made.
func (v *view) Position() uint64 { return v.pos }

// Data returns the data area. While every message has been consumed, its pages
// may be replaced by zeroes.
func (v *view) Data() []byte { return v.data }

func (v *view) word(pos uint64) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(v.data)), pos&v.mask))
}

// stamp is never zero, so a fresh or released page holds no record.
func stamp(pos uint64) uint32 { return uint32(pos/wordSize) | 1<<31 }

func roundUp(n, unit uint64) uint64 { return (n + unit - 1) &^ (unit - 1) }

// piece returns the payload of the record at the current position, when
// remaining bytes of its message are left, and the position of the next record.
func (v *view) piece(remaining int) (payload []byte, next uint64) {
	if remaining == Skip {
		return nil, v.endOfLap()
	}
	lap := v.pos &^ v.mask
	start := v.pos&v.mask + wordSize
	if remaining >= alignedFrom {
		start = roundUp(start, lineSize)
	}
	end := min(start+uint64(min(remaining, maxPiece)), v.mask+1)
	return v.data[start:end], lap + roundUp(end, wordSize)
}

// small is piece for a whole small message. Only if ok may size bytes of payload be touched.
func (v *view) small(size int) (payload *[alignedFrom]byte, next uint64, ok bool) {
	next = v.pos + wordSize + roundUp(uint64(size), wordSize)
	return (*[alignedFrom]byte)(unsafe.Pointer(v.word(v.pos + wordSize))), next, uint(size) < alignedFrom && next < v.smallUntil
}

func (v *view) endOfLap() uint64 { return (v.pos | v.mask) + 1 }
