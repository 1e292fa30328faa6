// Package datagram is the format in which a UD message crosses UDP.
//
//	 0  magic "WfUD"
//	 4  version (8 bits), flags (8), source LID (16)
//	 8  source QP number
//	12  destination QP number
//	16  Q_Key
//	20  immediate data
//	24  the 40-byte global route header, then up to 4096 bytes of message
//
// Unicast has flow control, by packets of 20 bytes between the same ports ([Control]):
//
//	 0  magic "WfFC"
//	 4  version (8 bits), kind (8): 1 probe or 2 grant, zero (16)
//	 8  window
//	12  position (64 bits)
//
// A sender may be three of the longest datagrams ahead until a grant says otherwise.
//
// Numbers are big-endian.
package datagram

import (
	"encoding/binary"
	"errors"
)

// Sizes in bytes. A payload is the global route header and the message.
const (
	HeaderLen  = 24
	MinPayload = 40
	MaxPayload = MinPayload + 4096
	MaxLen     = HeaderLen + MaxPayload
)

const (
	magic   = "WfUD"
	version = 1
	maxQPN  = 1<<24 - 1
)

// Why [Parse] and [ParseControl] fail.
var (
	ErrLength  = errors.New("the datagram is too short or too long")
	ErrForeign = errors.New("the datagram is not Weft's")
	ErrVersion = errors.New("the datagram is from another version of Weft")
	ErrField   = errors.New("the datagram has an unknown flag or a QP number of more than 24 bits")
	ErrKind    = errors.New("the flow control packet is of an unknown kind")
)

var be = binary.BigEndian

// Flags qualify a message.
type Flags uint8

// The flags of version 1.
const (
	Solicited Flags = 1 << iota
	HasImm

	knownFlags = Solicited | HasImm
)

// A Header starts every datagram.
type Header struct {
	Flags          Flags
	SrcLID         uint16
	SrcQPN, DstQPN uint32
	QKey, Imm      uint32
}

// Parse decodes a whole datagram. The payload aliases b.
func Parse(b []byte) (h Header, payload []byte, err error) {
	switch {
	case len(b) < HeaderLen+MinPayload || len(b) > MaxLen:
		return Header{}, nil, ErrLength
	case string(b[:4]) != magic:
		return Header{}, nil, ErrForeign
	case b[4] != version:
		return Header{}, nil, ErrVersion
	}
	h = Header{
		Flags: Flags(b[5]), SrcLID: be.Uint16(b[6:]),
		SrcQPN: be.Uint32(b[8:]), DstQPN: be.Uint32(b[12:]),
		QKey: be.Uint32(b[16:]), Imm: be.Uint32(b[20:]),
	}
	if h.Flags&^knownFlags != 0 || h.SrcQPN > maxQPN || h.DstQPN > maxQPN {
		return Header{}, nil, ErrField
	}
	return h, b[HeaderLen:], nil
}

// Append adds the header to b, allocating only if b lacks room.
func (h Header) Append(b []byte) []byte {
	b = be.AppendUint16(append(append(b, magic...), version, byte(h.Flags)), h.SrcLID)
	b = be.AppendUint32(be.AppendUint32(b, h.SrcQPN), h.DstQPN)
	return be.AppendUint32(be.AppendUint32(b, h.QKey), h.Imm)
}
