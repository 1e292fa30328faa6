package fastcopy

const canBypass = true

// streamLines copies n bytes, a positive multiple of 64, with non-temporal
// stores, which Go cannot express. dst must be aligned to 16 bytes.
//
//go:noescape
func streamLines(dst, src *byte, n int)

func copyBypassing(dst, src []byte) {
	lines := len(dst) &^ 63
	copy(dst[lines:], src[lines:len(dst)])
	if lines > 0 {
		streamLines(&dst[0], &src[0], lines)
	}
}

// PrefetchForWrite starts taking whole cache lines back from other cores.
//
//go:noescape
func PrefetchForWrite(lines []byte)
