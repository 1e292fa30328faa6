package rds_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weft-rdma/weft/rds"
)

// A loan is the model of a region: what its owner's memory must hold, and whether its cookie is good.
type loan struct {
	Offer
	cookie   rds.Cookie
	memory   []byte // with the margins
	released bool
}

func newLoan(o Offer, cookie rds.Cookie) *loan {
	l := &loan{Offer: o, cookie: cookie}
	if !o.Sparse {
		l.memory = make([]byte, o.total())
	}
	if !o.Blank {
		fillWithNoise(l.memory, 0)
	}
	return l
}

// An outcome is what the model says of a transfer.
type outcome struct {
	refusals []error // any of these will do; nil for success
	old      uint64
	local    []byte // what the local segments hold afterwards
}

func isAtomic(op rds.Op) bool { return op != rds.OpRead && op != rds.OpWrite }

// predict applies x to the model.
func predict(loans []*loan, x rds.Transfer) outcome {
	want := outcome{local: bytes.Join(x.Local, nil)}
	i := slices.IndexFunc(loans, func(l *loan) bool { return l.cookie == x.Cookie && !l.released })
	if i < 0 {
		want.refusals = []error{rds.ErrBadCookie}
		return want
	}
	l, size := loans[i], len(want.local)
	if isAtomic(x.Op) {
		size = 8
	}
	if want.refusals = l.refusals(x, uint64(size)); want.refusals != nil {
		return want
	}
	switch target := l.memory[l.start()+int(x.Offset):][:size]; x.Op {
	case rds.OpWrite:
		copy(target, want.local)
	case rds.OpRead:
		copy(want.local, target)
	default:
		copy(want.local, target)
		want.old = binary.NativeEndian.Uint64(target)
		binary.NativeEndian.PutUint64(target, atomicResult(x, want.old))
	}
	l.released = x.Invalidate || l.Flags&rds.UseOnce != 0
	return want
}

func (l *loan) refusals(x rds.Transfer, size uint64) (errs []error) {
	if x.Offset > uint64(l.Size) || size > uint64(l.Size)-x.Offset {
		errs = append(errs, rds.ErrOutOfRange)
	}
	if l.Flags&rds.ReadOnly != 0 && x.Op != rds.OpRead || l.Flags&rds.WriteOnly != 0 && x.Op != rds.OpWrite {
		errs = append(errs, rds.ErrAccess)
	}
	if isAtomic(x.Op) && (uint64(l.Skew)+x.Offset)%8 != 0 {
		errs = append(errs, rds.ErrMisaligned)
	}
	return errs
}

// atomicResult works a bit at a time, as InfiniBand's extended atomics are defined.
func atomicResult(x rds.Transfer, old uint64) (next uint64) {
	switch x.Op {
	case rds.OpFetchAdd:
		return old + x.Add
	case rds.OpCompareSwap:
		if old == x.Compare {
			return x.Swap
		}
		return old
	case rds.OpMaskedFetchAdd:
		var carry uint64
		for bit := range 64 {
			sum := old>>bit&1 + x.Add>>bit&1 + carry
			next |= sum & 1 << bit
			carry = sum >> 1 &^ (x.NoCarry >> bit)
		}
		return next
	}
	for bit := range 64 {
		source := old
		if x.CompareMask>>bit&1 == 1 && old>>bit&1 != x.Compare>>bit&1 {
			return old
		} else if x.SwapMask>>bit&1 == 1 {
			source = x.Swap
		}
		next |= source & (1 << bit)
	}
	return next
}

func (want outcome) check(x rds.Transfer, got rds.Completion) error {
	switch {
	case want.refusals == nil && (got.Status != rds.StatusSuccess || got.Err != nil || got.Old != want.old):
		return fmt.Errorf("got %+v, want success with old value %d", got, want.old)
	case want.refusals != nil && (got.Status != rds.StatusRemoteError ||
		!slices.ContainsFunc(want.refusals, func(err error) bool { return errors.Is(got.Err, err) })):
		return fmt.Errorf("got %+v, want a remote error among %q", got, want.refusals)
	}
	return difference("local memory", bytes.Join(x.Local, nil), want.local)
}

// A dice makes random regions and transfers, most of them good.
type dice struct{ *rand.Rand }

func newDice(seed uint64) dice { return dice{rand.New(rand.NewPCG(seed, 0))} }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

