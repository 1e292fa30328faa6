package rdmap

import (
	"fmt"
	"math/bits"

	"github.com/weft-rdma/weft/internal/wire/ddp"
)

// A Cause is the layer, error type and error code of a Terminate, in 4, 4 and 8 bits.
type Cause uint16

// A Class is the layer and error type of a [Cause].
type Class uint8

// The classes of RFC 5040, 5041 and 5044.
const (
	RDMAPCatastrophe Class = 0x00
	RemoteProtection Class = 0x01
	RemoteOperation  Class = 0x02
	DDPCatastrophe   Class = 0x10
	TaggedBuffer     Class = 0x11
	UntaggedBuffer   Class = 0x12
	MPAError         Class = 0x20
)

// The causes. Their high byte is their class.
const (
	LocalCatastrophe Cause = 0x0000

	InvalidSTag       Cause = 0x0100
	OutOfBounds       Cause = 0x0101
	AccessRights      Cause = 0x0102
	ForeignSTag       Cause = 0x0103
	CannotInvalidate  Cause = 0x0109
	BadVersion        Cause = 0x0205
	UnexpectedOpcode  Cause = 0x0206
	StreamCatastrophe Cause = 0x0207
	RefusedInvalidate Cause = 0x0209
	Unspecified       Cause = 0x02FF

	TaggedInvalidSTag Cause = 0x1100
	TaggedOutOfBounds Cause = 0x1101
	TaggedForeignSTag Cause = 0x1102
	TaggedBadVersion  Cause = 0x1104

	InvalidQueue       Cause = 0x1201
	NoBuffer           Cause = 0x1202
	InvalidMSN         Cause = 0x1203
	InvalidOffset      Cause = 0x1204
	TooLong            Cause = 0x1205
	UntaggedBadVersion Cause = 0x1206

	BadCRC           Cause = 0x2002
	NoMatchingSignal Cause = 0x2007
)

var causes = map[Cause]string{
	LocalCatastrophe:   "a local catastrophic error",
	InvalidSTag:        "an invalid key",
	OutOfBounds:        "a range outside the region",
	AccessRights:       "a lack of access rights",
	ForeignSTag:        "a key of another connection",
	0x0104:             "an address that wraps",
	CannotInvalidate:   "a key that cannot be invalidated",
	0x01FF:             "a protection error",
	BadVersion:         "an invalid RDMAP version",
	UnexpectedOpcode:   "an unexpected opcode",
	StreamCatastrophe:  "a catastrophic error on this connection",
	0x0208:             "a catastrophic error on all connections",
	RefusedInvalidate:  "a key that cannot be invalidated",
	Unspecified:        "an operation error",
	0x1000:             "a local catastrophic error in DDP",
	TaggedInvalidSTag:  "an invalid key",
	TaggedOutOfBounds:  "a range outside the region",
	TaggedForeignSTag:  "a key of another connection",
	0x1103:             "an address that wraps",
	TaggedBadVersion:   "an invalid DDP version",
	InvalidQueue:       "an invalid queue number",
	NoBuffer:           "a message for which no receive was posted",
	InvalidMSN:         "an invalid message sequence number",
	InvalidOffset:      "an invalid message offset",
	TooLong:            "a message longer than its receive",
	UntaggedBadVersion: "an invalid DDP version",
	0x2001:             "a lost TCP connection",
	BadCRC:             "a wrong CRC",
	0x2003:             "an FPDU of the wrong length",
	0x2004:             "an invalid MPA start frame",
	0x2005:             "a local catastrophic error in MPA or, if it is Linux, an invalid RDMAP version",
	0x2006:             "too low an IRD or, if it is Linux, an opcode that it lacks",
	NoMatchingSignal:   "no ready signal in common",
}

// Class returns the layer and error type.
func (c Cause) Class() Class { return Class(c >> 8) }

func (c Cause) String() string {
	text, known := causes[c]
	if !known {
		text = "an unknown error"
	}
	return fmt.Sprintf("%s (layer %d, type %d, code %d)", text, uint16(c>>12), uint16(c>>8&0x0F), uint8(c))
}

const (
	terminateLen = 4

	hasLength      = 0x80
	hasDDPHeader   = 0x40
	hasRDMAPHeader = 0x20
	linuxFlags     = 0x07
)

// ParseTerminate decodes the cause of a Terminate (RFC 5040, 4.8).
//
// On a little-endian machine Linux's siw swaps the layer with the type, and puts
// the header flags in the low bits. That is undone if those flags show it, or if
// the cause makes sense no other way.
func ParseTerminate(b []byte) (Cause, error) {
	if len(b) < terminateLen {
		return 0, ErrLength
	}
	cause, swapped := Cause(be.Uint16(b)), Cause(bits.RotateLeft8(b[0], 4))<<8|Cause(b[1])
	if b[2] != 0 && b[2]&^linuxFlags == 0 || b[2] == 0 && causes[cause] == "" && causes[swapped] != "" {
		return swapped, nil
	}
	return cause, nil
}

// A Culprit is the start of the segment that a Terminate is about. The zero value is none.
type Culprit struct {
	length uint16
	head   [ddp.UntaggedLen + ReadRequestLen]byte
}

// Set remembers a segment.
func (c *Culprit) Set(segment []byte) {
	c.length = uint16(len(segment))
	copy(c.head[:], segment)
}

// header returns the culprit's DDP header, if it has a valid one, and what is kept of its payload.
func (c *Culprit) header() (h ddp.Header, payload []byte, ok bool) {
	payload, err := h.Parse(c.head[:min(int(c.length), len(c.head))])
	return h, payload, err == nil
}

// Tagged reports whether the culprit is known, and is a tagged segment.
func (c *Culprit) Tagged() bool {
	h, _, ok := c.header()
	return ok && h.Tagged
}

// AppendTerminate adds a Terminate to b, with those of the culprit's headers that the cause calls for.
func AppendTerminate(b []byte, cause Cause, culprit *Culprit) []byte {
	b = be.AppendUint16(b, uint16(cause))
	h, payload, quote := culprit.header()
	switch cause.Class() {
	case RemoteProtection, TaggedBuffer:
	case RemoteOperation, UntaggedBuffer:
		quote = quote && !h.Tagged // decoders take a header of these classes to be untagged
	default:
		quote = false
	}
	if !quote {
		return append(b, 0, 0)
	}
	flags, quoted := byte(hasLength|hasDDPHeader), h.Len()
	if cause.Class() == RemoteProtection && !h.Tagged && Control(h.ULP).Opcode() == OpReadRequest && len(payload) == ReadRequestLen {
		flags, quoted = flags|hasRDMAPHeader, quoted+ReadRequestLen
	}
	return append(be.AppendUint16(append(b, flags, 0), culprit.length), culprit.head[:quoted]...)
}
