// Package ddp has the segment header of Direct Data Placement (RFC 5041), the
// layer of iWARP that says where a payload belongs.
package ddp

import (
	"encoding/binary"
	"errors"
)

// The sizes of the two headers.
const (
	TaggedLen   = 14
	UntaggedLen = 18
)

const (
	taggedBit   = 0x80
	lastBit     = 0x40
	versionMask = 0x03
	version     = 1
)

// The errors of a header.
var (
	ErrTruncated = errors.New("the segment is shorter than its DDP header")
	ErrVersion   = errors.New("the DDP version is not 1")
)

var be = binary.BigEndian

// A Header starts a segment. A tagged one names a place in registered memory,
// and an untagged one a place in a queue's next buffer.
type Header struct {
	Tagged bool
	Last   bool  // of its message
	ULP    uint8 // belongs to the layer above

	STag uint32 // if untagged, four more bytes of the layer above
	TO   uint64 // tagged: the address

	QN, MSN, MO uint32 // untagged: the queue, the message's number in it from 1, and the offset in the message
}

// Len returns the size of the header.
func (h *Header) Len() int {
	if h.Tagged {
		return TaggedLen
	}
	return UntaggedLen
}

// Parse decodes a segment, and returns its payload, which aliases b. After
// ErrVersion, Tagged is valid. The fields of the other kind of header are left alone.
func (h *Header) Parse(b []byte) (payload []byte, err error) {
	if len(b) < TaggedLen {
		return nil, ErrTruncated
	}
	h.Tagged, h.Last, h.ULP, h.STag = b[0]&taggedBit != 0, b[0]&lastBit != 0, b[1], be.Uint32(b[2:])
	switch {
	case b[0]&versionMask != version:
		return nil, ErrVersion
	case h.Tagged:
		h.TO = be.Uint64(b[6:])
		return b[TaggedLen:], nil
	case len(b) < UntaggedLen:
		return nil, ErrTruncated
	}
	h.QN, h.MSN, h.MO = be.Uint32(b[6:]), be.Uint32(b[10:]), be.Uint32(b[14:])
	return b[UntaggedLen:], nil
}

// Append adds the header to b, allocating only if b lacks room.
func (h *Header) Append(b []byte) []byte {
	control := byte(version)
	if h.Last {
		control |= lastBit
	}
	if h.Tagged {
		return be.AppendUint64(be.AppendUint32(append(b, control|taggedBit, h.ULP), h.STag), h.TO)
	}
	b = be.AppendUint32(append(b, control, h.ULP), h.STag)
	return be.AppendUint32(be.AppendUint32(be.AppendUint32(b, h.QN), h.MSN), h.MO)
}
