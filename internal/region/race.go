//go:build race

package region

import (
	"runtime"
	"unsafe"
)

// The race detector must not see a device touch registered memory, just as it
// would not see an adapter. What orders those accesses crosses shared memory or
// the network, and some programs watch memory on purpose.

const raceEnabled = true

//go:linkname memmove runtime.memmove
//go:noescape
func memmove(dst, src unsafe.Pointer, n uintptr)

// Copy is copy, for registered memory.
func Copy(dst, src []byte) {
	memmove(unsafe.Pointer(unsafe.SliceData(dst)), unsafe.Pointer(unsafe.SliceData(src)), uintptr(min(len(dst), len(src))))
}

func copyWord(dst, src []byte) { Copy(dst, src) }

func hideFromRaceDetector() { runtime.RaceDisable() }
func showToRaceDetector()   { runtime.RaceEnable() }
