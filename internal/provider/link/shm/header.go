package shm

import (
	"unsafe"

	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/ring"
)

// A record is a header, in this host's byte order, and a payload. The start of a
// plain Send and the control packets have only the short one, so that 64 bytes
// still span two cache lines. The long one keeps a large payload aligned.
type (
	shortHeader struct {
		op       link.Op // with isLong
		flags    link.Flags
		detail   uint8 // the Fault; for a Send, how many bytes of padding end the record
		rnrTimer uint8
		path     Path // the channel implies the rest of each number
		seq, ack uint32
	}

	longHeader struct {
		shortHeader
		imm, offset, rkey, length uint32
		tag                       uint32
		addr                      uint64
		other, operand            uint64 // other is Compare or TagAddr
	}
)

const (
	isLong = 0x80

	shortLen = int(unsafe.Sizeof(shortHeader{}))
	longLen  = int(unsafe.Sizeof(longHeader{}))

	maxPayload = ring.MaxRecord - longLen
)

func headerLen(p *link.Packet, size int) int {
	plainSend := p.Op == link.Send && p.Flags&(link.First|link.HasImm|link.Invalidates) == link.First
	if plainSend && size <= MaxSmallSend || p.Op >= link.Ack && p.Op <= link.Disconnect {
		return shortLen
	}
	return longLen
}

// encode writes a header of n bytes to the start of record, which is aligned.
func encode(record []byte, n int, p *link.Packet, flags link.Flags) {
	h := (*shortHeader)(unsafe.Pointer(&record[:shortLen][0]))
	if h.flags, h.detail, h.rnrTimer = flags, uint8(p.Fault), p.RNRTimer; p.Op == link.Send {
		h.detail = 0
	}
	h.path, h.seq, h.ack = NewPath(p.Src, p.Dst), p.Seq, p.Ack
	if n == shortLen {
		h.op = p.Op
		return
	}
	h.op = p.Op | isLong
	l := (*longHeader)(unsafe.Pointer(&record[:longLen][0]))
	l.imm, l.offset, l.rkey, l.length, l.tag = p.Imm, p.Offset, p.RKey, p.Length, p.Tag
	if l.addr, l.other, l.operand = p.Addr, p.TagAddr, p.Operand; p.Op == link.CompareSwap {
		l.other = p.Compare
	}
}

// decode reads each field once, since the peer can still write it. The queue pair
// numbers lack their slots.
func decode(p *link.Packet, record []byte) (payload []byte, ok bool) {
	if len(record) < shortLen {
		return nil, false
	}
	h := (*shortHeader)(unsafe.Pointer(&record[0]))
	op := h.op
	p.Op, p.Flags, p.Fault, p.RNRTimer = op&^isLong, h.flags, link.Fault(h.detail), h.rnrTimer
	if op == link.Send {
		if record, p.Fault = record[:max(len(record)-int(p.Fault), 0)], 0; len(record) < shortLen {
			return nil, false
		}
	}
	p.Src, p.Dst, p.Seq, p.Ack = uint32(h.path.src)&indexMask, uint32(h.path.dst)&indexMask, h.seq, h.ack
	if op&isLong == 0 {
		p.Offset = 0
		return record[shortLen:], true
	}
	if len(record) < longLen {
		return nil, false
	}
	l := (*longHeader)(unsafe.Pointer(&record[0]))
	p.Imm, p.Offset, p.RKey, p.Length, p.Tag = l.imm, l.offset, l.rkey, l.length, l.tag
	p.Addr, p.TagAddr, p.Operand = l.addr, l.other, l.operand
	p.Compare = p.TagAddr
	return record[longLen:], true
}
