package fastcopy

import "golang.org/x/sys/cpu"

var methods = [...]method{
	{copy: copyString},
	{copy: copyNonTemporal, handicap: 30}, // the reader then has to go to memory
	{copy: copyPlain, handicap: 100},      // a lone trial flatters it: choosing it by one cost a quarter of the rate
}

// Without these features REP MOVSB goes a byte at a time, and Go's copy still uses it for
// long, unaligned buffers. On QEMU's default processor that is eight times slower than by words.
var slowStrings = !cpu.X86.HasERMS && !cpu.X86.HasAVX

const longCopy = 2048

// Plain is copy, for buffers that do not overlap.
func Plain(dst, src []byte) {
	if len(src) > longCopy && slowStrings {
		copyWords(dst, src)
	} else {
		copy(dst, src)
	}
}

//go:noinline
func copyWords(dst, src []byte) {
	n := min(len(dst), len(src))
	body := n &^ 7
	moveWords(dst[:body], src)
	copy(dst[body:n], src[body:])
}

func copyString(dst, src []byte) {
	if slowStrings {
		copyWords(dst, src)
	} else {
		moveString(dst, src[:len(dst)])
	}
}

func copyNonTemporal(dst, src []byte) {
	lines := len(dst) &^ 63
	copy(dst[lines:], src[lines:len(dst)])
	if lines > 0 {
		streamLines(&dst[0], &src[0], lines)
	}
}

// moveString is REP MOVSB, which Go's copy uses on only some processors.
//
//go:noescape
func moveString(dst, src []byte)

// moveWords is REP MOVSQ. It fills dst, whose length is a multiple of 8.
//
//go:noescape
func moveWords(dst, src []byte)

// streamLines copies n bytes, a positive multiple of 64, with non-temporal
// stores. dst must be aligned to 16 bytes.
//
//go:noescape
func streamLines(dst, src *byte, n int)

// PrefetchForWrite starts taking whole cache lines back from other cores. They need not be mapped.
func PrefetchForWrite(address uintptr, length int)
