package iwarp

import (
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/wire/ddp"
	"github.com/weft-rdma/weft/internal/wire/mpa"
	"github.com/weft-rdma/weft/internal/wire/rdmap"
)

// maxOverhead bounds what a packet takes beyond its payload: at most two notes and an atomic request.
const maxOverhead = 160

// A position is how far one direction of a connection has come. Both ends keep it.
type position struct {
	msn         [rdmap.Queues]uint32 // of the last message begun on each queue
	nextSeq     uint32
	midRequest  bool
	midResponse bool
}

// frames are the FPDUs of one packet.
type frames struct {
	bytes []byte

	// The FPDU with the payload lies here. It is padded once that is filled in.
	openStart, openEnd int

	next   position // once they are sent
	urgent bool
	fatal  bool
}

// An encoder turns packets into FPDUs.
type encoder struct {
	position
	native bool
}

// encode frames a packet with n bytes of payload in b, which is empty and has
// the capacity. It returns the room for the payload, and changes only f.
func (e *encoder) encode(f *frames, b []byte, p *link.Packet, n int, last bool) (room []byte) {
	f.next, f.urgent, f.openEnd = e.position, !p.Op.IsRequest(), 0
	if p.Op > link.AtomicResponse {
		f.bytes = appendNote(b, noteOf(p))
		return nil
	}
	first := p.Flags&link.First != 0 || p.Op != link.Send && p.Op != link.Write && p.Op != link.ReadResponse
	var extension rdmap.Control
	if e.native {
		b, extension = e.appendPreamble(b, p, first), extensionOf(p)
	}
	if p.Op.IsRequest() {
		f.next.nextSeq, f.next.midRequest = p.Seq+1, !last
	} else {
		f.next.midResponse = !last
	}

	f.openStart = len(b)
	b = f.next.appendHeaders(mpa.Open(b), p, extension, first, last)
	f.openEnd = len(b) + n
	room = b[len(b):f.openEnd:f.openEnd]
	b = b[:f.openStart+mpa.FPDULen(f.openEnd-f.openStart-mpa.LengthLen)]

	if p.Op == link.Write && p.Flags&link.HasImm != 0 && last {
		b = f.next.appendImmediate(b, p, extension&rdmap.WantsAck)
	}
	f.bytes = b
	return room
}

// appendPreamble adds the notes that a native peer needs ahead of the packet.
func (e *encoder) appendPreamble(b []byte, p *link.Packet, first bool) []byte {
	if p.Flags&link.HasAck != 0 {
		b = appendNote(b, rdmap.Note{Kind: rdmap.Ack, Seq: p.Ack})
	}
	switch {
	case !first:
	case p.Op.IsRequest() && (e.midRequest || p.Seq != e.nextSeq):
		b = appendNote(b, rdmap.Note{Kind: rdmap.Resync, Seq: p.Seq})
	case !p.Op.IsRequest() && e.midResponse:
		b = appendNote(b, rdmap.Note{Kind: rdmap.AbandonResponse})
	}
	return b
}

func extensionOf(p *link.Packet) (bits rdmap.Control) {
	if p.Flags&link.WantsAck != 0 && p.Op.IsRequest() {
		bits |= rdmap.WantsAck
	}
	if p.Flags&link.HasImm != 0 && (p.Op == link.Send || p.Op == link.Write) {
		bits |= rdmap.HasImm
	}
	return bits
}

// appendHeaders adds the DDP and RDMAP headers of a request or a response.
func (at *position) appendHeaders(b []byte, p *link.Packet, extension rdmap.Control, first, last bool) []byte {
	h := ddp.Header{Last: last, ULP: uint8(extension)}
	switch p.Op {
	case link.Send:
		if h.MO = p.Offset; p.Flags&link.Invalidates != 0 || extension&rdmap.HasImm != 0 {
			h.STag = p.Imm
		}
		return at.appendDDP(b, &h, sendOpcode(p.Flags), first)
	case link.Write:
		h.STag, h.TO = p.RKey, p.Addr
		return at.appendDDP(b, &h, rdmap.OpWrite, first)
	case link.ReadResponse:
		h.STag, h.TO = p.Tag, p.TagAddr
		return at.appendDDP(b, &h, rdmap.OpReadResponse, first)
	case link.Read:
		m := rdmap.ReadRequest{SinkSTag: p.Tag, SinkTO: p.TagAddr, Size: p.Length, SourceSTag: p.RKey, SourceTO: p.Addr}
		return m.Append(at.appendDDP(b, &h, rdmap.OpReadRequest, first))
	case link.AtomicResponse:
		m := rdmap.AtomicResponse{ID: p.Tag, Original: p.Operand}
		return m.Append(at.appendDDP(b, &h, rdmap.OpAtomicResponse, first))
	}
	m := rdmap.AtomicRequest{Op: rdmap.FetchAdd, ID: p.Tag, STag: p.RKey, TO: p.Addr, Data: p.Operand, Compare: p.Compare}
	if p.Op == link.CompareSwap {
		m.Op = rdmap.CmpSwap
	}
	return m.Plain().Append(at.appendDDP(b, &h, rdmap.OpAtomicRequest, first))
}

// appendDDP completes h with what follows from the opcode, and adds it to b.
func (at *position) appendDDP(b []byte, h *ddp.Header, op rdmap.Opcode, first bool) []byte {
	h.ULP |= uint8(op.Control())
	if h.Tagged = op.Tagged(); !h.Tagged {
		if h.QN = op.Queue(); first {
			at.msn[h.QN]++
		}
		h.MSN = at.msn[h.QN]
	}
	return h.Append(b)
}

func sendOpcode(flags link.Flags) rdmap.Opcode {
	switch flags & (link.Solicited | link.Invalidates) {
	case 0:
		return rdmap.OpSend
	case link.Solicited:
		return rdmap.OpSendSE
	case link.Invalidates:
		return rdmap.OpSendInvalidate
	}
	return rdmap.OpSendSEInvalidate
}

func (at *position) appendImmediate(b []byte, p *link.Packet, extension rdmap.Control) []byte {
	op := rdmap.OpImmediate
	if p.Flags&link.Solicited != 0 {
		op = rdmap.OpImmediateSE
	}
	h := ddp.Header{Last: true, ULP: uint8(extension)}
	return mpa.Seal(rdmap.Immediate(p.Imm).Append(at.appendDDP(mpa.Open(b), &h, op, true)), len(b))
}

// Notes are not numbered.
var noteHeader = ddp.Header{Last: true, ULP: uint8(rdmap.OpNote.Control()), QN: rdmap.NoteQueue}

func appendNote(b []byte, note rdmap.Note) []byte {
	return mpa.Seal(note.Append(noteHeader.Append(mpa.Open(b))), len(b))
}

func noteOf(p *link.Packet) rdmap.Note {
	switch p.Op {
	case link.Ack:
		return rdmap.Note{Kind: rdmap.Ack, Seq: p.Ack}
	case link.AckRequest:
		return rdmap.Note{Kind: rdmap.AckRequest}
	case link.Nak:
		return rdmap.Note{Kind: rdmap.Nak, Seq: p.Seq, Fault: uint8(p.Fault), RNRTimer: p.RNRTimer}
	case link.Ready:
		return rdmap.Note{Kind: rdmap.Ready}
	case link.Disconnect:
		return rdmap.Note{Kind: rdmap.Disconnect, Fault: uint8(p.Fault)}
	}
	panic("iwarp: a connection carries no datagrams")
}
