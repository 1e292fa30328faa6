package fastcopy

var methods = [...]method{
	{copy: copyString},
	{copy: copyNonTemporal, handicap: 30}, // the reader then has to go to memory
	{copy: copyPlain, handicap: 100},      // a lone trial flatters it: choosing it by one cost a quarter of the rate
}

func copyString(dst, src []byte) { moveString(dst, src[:len(dst)]) }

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

// streamLines copies n bytes, a positive multiple of 64, with non-temporal
// stores. dst must be aligned to 16 bytes.
//
//go:noescape
func streamLines(dst, src *byte, n int)

// PrefetchForWrite starts taking whole cache lines back from other cores. They need not be mapped.
func PrefetchForWrite(address uintptr, length int)