// size is as likely to have few digits as many.
func (d dice) size(limit int) int { return 1 + d.IntN(min(limit, 1<<d.IntN(20))) }

// word favours the values at which carries and masks go wrong.
func (d dice) word() uint64 {
	switch d.IntN(6) {
	case 0:
		return -uint64(d.IntN(2))
	case 1:
		return 1<<d.IntN(64) - uint64(d.IntN(2))
	case 2:
		return d.Uint64() & d.Uint64() & d.Uint64()
	}
	return d.Uint64()
}

// split cuts b into count segments, of which some may be empty, and which lie apart in memory.
func (d dice) split(b []byte, count int) (segments [][]byte) {
	cuts := []int{0, len(b)}
	for range count - 1 {
		cuts = append(cuts, d.IntN(len(b)+1))
	}
	slices.Sort(cuts)
	for i := range count {
		skew := d.IntN(8)
		segments = append(segments, append(make([]byte, skew), b[cuts[i]:cuts[i+1]]...)[skew:])
	}
	return segments
}

func (d dice) offer() Offer {
	o := Offer{Size: 16 + d.size(400_000), Skew: d.IntN(8)}
	if d.oneIn(3) {
		o.Flags = []rds.RegionFlags{rds.ReadOnly, rds.WriteOnly, rds.UseOnce, rds.UseOnce | rds.ReadOnly, rds.UseOnce | rds.WriteOnly}[d.IntN(5)]
	}
	return o
}

// atomic returns one whose comparison, if it has one, often matches current.
func (d dice) atomic(current uint64) rds.Transfer {
	x := rds.Transfer{Op: []rds.Op{rds.OpFetchAdd, rds.OpMaskedFetchAdd, rds.OpCompareSwap, rds.OpMaskedCompareSwap}[d.IntN(4)]}
	switch x.Op {
	case rds.OpFetchAdd:
		x.Add = d.word()
	case rds.OpMaskedFetchAdd:
		x.Add, x.NoCarry = d.word(), d.word()
	case rds.OpCompareSwap:
		x.Compare, x.Swap = current, d.word()
	default:
		x.CompareMask, x.SwapMask = d.word(), d.word()
		x.Compare, x.Swap = current^d.Uint64()&^x.CompareMask, d.word()
	}
	if x.Compare != 0 && d.oneIn(3) {
		x.Compare ^= 1 << d.IntN(64)
	}
	if d.oneIn(2) {
		x.Local = [][]byte{make([]byte, 8)}
	}
	return x
}

func (d dice) transfer(l *loan) (x rds.Transfer) {
	size := d.size(l.Size)
	offset := uint64(d.IntN(l.Size - size + 1))
	switch segments := d.split(noisy(size, d.IntN(1<<16)), 1+d.IntN(4)); d.IntN(3) {
	case 0:
		x = l.write(offset, segments...)
	case 1:
		x = l.read(offset, segments...)
	default:
		aligned := (l.start() + 7 + d.IntN(l.Size-14)) &^ 7
		x = d.atomic(binary.NativeEndian.Uint64(l.memory[aligned:]))
		x.Cookie, x.Offset, x.Fence = l.cookie, uint64(aligned-l.start()), d.oneIn(2)
	}
	x.Silent, x.Invalidate = d.oneIn(3), d.oneIn(40)
	switch d.IntN(30) {
	case 0:
		x.Offset = d.word()
	case 1:
		x.Offset += uint64(d.size(l.Size))
	case 2:
		x.Cookie ^= 1 << d.IntN(64)
	}
	return x
}

func TestRandomTransfersMatchTheModel(t *testing.T) {
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed-", seed), func(t *testing.T) {
			onEachTransport(t, func(_ *testing.T, r *rig) {
				d, loans := newDice(seed), make([]*loan, 4)
				for range 25 {
					for i, l := range loans {
						if l == nil || l.released && d.oneIn(2) {
							loans[i] = r.borrow(d.offer())
						} else if d.oneIn(10) {
							r.release(l)
						}
					}
					transfers := make([]rds.Transfer, 1+d.IntN(30))
					for i := range transfers {
						transfers[i] = d.transfer(loans[d.IntN(len(loans))])
					}
					r.run(loans, transfers...)
				}
			})
		})
	}
}
