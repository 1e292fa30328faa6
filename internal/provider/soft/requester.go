package soft

import (
	"encoding/binary"
	"errors"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
)

// opcodes says how each kind of request is done.
var opcodes = [...]struct {
	packet   link.Op // 0 for a request that stays at home
	flags    link.Flags
	need     provider.Access // at the peer, for a one-sided request
	answered bool            // it completes by a response, which takes one of the ORD
	direct   bool            // it needs nothing of the peer but its memory
	lastType provider.QPType // of those that have it, in the order RC, UC, UD
}{
	provider.OpSend:            {packet: link.Send, lastType: provider.UD},
	provider.OpSendImm:         {packet: link.Send, flags: link.HasImm, lastType: provider.UD},
	provider.OpSendInvalidate:  {packet: link.Send, flags: link.Invalidates, lastType: provider.UC},
	provider.OpWrite:           {packet: link.Write, need: provider.RemoteWrite, direct: true, lastType: provider.UC},
	provider.OpWriteImm:        {packet: link.Write, flags: link.HasImm, need: provider.RemoteWrite, lastType: provider.UC},
	provider.OpRead:            {packet: link.Read, need: provider.RemoteRead, answered: true, direct: true},
	provider.OpFetchAdd:        {packet: link.FetchAdd, need: provider.RemoteAtomic, answered: true, direct: true},
	provider.OpCompareSwap:     {packet: link.CompareSwap, need: provider.RemoteAtomic, answered: true, direct: true},
	provider.OpAtomicWrite:     {packet: link.Write, need: provider.RemoteWrite}, // not direct: a copy by the kernel may tear
	provider.OpLocalInvalidate: {lastType: provider.UC},
	provider.OpBind:            {lastType: provider.UC},
}

// requester is the sending side of a queue pair.
type requester struct {
	sq sendQueue

	nextSeq  uint32 // of the next request to start
	ackedSeq uint32 // those before this have been carried out
	askedSeq uint32 // an acknowledgement of those before this has been asked for

	mustSolicit bool // a completion waits for earlier requests, which may not have asked

	reads      int    // requests that await a response
	oldestRead uint32 // no such request is before this place in the queue
	readOffset uint32 // how much of its response has come

	detours int // one-sided requests in a row that could have gone directly
	kernel  kernelCopies

	// The request at next has failed here, and says so once those before it are complete.
	faultStatus provider.Status // StatusFlushed for an injected error of the whole queue pair
	fault       error

	retrier
	doom          *failure
	flushErr      *completionError
	notifyDrained bool
}

func before(a, b uint32) bool { return int32(a-b) < 0 }

// sendRequest sends the next packet, or does the next request, and reports whether to go on.
func (q *qp) sendRequest() bool {
	sq := &q.sq
	if sq.next == sq.tail || q.paused || q.fault != nil || q.doom != nil {
		return false
	}
	w := sq.at(sq.next)
	if sq.offset > 0 {
		return q.transmit(w)
	}
	info := &opcodes[w.op]
	switch {
	case q.attr.State != provider.StateRTS && sq.next == sq.started:
		return false
	case w.state == done: // before a Nak
		q.mustSolicit = true
		q.advance()
		return true
	case q.reads > 0 && (w.flags&provider.Fence != 0 || info.answered && q.reads >= q.attr.ORD):
		return false
	case q.faultTakes(w):
		return w.state == done
	case q.typ == provider.UD:
		return q.sendDatagram(w)
	case info.packet == 0:
		return q.doAtHome(w)
	case q.link == nil:
		return q.stallWithoutLink()
	case q.window > 0 && q.nextSeq-q.ackedSeq >= q.window:
		return false
	case info.direct && q.channel != nil:
		if outcome := q.tryDirect(w); outcome != takeLink {
			return outcome == copied
		}
	}
	return q.transmit(w)
}

// advance moves past the request at next.
func (q *qp) advance() {
	sq := &q.sq
	if sq.offset, sq.next = 0, sq.next+1; before(sq.started, sq.next) {
		sq.started = sq.next
	}
}

