// Package rds encodes the two framings that travel on RDS's TCP port: Linux's,
// with which every connection starts, and the leaner one that two Weft nodes
// switch to. docs/rds-wire.md describes both.
package rds

import (
	"encoding/binary"
	"errors"
	"fmt"
)

var be = binary.BigEndian

const (
	// Port is the TCP port of every node.
	Port = 16385
	// MaxPayload is the length of the largest datagram.
	MaxPayload = 1 << 20
	// HeaderLen is the length of Linux's header.
	HeaderLen = 48
)

// RDS ports that no socket may bind.
const (
	PingPort  = 0 // a message to it is answered by the node
	ProbePort = 1 // a ping from it negotiates the number of paths
)

// Header flags.
const (
	FlagCongestionMap = 0x01
	FlagRetransmitted = 0x04
)

// WeftGreeting goes in the Ack field of a connection's first congestion map, to say
// that the sender speaks [Frame]s. Linux neither sets nor reads Ack on TCP.
const WeftGreeting = 0x57656674_00000002 // "Weft", version 2

// ErrTruncated means that the input ends inside a header.
var ErrTruncated = errors.New("truncated header")

// A Header starts each message of Linux's rds_tcp. Credit and checksum, which
// Linux neither sets nor reads on TCP, are written as zero and ignored.
type Header struct {
	Sequence, Ack    uint64
	Len              int // of the payload
	SrcPort, DstPort uint16
	Flags            uint8
	Paths            uint16 // the NPATHS extension, or 0
	Generation       uint32 // the GEN_NUM extension, or 0
}

const (
	extensionsAt = 32

	extVersion    = 1
	extRDMA       = 2
	extRDMADest   = 3
	extPaths      = 5
	extGeneration = 6
)

// extensionLen gives the length of each known extension's body.
var extensionLen = [256]uint8{extVersion: 4, extRDMA: 4, extRDMADest: 8, extPaths: 2, extGeneration: 4}

// ParseHeader decodes the header that starts b.
func ParseHeader(b []byte) (Header, error) {
	if len(b) < HeaderLen {
		return Header{}, ErrTruncated
	}
	h := Header{
		Sequence: be.Uint64(b), Ack: be.Uint64(b[8:]), Len: int(be.Uint32(b[16:])),
		SrcPort: be.Uint16(b[20:]), DstPort: be.Uint16(b[22:]), Flags: b[24],
	}
	if h.Len > MaxPayload {
		return Header{}, tooLong(h.Len)
	}
	// An unknown extension has an unknown length, so it ends the list.
	for ext := b[extensionsAt:HeaderLen]; len(ext) > 0; {
		end := 1 + int(extensionLen[ext[0]])
		if end == 1 || end > len(ext) {
			break
		}
		switch ext[0] {
		case extPaths:
			h.Paths = be.Uint16(ext[1:])
		case extGeneration:
			h.Generation = be.Uint32(ext[1:])
		}
		ext = ext[end:]
	}
	return h, nil
}

func tooLong(n int) error {
	return fmt.Errorf("a message of %d bytes exceeds the limit of %d", n, MaxPayload)
}

// Put encodes the header into the first HeaderLen bytes of b.
func (h Header) Put(b []byte) {
	clear(b[:HeaderLen])
	be.PutUint64(b, h.Sequence)
	be.PutUint64(b[8:], h.Ack)
	be.PutUint32(b[16:], uint32(h.Len))
	be.PutUint16(b[20:], h.SrcPort)
	be.PutUint16(b[22:], h.DstPort)
	b[24] = h.Flags
	ext := b[extensionsAt:extensionsAt]
	if h.Paths != 0 {
		ext = be.AppendUint16(append(ext, extPaths), h.Paths)
	}
	if h.Generation != 0 {
		be.AppendUint32(append(ext, extGeneration), h.Generation)
	}
}

// IsCongestionMap reports whether the payload is a [CongestionMap].
func (h Header) IsCongestionMap() bool {
	return h.Flags == FlagCongestionMap && h.Len == CongestionMapLen
}

// CongestionMapLen is the length of a [CongestionMap].
const CongestionMapLen = 1 << 16 / 8

// A CongestionMap has a bit for each port of an address, set while it is congested.
type CongestionMap [CongestionMapLen]byte

// Set marks port as congested.
func (m *CongestionMap) Set(port uint16) { m[port/8] |= 1 << (port % 8) }

// Has reports whether port is congested.
func (m *CongestionMap) Has(port uint16) bool { return m[port/8]&(1<<(port%8)) != 0 }
