package iwarp

import (
	"errors"

	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/wire/ddp"
	"github.com/weft-rdma/weft/internal/wire/mpa"
	"github.com/weft-rdma/weft/internal/wire/rdmap"
)

// An action is what to do with a decoded packet.
type action uint8

const (
	pass   action = iota // to the owner
	drop                 // it concerned only the link
	answer               // send it to the peer
)

// A decoder checks segments, and turns them into packets.
type decoder struct {
	position
	native bool
	signal mpa.Signals // what the first segment may be

	// Of the request that was begun last.
	offset    uint32
	opcode    rdmap.Opcode
	awaitsImm bool // a Write is complete but for its Immediate Data
	nextAddr  uint64
	rkey      uint32

	header  ddp.Header
	packet  link.Packet
	culprit rdmap.Culprit // the last segment from a peer that is not native, if it was part of a request
}

// culpritOf returns what is known of the request with that number.
func (d *decoder) culpritOf(seq uint32) *rdmap.Culprit {
	if seq != d.nextSeq-1 {
		return &rdmap.Culprit{}
	}
	return &d.culprit
}

// decode fills in d.packet. The payload aliases the segment.
func (d *decoder) decode(segment []byte) (payload []byte, act action, end *ending) {
	h := &d.header
	payload, err := h.Parse(segment)
	if err != nil {
		return nil, drop, badHeader(h, err)
	}
	control := rdmap.Control(h.ULP)
	op := control.Opcode()
	switch {
	case !control.VersionOK():
		return nil, drop, breach(rdmap.BadVersion, "the RDMAP version is not 1")
	case !op.IsStandard() && (op != rdmap.OpNote || !d.native):
		return nil, drop, breach(rdmap.UnexpectedOpcode, "opcode %d is unknown", op)
	case h.Tagged != op.Tagged():
		return nil, drop, breach(rdmap.UnexpectedOpcode, "opcode %d came in the wrong kind of segment", op)
	case op == rdmap.OpTerminate:
		return nil, drop, terminated(payload)
	case !h.Tagged && h.QN != op.Queue():
		return nil, drop, breach(rdmap.InvalidQueue, "opcode %d came on queue %d, not %d", op, h.QN, op.Queue())
	case op == rdmap.OpNote:
		act, end = d.decodeNote(payload)
		return nil, act, end
	case op == rdmap.OpReadResponse || op == rdmap.OpAtomicResponse:
		d.signal = 0
		d.culprit.Set(nil)
		payload, end = d.decodeResponse(op, payload)
		return payload, pass, end
	}
	if !d.native {
		control = op.Control() // a standard receiver ignores the reserved bits
		d.culprit.Set(segment)
	}
	if payload, end = d.decodeRequest(control, payload); end == nil && d.signal != 0 {
		act = d.takeSignal(payload)
	}
	return payload, act, end
}

func badHeader(h *ddp.Header, err error) *ending {
	switch {
	case !errors.Is(err, ddp.ErrVersion):
		return breach(rdmap.Unspecified, "%v", err)
	case h.Tagged:
		return breach(rdmap.TaggedBadVersion, "%v", err)
	}
	return breach(rdmap.UntaggedBadVersion, "%v", err)
}

// checkPlace checks that an untagged segment is the next of its queue, and lies at that offset.
func (d *decoder) checkPlace(first bool, offset uint32) *ending {
	h := &d.header
	msn := &d.msn[h.QN]
	if first {
		*msn++
	}
	switch {
	case h.MSN != *msn:
		return breach(rdmap.InvalidMSN, "message %d came on queue %d in place of message %d", h.MSN, h.QN, *msn)
	case h.MO != offset:
		return breach(rdmap.InvalidOffset, "a segment has offset %d in place of %d", h.MO, offset)
	}
	return nil
}

// checkWhole checks a message of a fixed size, given the error from parsing it.
func (d *decoder) checkWhole(err error) *ending {
	if end := d.checkPlace(true, 0); end != nil {
		return end
	}
	if err != nil || !d.header.Last {
		return breach(rdmap.Unspecified, "a message with opcode %d has the wrong length", rdmap.Control(d.header.ULP).Opcode())
	}
	return nil
}

func (d *decoder) decodeRequest(control rdmap.Control, payload []byte) ([]byte, *ending) {
	h, p, op := &d.header, &d.packet, control.Opcode()
	first, last := !d.midRequest, h.Last
	immediate := op == rdmap.OpImmediate || op == rdmap.OpImmediateSE
	switch {
	case first:
		d.nextSeq++
		d.offset, d.opcode, d.rkey, d.nextAddr = 0, op, 0, 0
	case d.awaitsImm && !immediate, !d.awaitsImm && op != d.opcode:
		return nil, breach(rdmap.UnexpectedOpcode, "opcode %d interrupted a message with opcode %d", op, d.opcode)
	}
	*p = link.Packet{Seq: d.nextSeq - 1, Offset: d.offset, Flags: opcodeFlags[op]}
	if control&rdmap.WantsAck != 0 {
		p.Flags |= link.WantsAck
	}
	hasImm := control&rdmap.HasImm != 0

	var end *ending
	switch op {
	case rdmap.OpWrite:
		p.Op, p.RKey, p.Addr, p.Length = link.Write, h.STag, h.TO, uint32(len(payload))
		d.rkey, d.nextAddr = h.STag, h.TO+uint64(len(payload))
		if hasImm {
			p.Flags |= link.HasImm
			d.awaitsImm, last = last, false
		}
	case rdmap.OpReadRequest, rdmap.OpAtomicRequest, rdmap.OpImmediate, rdmap.OpImmediateSE:
		payload, end = nil, d.decodeFixedRequest(op, payload)
	default:
		if hasImm && p.Flags&link.Invalidates == 0 {
			p.Flags |= link.HasImm
		}
		p.Op, p.Imm, end = link.Send, h.STag, d.checkPlace(first, d.offset)
	}
	p.Flags |= placeFlags(first, last)
	d.offset += uint32(len(payload))
	d.midRequest = !last
	return payload, end
}

