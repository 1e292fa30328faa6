//go:build !race

package region

const raceEnabled = false

// Copy is copy, for registered memory.
func Copy(dst, src []byte) { copy(dst, src) }

func copyWord(dst, src []byte) { *(*[8]byte)(dst) = [8]byte(src) }

func hideFromRaceDetector() {}
func showToRaceDetector()   {}
