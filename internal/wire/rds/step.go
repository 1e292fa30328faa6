package rds

import "fmt"

// StepLen is the length of a [StepHeader].
const StepLen = 32

// OperandsLen is the length of an atomic step's payload.
const OperandsLen = 32

// A Cookie names a region.
type Cookie uint64

// An Op is what a step does.
type Op uint8

// A transfer is one or more steps of one of the first four.
const (
	OpWrite       Op = iota + 1 // the payload goes to the region
	OpRead                      // answered by a Result of Len bytes
	OpFetchAdd                  // the payload is [Operands]; answered by a Result with the old value
	OpCompareSwap               // the same
	OpDone                      // the sender has made a transfer by itself, which used up the cookie
	OpCookie                    // the next datagram carries the cookie
	opLimit
)

// IsAtomic reports whether the op works on one aligned word.
func (op Op) IsAtomic() bool { return op == OpFetchAdd || op == OpCompareSwap }

// Flags of a step.
const (
	StepFirst      = 1 << iota // of its transfer
	StepLast                   // of its transfer
	StepGuardsAck              // the next datagram is dropped unless the transfer succeeded
	StepInvalidate             // release the cookie if it did
	StepPrompt                 // acknowledge without delay
)

// A Denial is why a step was refused.
type Denial uint8

// The denials, after the zero value.
const (
	Allowed Denial = iota
	BadCookie
	OutOfRange
	Forbidden
	Misaligned
	denialLimit
)

// ParseDenial checks the argument of a Denied frame.
func ParseDenial(arg int) (Denial, error) {
	if arg <= int(Allowed) || arg >= int(denialLimit) {
		return 0, fmt.Errorf("unknown reason %d for refusing a transfer", arg)
	}
	return Denial(arg), nil
}

// A StepHeader starts a record that is about RDMA, on TCP and in a ring alike.
type StepHeader struct {
	Op     Op
	Flags  uint8
	Len    uint32 // of this step's part of the region
	Rest   uint32 // from Offset to the end of the transfer, so that a bad range changes nothing
	Cookie Cookie
	Offset uint64
}

// PayloadLen returns how many bytes follow the header.
func (h *StepHeader) PayloadLen() int {
	switch {
	case h.Op == OpWrite:
		return int(h.Len)
	case h.Op.IsAtomic():
		return OperandsLen
	}
	return 0
}

// Parse decodes the header that starts b, of a step of size bytes in all.
func (h *StepHeader) Parse(b []byte, size int) error {
	if len(b) < StepLen {
		return ErrTruncated
	}
	h.Op, h.Flags, h.Len, h.Rest = Op(b[0]), b[1], be.Uint32(b[8:]), be.Uint32(b[12:])
	h.Cookie, h.Offset = Cookie(be.Uint64(b[16:])), be.Uint64(b[24:])
	switch {
	case h.Op == 0 || h.Op >= opLimit:
		return fmt.Errorf("unknown RDMA operation %d", h.Op)
	case h.Len > MaxPayload || h.Len > h.Rest || h.Op.IsAtomic() && h.Len != 8 || size != StepLen+h.PayloadLen():
		return fmt.Errorf("an RDMA step of %d bytes is about %d of %d", size, h.Len, h.Rest)
	}
	return nil
}

// Put encodes the header into the first StepLen bytes of b.
func (h *StepHeader) Put(b []byte) {
	be.PutUint64(b[24:], h.Offset)
	be.PutUint64(b[16:], uint64(h.Cookie))
	be.PutUint64(b[8:], uint64(h.Len)<<32|uint64(h.Rest))
	be.PutUint64(b, uint64(h.Op)<<56|uint64(h.Flags)<<48)
}

// Operands are an atomic's. Fetch-add adds Value, dropping the carries out of the bits of
// Mask. Compare-swap stores the Mask bits of Value, if the CompareMask bits equal Compare's.
type Operands struct{ Value, Mask, Compare, CompareMask uint64 }

// ParseOperands decodes an atomic step's payload.
func ParseOperands(b *[OperandsLen]byte) Operands {
	return Operands{be.Uint64(b[:]), be.Uint64(b[8:]), be.Uint64(b[16:]), be.Uint64(b[24:])}
}

// Put encodes them.
func (o Operands) Put(b *[OperandsLen]byte) {
	for i, v := range [...]uint64{o.Value, o.Mask, o.Compare, o.CompareMask} {
		be.PutUint64(b[8*i:], v)
	}
}
