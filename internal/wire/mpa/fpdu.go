// Package mpa has the frames of Marker PDU Aligned framing (RFC 5044 and 6581),
// the layer of iWARP that lies on TCP. CRCs are always on, and markers always off.
package mpa

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
)

const (
	// LengthLen is the size of the field that precedes an FPDU's content, the ULPDU.
	LengthLen = 2
	crcLen    = 4

	// MaxULPDU is the most that a sender may put in an FPDU.
	MaxULPDU = 64768
	minULPDU = 128
)

// The errors of an FPDU.
var (
	ErrTruncated = errors.New("the MPA frame is incomplete")
	ErrCRC       = errors.New("the FPDU's CRC is wrong")
)

var (
	be         = binary.BigEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// FPDULen returns the size of the FPDU around a ULPDU of n bytes.
func FPDULen(n int) int { return (LengthLen+n+3)&^3 + crcLen }

// ULPDULimit returns the size of the largest ULPDU whose FPDU fits a TCP segment.
func ULPDULimit(mss int) int { return min(max(mss&^3-LengthLen-crcLen, minULPDU), MaxULPDU) }

// NextLen returns the size of the FPDU that starts b, or a lower bound if b is too short to tell.
func NextLen(b []byte) int {
	if len(b) < LengthLen {
		return LengthLen
	}
	return FPDULen(int(be.Uint16(b)))
}

// ParseFPDU checks the FPDU that starts b. The results alias b.
func ParseFPDU(b []byte) (ulpdu, rest []byte, err error) {
	n := NextLen(b)
	if len(b) < n {
		return nil, nil, ErrTruncated
	}
	if crc32.Update(0, castagnoli, b[:n-crcLen]) != binary.LittleEndian.Uint32(b[n-crcLen:]) {
		return nil, nil, ErrCRC
	}
	return b[LengthLen : LengthLen+int(be.Uint16(b))], b[n:], nil
}

// Open starts an FPDU at the end of b. The caller appends the ULPDU, and then calls [Seal].
func Open(b []byte) []byte { return append(b, 0, 0) }

// Seal finishes the FPDU that was opened at b[start:]. It allocates only if b lacks room.
func Seal(b []byte, start int) []byte { return appendCRC(Pad(b, start), start) }

// Pad is [Seal] without the CRC, for which the caller leaves four more bytes to [Checksum].
func Pad(b []byte, start int) []byte {
	be.PutUint16(b[start:], uint16(len(b)-start-LengthLen))
	for (len(b)-start)%4 != 0 {
		b = append(b, 0)
	}
	return b
}

// Checksum fills in the CRCs of a run of whole FPDUs. Doing that at once after
// writing a small one would wait for the stores, and take three times as long.
func Checksum(b []byte) {
	for len(b) > 0 {
		n := NextLen(b)
		appendCRC(b[:n-crcLen], 0)
		b = b[n:]
	}
}

func appendCRC(b []byte, start int) []byte {
	return binary.LittleEndian.AppendUint32(b, crc32.Update(0, castagnoli, b[start:]))
}
