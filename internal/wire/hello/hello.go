// Package hello encodes how two Weft queue pairs introduce themselves over TCP.
package hello

import (
	"encoding/binary"
	"errors"
	"fmt"
)

const version = 2

// NoQP is the Type of an end that connects no queue pair.
const NoQP = 0xFF

// A Hello describes its sender's queue pair. It travels in this order, big-endian, after a version byte.
type Hello struct {
	Type         uint8 // RC 0, UC 1, UD 2, or NoQP
	SharedMemory bool  // from a dialler an offer, and from a listener the decision
	RNRTries     uint8 // 1 plus the RNR retry count that the sender asks of its peer, or 0
	LID          uint16
	QPN          uint32
	DestQPN      uint32 // where queue pairs are connected by hand
	PSN          uint32
	QKey         uint32
	Host         uint64 // names a kernel and a network namespace
	GID          [16]byte
}

// Append adds the encoding to b.
func (h Hello) Append(b []byte) []byte {
	b, _ = binary.Append(append(b, version), binary.BigEndian, h) // it has a fixed size
	return b
}

// Parse decodes all of b.
func Parse(b []byte) (h Hello, err error) {
	if len(b) == 0 || b[0] != version {
		return Hello{}, errors.New("the peer is another version of Weft")
	}
	if len(b) != 1+binary.Size(h) {
		return Hello{}, fmt.Errorf("the peer's hello has %d bytes", len(b))
	}
	_, _ = binary.Decode(b[1:], binary.BigEndian, &h) // the length is right
	if max(h.QPN, h.DestQPN, h.PSN) >= 1<<24 {
		return Hello{}, errors.New("the peer's hello has a number of more than 24 bits")
	}
	return h, nil
}