// stumble fails the request at next, once those before it are complete.
func (q *qp) stumble(status provider.Status, cause error) bool {
	q.faultStatus, q.fault = status, cause
	return false
}

func (q *qp) doAtHome(w *sendWQE) bool {
	var err error
	if w.op != provider.OpBind {
		err = q.invalidate(w.rkey, false)
	} else if err = q.sq.bindings.All()[0].apply(q); err == nil {
		q.sq.bindings.Pop()
	}
	if err != nil {
		return q.stumble(provider.StatusBindError, err)
	}
	w.state, q.mustSolicit = done, q.mustSolicit || w.flags&provider.Unsignalled == 0
	q.advance()
	return true
}

func (q *qp) stallWithoutLink() bool {
	switch {
	case q.lost == nil:
		q.awaitConnection()
		return false
	case q.typ == provider.RC:
		q.failAfterGrace(q.lost.Status, q.lost.Err())
		return false
	}
	q.sq.at(q.sq.next).state = done // nobody tells a UC sender
	q.advance()
	return true
}

func (q *qp) packetFlags(w *sendWQE) link.Flags {
	info := &opcodes[w.op]
	flags := info.flags
	if w.flags&provider.Solicited != 0 {
		flags |= link.Solicited
	}
	// A later request may be waiting for this one: after a Nak, or to go directly.
	awaited := w.flags&provider.Unsignalled == 0 || q.window > 0 || info.direct && q.channel != nil
	switch {
	case q.typ == provider.UC:
		flags |= link.Unreliable
	case q.acked && !info.answered && awaited:
		flags |= link.WantsAck
	}
	if q.ackRides() {
		flags |= link.HasAck
	}
	return flags
}

// transmit sends the next packet of w.
func (q *qp) transmit(w *sendWQE) bool {
	sq, p, info := &q.sq, &q.packet, &opcodes[w.op]
	offset, size := sq.offset, w.length-sq.offset
	flags := q.packetFlags(w)
	if offset == 0 {
		flags, w.seq = flags|link.First, q.nextSeq
	}
	p.Op, p.Flags, p.Src, p.Dst, p.Seq, p.Ack = info.packet, flags, q.num, q.attr.DestQPN, w.seq, q.expected
	p.Offset, p.Imm = offset, w.imm
	if info.need != 0 {
		p.RKey, p.Addr, p.Length = w.rkey, w.addr+uint64(offset), size
	}
	if info.answered {
		if err := q.check(sq.buffers(sq.next), provider.LocalWrite, q.domain); err != nil {
			return q.stumble(provider.StatusLocalProtection, err)
		}
		p.Tag, p.TagAddr, p.Compare, p.Operand, size = w.seq, 0, w.compare, w.operand, 0
	}
	room, ok := q.reserve(q.link, int(size))
	if !ok {
		return false
	}
	if err := q.fill(room, w, offset, len(room) < int(size)); err != nil {
		return q.stumble(provider.StatusLocalProtection, err)
	}
	q.link.Commit()

	if flags&link.HasAck != 0 {
		q.noteAckSent()
	}
	if offset == 0 {
		w.state = sent
		q.nextSeq++
	}
	if len(room) < int(size) {
		if sq.offset += uint32(len(room)); sq.started == sq.next {
			sq.started++
		}
		return true
	}
	switch {
	case info.answered:
		q.reads++
		q.askedSeq = q.nextSeq
	case !q.acked:
		w.state = done
	case flags&link.WantsAck != 0:
		q.askedSeq = q.nextSeq
	}
	q.advance()
	return true
}

// fill copies the part of the request at next that starts at offset. The peer is
// spared the start of a message that cannot be finished.
func (q *qp) fill(room []byte, w *sendWQE, offset uint32, more bool) error {
	if w.flags&provider.Inline != 0 {
		copy(room, q.sq.inlineData(q.sq.next)[offset:])
		return nil
	}
	list := q.sq.buffers(q.sq.next)
	if offset == 0 && more {
		if err := q.check(list, 0, q.domain); err != nil {
			return err
		}
	}
	return q.gather(room, list, offset)
}

