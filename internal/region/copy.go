package region

import (
	"math"
	"sync/atomic"
	"unsafe"

	"github.com/weft-rdma/weft/internal/fastcopy"
	"github.com/weft-rdma/weft/internal/spin"
)

// Programs wait for a Write by watching its last byte or word.
const tailLen = 8

// Place copies src to the start of dst, its last bytes after all the others.
func Place(dst, src []byte) {
	body := len(src) - tailLen
	if body < 0 {
		Copy(dst, src)
		return
	}
	if body > 0 {
		Copy(dst, src[:body])
		spin.OrderStores()
	}
	copyWord(dst[body:], src[body:])
}

// A Copier is [Copy] into a buffer that another core reads next.
type Copier struct{ fast fastcopy.Copier }

// Copy fills dst from src, which is as long.
func (c *Copier) Copy(dst, src []byte) {
	if raceEnabled || len(dst) < fastcopy.MinSize || Address(dst)%64 != 0 {
		Copy(dst, src)
	} else {
		c.fast.Copy(dst, src)
	}
}

// Aligned reports whether mem can be the target of an atomic operation.
func Aligned(mem []byte) bool { return Address(mem)%8 == 0 }

// FetchAdd adds to the aligned word in mem, and returns its old value.
func FetchAdd(mem []byte, delta uint64) uint64 {
	hideFromRaceDetector()
	defer showToRaceDetector()
	return word(mem).Add(delta) - delta
}

// MaskedFetchAdd is FetchAdd on several fields at once: the carry out of each bit of noCarry is dropped.
func MaskedFetchAdd(mem []byte, delta, noCarry uint64) uint64 {
	if noCarry == 0 {
		return FetchAdd(mem, delta)
	}
	return update(mem, func(old uint64) uint64 {
		return (old&^noCarry + delta&^noCarry) ^ (old^delta)&noCarry
	})
}

// CompareSwap stores next in the aligned word in mem if that holds expected, and returns its old value.
func CompareSwap(mem []byte, expected, next uint64) uint64 {
	return MaskedCompareSwap(mem, expected, math.MaxUint64, next, math.MaxUint64)
}

// MaskedCompareSwap is CompareSwap that compares only some bits, and stores only some.
func MaskedCompareSwap(mem []byte, expected, compared, next, stored uint64) uint64 {
	return update(mem, func(old uint64) uint64 {
		if (old^expected)&compared != 0 {
			return old
		}
		return old&^stored | next&stored
	})
}

func update(mem []byte, change func(old uint64) uint64) uint64 {
	hideFromRaceDetector()
	defer showToRaceDetector()
	for w := word(mem); ; {
		old := w.Load()
		if next := change(old); next == old || w.CompareAndSwap(old, next) {
			return old
		}
	}
}

func word(mem []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer((*[8]byte)(mem))) }
