//go:build !race

package region

import "github.com/weft-rdma/weft/internal/fastcopy"

const raceEnabled = false

// Copy is copy, for registered memory.
func Copy(dst, src []byte) { fastcopy.Plain(dst, src) }

func copyWord(dst, src []byte) { *(*[8]byte)(dst) = [8]byte(src) }

func hideFromRaceDetector() {}
func showToRaceDetector()   {}
