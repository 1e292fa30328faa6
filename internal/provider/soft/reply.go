package soft

import (
	"github.com/weft-rdma/weft/internal/fifo"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/region"
)

// A reply is a response that a responder owes.
type reply struct {
	op       link.Op
	seq, tag uint32
	rkey     uint32
	length   uint32
	addr     uint64 // for an atomic, its old value
	tagAddr  uint64
}

// takeQuery accepts a Read or an atomic.
func (q *qp) takeQuery(p *link.Packet) link.Fault {
	if q.typ != provider.RC || p.Flags&(link.First|link.Last) != link.First|link.Last || p.Op == link.Read && p.Length > maxMessage {
		return link.Malformed
	}
	if q.replies.Len() >= q.attr.IRD {
		return link.TooManyReads
	}
	if p.Op == link.Read {
		_, window, fault := q.remote(p.RKey, provider.RemoteRead, p.Addr, p.Length)
		if window.unpin(); fault == 0 {
			q.replies.Push(reply{link.ReadResponse, p.Seq, p.Tag, p.RKey, p.Length, p.Addr, p.TagAddr})
		}
		return fault
	}
	if p.Addr%8 != 0 {
		return link.Misaligned
	}
	mem, window, fault := q.remote(p.RKey, provider.RemoteAtomic, p.Addr, 8)
	defer window.unpin()
	if fault == 0 && !region.Aligned(mem) {
		fault = link.Misaligned
	}
	if fault == 0 {
		q.replies.Push(reply{op: link.AtomicResponse, seq: p.Seq, tag: p.Tag, addr: applyAtomic(p.Op, mem, p.Compare, p.Operand)})
	}
	return fault
}

func (q *qp) hasReplies() bool { return q.replies.Len() > 0 || q.nak != 0 || q.readyOwed }

// unfinishedRequest returns the oldest request that has begun to arrive, and that
// the requester would wait for without end.
func (q *qp) unfinishedRequest() (seq uint32, ok bool) {
	switch {
	case q.replies.Len() > 0:
		return q.replies.All()[0].seq, true
	case q.nak != 0:
		return q.nakSeq, true
	}
	return q.expected, q.acked && q.inProgress != 0
}

// condemnAfterReplies lets the requests that came before a bad one succeed.
func (q *qp) condemnAfterReplies(f failure) {
	if q.refusal = new(f); q.replies.Len() == 0 {
		q.enforceRefusal()
	}
}

func (q *qp) enforceRefusal() {
	if q.refusal != nil {
		q.condemn(*q.refusal)
		q.refusal = nil
	}
}

func (q *qp) dropReplies() {
	q.enforceRefusal()
	q.replies, q.replyOffset, q.nak = fifo.Queue[reply]{}, 0, 0
	q.readyOwed, q.starved, q.ackOwed, q.ackDue = false, false, false, false
}

// sendReply sends one packet, and reports whether to go on.
func (q *qp) sendReply() bool {
	switch {
	case q.doom != nil:
		return false
	case q.link == nil:
		q.dropReplies()
		return false
	case q.replies.Len() > 0:
		return q.sendResponse(&q.replies.All()[0])
	case q.nak != 0:
		p := q.control(link.Nak)
		p.Fault, p.Seq, p.RNRTimer = q.nak, q.nakSeq, q.attr.MinRNRTimer
		if !q.sendControl() {
			return false
		}
		q.nak = 0
	default:
		if q.control(link.Ready); !q.sendControl() {
			return false
		}
		q.readyOwed = false
	}
	return true
}

// sendControl sends q.packet, which has no payload.
func (q *qp) sendControl() bool {
	_, ok := q.reserve(q.link, 0)
	if ok {
		q.link.Commit()
	}
	return ok
}

func (q *qp) sendResponse(owed *reply) bool {
	offset := q.replyOffset
	p := q.control(owed.op)
	p.Tag, p.TagAddr, p.Operand, p.Offset = owed.tag, owed.tagAddr+uint64(offset), owed.addr, offset
	if offset > 0 {
		p.Flags = 0
	}
	size := owed.length - offset
	room, ok := q.reserve(q.link, int(size))
	if !ok {
		return false
	}
	if len(room) > 0 {
		// The key is checked for each piece, since it may have been revoked meanwhile.
		mem, window, fault := q.remote(owed.rkey, provider.RemoteRead, owed.addr+uint64(offset), uint32(len(room)))
		if fault != 0 {
			q.condemn(refusal(owed.seq, fault, "the peer's Read was cut short"))
			return false
		}
		q.copyOut(room, mem)
		window.unpin()
	}
	q.link.Commit()
	if q.replyOffset += uint32(len(room)); len(room) == int(size) {
		q.replyOffset = 0
		if q.replies.Pop(); q.replies.Len() == 0 {
			q.enforceRefusal()
		}
	}
	return true
}

// sendAck leaves the acknowledgement due if the link is full.
func (q *qp) sendAck() {
	q.control(link.Ack)
	if q.link == nil || q.sendControl() {
		q.noteAckSent()
	} else {
		q.ackDue = true
	}
}

// ackRides reports whether the next request should carry an acknowledgement. In a ring that costs nothing.
func (q *qp) ackRides() bool {
	return q.acked && q.ackSent != q.expected && (q.ackOwed || q.channel != nil)
}

func (q *qp) noteAckSent() { q.ackSent, q.ackOwed, q.ackDue = q.expected, false, false }
