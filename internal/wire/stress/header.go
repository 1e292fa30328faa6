package stress

import (
	"fmt"
	"net/netip"
)

// An Op tells a request from its acknowledgement.
type Op uint8

// The operations that appear on the wire.
const (
	OpRequest Op = 1
	OpAck     Op = 2
)

func (op Op) String() string {
	switch op {
	case OpRequest:
		return "request"
	case OpAck:
		return "ack"
	}
	return fmt.Sprintf("op %d", uint8(op))
}

const (
	headerLen4 = 63
	headerLen6 = 96

	addrs4Offset = 4
	portsOffset  = 12
	indexOffset  = 16
	opOffset     = 18
	addrs6Offset = 64
)

// HeaderLen is the length of a [Header], and so of the shortest datagram.
func (f Family) HeaderLen() int {
	if f == IPv4 {
		return headerLen4
	}
	return headerLen6
}

// A Header starts every datagram. The fields that describe asynchronous
// sends are written as zero and not decoded.
type Header struct {
	Seq      uint32 // per pair of tasks and direction; requests and acks share it
	From, To netip.AddrPort
	Index    uint16 // the request's slot, modulo the depth
	Op       Op
	RDMA     RDMA
}

// ParseHeader decodes the header that starts b. The returned payload aliases b.
func ParseHeader(b []byte, f Family) (h Header, payload []byte, err error) {
	if len(b) < f.HeaderLen() {
		return Header{}, nil, ErrTruncated
	}
	addrs := b[addrs4Offset:]
	if f == IPv6 {
		addrs = b[addrs6Offset:]
	}
	from, to := f.parseAddrPair(addrs)
	return Header{
		Seq:   be.Uint32(b),
		From:  netip.AddrPortFrom(from, be.Uint16(b[portsOffset:])),
		To:    netip.AddrPortFrom(to, be.Uint16(b[portsOffset+2:])),
		Index: be.Uint16(b[indexOffset:]),
		Op:    PeekOp(b),
		RDMA:  PeekRDMA(b),
	}, b[f.HeaderLen():], nil
}

// Append adds the header to b, in the form of its addresses' family.
func (h Header) Append(b []byte) []byte {
	b = be.AppendUint32(b, h.Seq)
	b = appendAddr4(appendAddr4(b, h.From.Addr()), h.To.Addr())
	b = be.AppendUint16(be.AppendUint16(b, h.From.Port()), h.To.Port())
	b = append(be.AppendUint16(b, h.Index), byte(h.Op))
	b = append(b, make([]byte, headerLen4-opOffset-1)...)
	h.RDMA.Stamp(b[len(b)-headerLen4:])
	if FamilyOf(h.From.Addr()) == IPv6 {
		b = append(b, 0) // aligns the addresses
		b = appendAddr16(appendAddr16(b, h.From.Addr()), h.To.Addr())
	}
	return b
}

// Restamp rewrites, in an encoded header, the fields that change from one datagram to the next.
func Restamp(header []byte, seq uint32, index uint16, op Op) {
	header[opOffset] = byte(op)
	be.PutUint16(header[indexOffset:], index)
	be.PutUint32(header, seq)
}

// PeekOp returns the operation of an encoded header.
func PeekOp(header []byte) Op { return Op(header[opOffset]) }

// Pattern returns the first n bytes of what follows the header when verification is on.
func Pattern(n int) []byte {
	pattern := make([]byte, n)
	next := byte(11)
	for i := range pattern {
		pattern[i] = next
		next = 41*(next+3) + byte((i+1)>>8)
	}
	return pattern
}