// solicit makes sure that all that has been sent will be acknowledged. If the link is full, pump tries again.
func (q *qp) solicit() {
	if q.mustSolicit = q.link != nil && q.acked && q.ackedSeq != q.nextSeq && q.askedSeq != q.nextSeq; !q.mustSolicit {
		return
	}
	if q.control(link.AckRequest); q.sendControl() {
		q.askedSeq, q.mustSolicit = q.nextSeq, false
	}
}

// acknowledged takes note that the peer has carried out the requests before seq.
func (q *qp) acknowledged(seq uint32) {
	if before(q.ackedSeq, seq) && !before(q.nextSeq, seq) {
		q.ackedSeq = seq
		if q.window > 0 {
			q.retrySucceeded()
		}
	}
}

// complete gives completions to the oldest requests, for as long as they are done.
func (q *qp) complete(r *link.Round) {
	sq := &q.sq
	for ; sq.head != sq.next; sq.head++ {
		w := sq.at(sq.head)
		if w.state != done && (opcodes[w.op].answered || !before(w.seq, q.ackedSeq)) {
			return
		}
		if w.flags&provider.Unsignalled != 0 {
			continue
		}
		if out := slot(r, q.sendCQ); out != nil {
			q.succeed(out, w.id, w.op, w.length)
			sq.freed = sq.head + 1
		} else {
			var wc provider.WC
			q.succeed(&wc, w.id, w.op, w.length)
			w.position = q.push(q.sendCQ, &wc, false)
		}
	}
}

// retire is complete, and then whatever was waiting for that. No batch may be open.
func (q *qp) retire(r *link.Round) {
	q.complete(r)
	if q.doom != nil || q.fault != nil || q.attr.State == provider.StateSQD {
		q.settle()
	}
}

func (q *qp) settle() {
	switch {
	case q.doom != nil:
		q.fail(*q.doom)
	case q.fault != nil && q.sq.head == q.sq.next:
		status, cause := q.faultStatus, q.fault
		if q.fault = nil; status == provider.StatusFlushed {
			q.failByInjection(cause)
		} else {
			q.failRequest(q.sq.head, status, cause)
		}
	default:
		q.solicit()
		q.endBatch()
		q.checkDrained()
	}
}

// takeResponse places part of the answer to the oldest Read or atomic.
func (q *qp) takeResponse(p *link.Packet, payload []byte) {
	sq := &q.sq
	if q.reads == 0 {
		q.condemn(failure{cause: errors.New("the peer answered a request that was never made"), event: provider.EventQPFatal, nak: link.Packet{Op: link.Nak, Fault: link.Malformed}})
		return
	}
	if q.oldestRead-sq.head > sq.next-sq.head {
		q.oldestRead = sq.head
	}
	w := sq.at(q.oldestRead)
	for ; w.state != sent || !opcodes[w.op].answered; w = sq.at(q.oldestRead) {
		q.oldestRead++
	}
	var old [8]byte
	if p.Op == link.AtomicResponse {
		binary.NativeEndian.PutUint64(old[:], p.Operand)
		payload, p.TagAddr, p.Flags = old[:], 0, link.Last
	}
	left, last := int(w.length-q.readOffset), p.Flags&link.Last != 0
	status, err := provider.StatusBadResponse, errBadResponse
	if (p.Op == link.ReadResponse) == (w.op == provider.OpRead) && p.Tag == w.seq &&
		p.TagAddr == uint64(q.readOffset) && len(payload) <= left && (!last || len(payload) == left) {
		status, err = provider.StatusLocalProtection, q.scatter(sq.buffers(q.oldestRead), q.readOffset, payload, q.domain)
	}
	if err != nil {
		q.condemn(failure{cause: describe(w, err), sendStatus: status, sendAt: q.oldestRead})
		return
	}
	if q.readOffset += uint32(len(payload)); last {
		w.state, q.readOffset = done, 0
		q.reads--
		q.acknowledged(w.seq + 1)
	}
}

var errBadResponse = errors.New("the peer's response does not fit it")
