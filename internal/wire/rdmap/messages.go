package rdmap

import "math"

// The sizes of the messages, after their DDP header.
const (
	ReadRequestLen    = 28
	AtomicRequestLen  = 52
	AtomicResponseLen = 12
	ImmediateLen      = 8
)

// A ReadRequest asks for the source's bytes to be placed at the sink (RFC 5040, 4.4).
type ReadRequest struct {
	SinkSTag   uint32
	SinkTO     uint64
	Size       uint32
	SourceSTag uint32
	SourceTO   uint64
}

// ParseReadRequest decodes a whole message.
func ParseReadRequest(b []byte) (ReadRequest, error) {
	if len(b) != ReadRequestLen {
		return ReadRequest{}, ErrLength
	}
	return ReadRequest{
		SinkSTag: be.Uint32(b), SinkTO: be.Uint64(b[4:]), Size: be.Uint32(b[12:]),
		SourceSTag: be.Uint32(b[16:]), SourceTO: be.Uint64(b[20:]),
	}, nil
}

// Append adds the message to b.
func (m ReadRequest) Append(b []byte) []byte {
	b = be.AppendUint32(be.AppendUint64(be.AppendUint32(b, m.SinkSTag), m.SinkTO), m.Size)
	return be.AppendUint64(be.AppendUint32(b, m.SourceSTag), m.SourceTO)
}

// An AtomicOp is what an atomic request does.
type AtomicOp uint8

// The atomic operations.
const (
	FetchAdd AtomicOp = 0
	CmpSwap  AtomicOp = 2
)

// An AtomicRequest works on 8 bytes of the responder's memory (RFC 7306, 5.2.1).
type AtomicRequest struct {
	Op                   AtomicOp
	ID, STag             uint32
	TO                   uint64
	Data, DataMask       uint64 // to add or to swap in
	Compare, CompareMask uint64
}

// Plain returns the request with the masks that make it work on one 64-bit number.
func (m AtomicRequest) Plain() AtomicRequest {
	m.DataMask, m.CompareMask = math.MaxUint64, math.MaxUint64
	if m.Op == FetchAdd {
		m.DataMask, m.Compare = 0, 0
	}
	return m
}

// IsPlain reports whether the request is of a known kind and works on one 64-bit number.
func (m AtomicRequest) IsPlain() bool {
	if m.Op == FetchAdd {
		return m.DataMask<<1 == 0 // the mask marks the top bit of each field
	}
	return m.Op == CmpSwap && m.DataMask&m.CompareMask == math.MaxUint64
}

// ParseAtomicRequest decodes a whole message.
func ParseAtomicRequest(b []byte) (AtomicRequest, error) {
	if len(b) != AtomicRequestLen {
		return AtomicRequest{}, ErrLength
	}
	return AtomicRequest{
		Op: AtomicOp(b[3] & 0x0F), ID: be.Uint32(b[4:]), STag: be.Uint32(b[8:]), TO: be.Uint64(b[12:]),
		Data: be.Uint64(b[20:]), DataMask: be.Uint64(b[28:]), Compare: be.Uint64(b[36:]), CompareMask: be.Uint64(b[44:]),
	}, nil
}

// Append adds the message to b.
func (m AtomicRequest) Append(b []byte) []byte {
	b = be.AppendUint32(be.AppendUint32(be.AppendUint32(b, uint32(m.Op)), m.ID), m.STag)
	for _, field := range [...]uint64{m.TO, m.Data, m.DataMask, m.Compare, m.CompareMask} {
		b = be.AppendUint64(b, field)
	}
	return b
}

// An AtomicResponse returns what the memory held (RFC 7306, 5.2.2).
type AtomicResponse struct {
	ID       uint32
	Original uint64
}

// ParseAtomicResponse decodes a whole message.
func ParseAtomicResponse(b []byte) (AtomicResponse, error) {
	if len(b) != AtomicResponseLen {
		return AtomicResponse{}, ErrLength
	}
	return AtomicResponse{ID: be.Uint32(b), Original: be.Uint64(b[4:])}, nil
}

// Append adds the message to b.
func (m AtomicResponse) Append(b []byte) []byte {
	return be.AppendUint64(be.AppendUint32(b, m.ID), m.Original)
}

// An Immediate is the first half of an Immediate Data message (RFC 7306, 6.2),
// which is all that verbs have room for. The second is sent as zero, and ignored.
type Immediate uint32

// ParseImmediate decodes a whole message.
func ParseImmediate(b []byte) (Immediate, error) {
	if len(b) != ImmediateLen {
		return 0, ErrLength
	}
	return Immediate(be.Uint32(b)), nil
}

// Append adds the message to b.
func (m Immediate) Append(b []byte) []byte { return be.AppendUint64(b, uint64(m)<<32) }
