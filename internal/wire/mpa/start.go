package mpa

import (
	"errors"
	"fmt"
	"strings"
)

// A Kind is a request or a reply. Its value is the key that starts the frame.
type Kind string

// The two start frames.
const (
	Request Kind = "MPA ID Req Frame"
	Reply   Kind = "MPA ID Rep Frame"
)

const (
	keyLen      = 16
	startLen    = keyLen + 4
	enhancedLen = 4

	// MaxPrivateData includes the four bytes that an enhanced frame takes for itself.
	MaxPrivateData = 512

	// NoLimit is an IRD or ORD that is left to the programs to agree on.
	NoLimit = 0x3FFF
)

// ErrNotMPA means that the bytes do not start with the expected key.
var ErrNotMPA = errors.New("the peer does not speak MPA")

// Flags are those of a start frame.
type Flags uint8

// The standard flags.
const (
	Markers  Flags = 0x80
	CRC      Flags = 0x40
	Reject   Flags = 0x20
	Enhanced Flags = 0x10 // in revision 2
)

// Weft's flags lie in the reserved bits. Linux copies those from a request to its
// reply, so no reply of Weft's looks like a request of Weft's.
const (
	WeftMask Flags = 0x07

	WeftRequest Flags = 0x04 // with a port space in SpaceMask
	SpaceMask   Flags = 0x03

	WeftReply      Flags = 0x01
	WeftWrongSpace Flags = 0x02 // a reject, whose private data is the listener's port space
)

// Signals is a set of empty messages by which an initiator may say that it is ready to receive.
type Signals uint32

// The values are their bits in the enhanced frame's first word.
const (
	BySend  Signals = 0x4000 << 16
	ByWrite Signals = 0x8000
	ByRead  Signals = 0x4000

	peerToPeer = 0x8000 << 16
)

// A Start is a request or a reply.
type Start struct {
	Flags       Flags
	Revision    uint8
	PrivateData []byte

	// These travel only in an enhanced frame. In any other the limits parse as NoLimit.
	IRD, ORD   uint16
	PeerToPeer bool
	Signals    Signals
}

// IsEnhanced reports whether the frame has the fields of RFC 6581.
func (s Start) IsEnhanced() bool { return s.Revision == 2 && s.Flags&Enhanced != 0 }

// StartLen returns the size of the start frame that begins with b, or a lower
// bound if b is too short to tell. It fails as soon as b cannot be such a frame.
func StartLen(kind Kind, b []byte) (int, error) {
	if key := string(b[:min(len(b), keyLen)]); !strings.HasPrefix(string(kind), key) {
		return 0, fmt.Errorf("%w: it sent %q in place of %q", ErrNotMPA, key, string(kind))
	}
	if len(b) < startLen {
		return startLen, nil
	}
	if revision := b[keyLen+1]; revision != 1 && revision != 2 {
		return 0, fmt.Errorf("MPA revision %d is not supported, only 1 and 2", revision)
	}
	private := int(be.Uint16(b[keyLen+2:]))
	if private > MaxPrivateData {
		return 0, fmt.Errorf("%d bytes of private data exceed MPA's limit of %d", private, MaxPrivateData)
	}
	return startLen + private, nil
}

// ParseStart decodes the frame that starts b. Its private data aliases b.
func ParseStart(kind Kind, b []byte) (Start, error) {
	n, err := StartLen(kind, b)
	if err != nil {
		return Start{}, err
	}
	if len(b) < n {
		return Start{}, ErrTruncated
	}
	s := Start{Flags: Flags(b[keyLen]), Revision: b[keyLen+1], PrivateData: b[startLen:n], IRD: NoLimit, ORD: NoLimit}
	if !s.IsEnhanced() {
		return s, nil
	}
	if len(s.PrivateData) < enhancedLen {
		return Start{}, errors.New("the enhanced MPA frame has no IRD and ORD")
	}
	word := be.Uint32(s.PrivateData)
	s.IRD, s.ORD, s.PrivateData = uint16(word>>16)&NoLimit, uint16(word)&NoLimit, s.PrivateData[enhancedLen:]
	if s.PeerToPeer = word&peerToPeer != 0; s.PeerToPeer {
		s.Signals = Signals(word) & (BySend | ByWrite | ByRead)
	}
	return s, nil
}

// Append adds the frame to b. The caller keeps its fields within their limits.
func (s Start) Append(kind Kind, b []byte) []byte {
	b = append(append(b, kind...), byte(s.Flags), s.Revision)
	if !s.IsEnhanced() {
		return append(be.AppendUint16(b, uint16(len(s.PrivateData))), s.PrivateData...)
	}
	word := uint32(s.IRD)<<16 | uint32(s.ORD)
	if s.PeerToPeer {
		word |= peerToPeer | uint32(s.Signals)
	}
	b = be.AppendUint16(b, uint16(enhancedLen+len(s.PrivateData)))
	return append(be.AppendUint32(b, word), s.PrivateData...)
}