var opcodeFlags = [16]link.Flags{
	rdmap.OpSendSE:           link.Solicited,
	rdmap.OpSendInvalidate:   link.Invalidates,
	rdmap.OpSendSEInvalidate: link.Solicited | link.Invalidates,
	rdmap.OpImmediate:        link.HasImm,
	rdmap.OpImmediateSE:      link.HasImm | link.Solicited,
}

func placeFlags(first, last bool) (flags link.Flags) {
	if first {
		flags |= link.First
	}
	if last {
		flags |= link.Last
	}
	return flags
}

func (d *decoder) decodeFixedRequest(op rdmap.Opcode, message []byte) *ending {
	p := &d.packet
	switch op {
	case rdmap.OpReadRequest:
		m, err := rdmap.ParseReadRequest(message)
		p.Op, p.RKey, p.Addr, p.Length, p.Tag, p.TagAddr = link.Read, m.SourceSTag, m.SourceTO, m.Size, m.SinkSTag, m.SinkTO
		return d.checkWhole(err)
	case rdmap.OpAtomicRequest:
		m, err := rdmap.ParseAtomicRequest(message)
		if end := d.checkWhole(err); end != nil {
			return end
		}
		if !m.IsPlain() {
			return breach(rdmap.UnexpectedOpcode, "atomic operation %d is unknown, or has masks, which are not supported", m.Op)
		}
		if p.Op, p.RKey, p.Addr, p.Tag, p.Operand = link.FetchAdd, m.STag, m.TO, m.ID, m.Data; m.Op == rdmap.CmpSwap {
			p.Op, p.Compare = link.CompareSwap, m.Compare
		}
		return nil
	}
	imm, err := rdmap.ParseImmediate(message)
	p.Op, p.RKey, p.Addr, p.Imm, d.awaitsImm = link.Write, d.rkey, d.nextAddr, uint32(imm), false
	return d.checkWhole(err)
}

// takeSignal keeps the first request from the owner, if it is the ready signal that was agreed on.
func (d *decoder) takeSignal(payload []byte) action {
	p, signal := &d.packet, d.signal
	if d.signal = 0; p.Flags != link.First|link.Last || len(payload) > 0 || p.Length > 0 {
		return pass
	}
	switch {
	case signal == mpa.ByWrite && p.Op == link.Write, signal == mpa.BySend && p.Op == link.Send:
		d.nextSeq = 0
		return drop
	case signal == mpa.ByRead && p.Op == link.Read:
		d.nextSeq, p.Op = 0, link.ReadResponse
		return answer
	}
	return pass
}

func (d *decoder) decodeResponse(op rdmap.Opcode, payload []byte) ([]byte, *ending) {
	h := &d.header
	if op == rdmap.OpReadResponse {
		d.packet = link.Packet{Op: link.ReadResponse, Flags: placeFlags(!d.midResponse, h.Last), Tag: h.STag, TagAddr: h.TO}
		d.midResponse = !h.Last
		return payload, nil
	}
	m, err := rdmap.ParseAtomicResponse(payload)
	d.packet = link.Packet{Op: link.AtomicResponse, Flags: link.First | link.Last, Tag: m.ID, Operand: m.Original}
	return nil, d.checkWhole(err)
}

func (d *decoder) decodeNote(message []byte) (action, *ending) {
	note, err := rdmap.ParseNote(message)
	if err != nil {
		return drop, breach(rdmap.Unspecified, "%v", err)
	}
	p := &d.packet
	*p = link.Packet{Flags: link.First | link.Last}
	switch note.Kind {
	case rdmap.Ack:
		p.Op, p.Ack = link.Ack, note.Seq
	case rdmap.AckRequest:
		p.Op = link.AckRequest
	case rdmap.Nak:
		p.Op, p.Seq, p.Fault, p.RNRTimer = link.Nak, note.Seq, link.Fault(note.Fault), note.RNRTimer
	case rdmap.Ready:
		p.Op = link.Ready
	case rdmap.Disconnect:
		p.Op, p.Fault = link.Disconnect, link.Fault(note.Fault)
	case rdmap.Resync:
		d.nextSeq, d.midRequest, d.awaitsImm = note.Seq, false, false
		return drop, nil
	case rdmap.AbandonResponse:
		d.midResponse = false
		return drop, nil
	default:
		return drop, breach(rdmap.UnexpectedOpcode, "a control message of kind %d is unknown or out of place", note.Kind)
	}
	return pass, nil
}
