package soft

import (
	"fmt"

	"github.com/weft-rdma/weft/internal/fifo"
	"github.com/weft-rdma/weft/internal/inject"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/provider/link/shm"
	"github.com/weft-rdma/weft/internal/region"
)

// responder is the receiving side of a queue pair.
type responder struct {
	rq recvQueue

	expected    uint32  // the number of the request that is under way, or next
	inProgress  link.Op // of a message whose last packet has not come
	placed      uint32  // how much of it has
	discarding  bool    // a message was turned down, and nothing counts until the next one starts
	rejectedOne bool    // and the requester knows, so what follows it needs no Nak
	announced   bool    // EventEstablished

	ackSent uint32
	ackOwed bool // the requester waits for one
	ackDue  bool // and it cannot be put off any longer

	// These go out in this order.
	replies     fifo.Queue[reply]
	replyOffset uint32
	refusal     *failure // fatal
	nak         link.Fault
	nakSeq      uint32
	readyOwed   bool

	starved         bool // the requester has been told that there is no receive
	listedAsStarved bool // with the SRQ
}

func (q *qp) PostRecv(list []provider.RecvWR) (posted int, err error) {
	q.mu.Lock()
	switch {
	case q.attr.State == provider.StateReset:
		err = q.wrongState("a receive", provider.StateInit)
	case q.srq != nil:
		err = invalid("%v takes its receives from an SRQ", q)
	case q.attr.State == provider.StateError:
		for ; posted < len(list) && err == nil; q.flushReceives() {
			if _, err = q.rq.post(list[posted : posted+1]); err == nil {
				posted++
			}
		}
	default:
		if posted, err = q.rq.post(list); q.starved && posted > 0 {
			q.invite()
		}
	}
	q.mu.Unlock()
	return posted, err
}

// invite tells a requester that was turned down that there is a receive now.
func (q *qp) invite() {
	q.starved, q.readyOwed = false, true
	q.pump(nil)
}

// fedBySRQ reports whether the queue pair still wanted a receive.
func (q *qp) fedBySRQ() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	wanted := q.starved && q.link != nil
	if q.listedAsStarved = false; wanted {
		q.invite()
	}
	return wanted
}

// Enter implements [link.Owner].
func (q *qp) Enter() { q.mu.Lock() }

// Leave implements [link.Owner].
func (q *qp) Leave(r *link.Round) {
	// A program with two CQs tends to wait for its Send, and then for the answer. In a ring, an
	// acknowledgement that comes ahead saves a quarter of that time between cores that share a
	// cache, and costs a twentieth between others.
	if q.ackOwed && !q.ackDue && (q.channel != nil && q.sendCQ != q.recvCQ || !r.Defer(q)) {
		q.ackDue = true
	}
	if q.sq.next != q.sq.tail || q.ackDue || q.hasReplies() || q.doom != nil {
		q.pump(r)
	} else if q.sq.head != q.sq.tail || q.notifyDrained {
		q.retire(r)
	}
	q.mu.Unlock()
}

// Acknowledge implements [link.Owner].
func (q *qp) Acknowledge() {
	q.mu.Lock()
	if q.ackOwed {
		q.sendAck()
		q.endBatch()
	}
	q.mu.Unlock()
}

// flush sends what the queue pair and its link are holding back for a caller.
func (q *qp) flush() {
	q.Acknowledge()
	if input := q.currentInput(); input != nil {
		input.Release()
	}
}

func (q *qp) Progress() {
	if input := q.currentInput(); input != nil {
		input.Visit()
	}
}

func (q *qp) currentInput() *link.Source {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.input
}

// Receive implements [link.Owner].
func (q *qp) Receive(r *link.Round, from link.Link, p *link.Packet, payload []byte) {
	if q.doom != nil {
		q.pump(r)
	}
	switch {
	case p.Op == link.Datagram:
		q.takeDatagram(r, p, payload)
	case from != q.link || q.channel != nil && (p.Src != q.attr.DestQPN || (p.Flags&link.Unreliable != 0) != (q.typ == provider.UC) && p.Op.IsRequest()):
		q.turnAway(from, p)
	case p.Op.IsRequest():
		if p.Flags&link.HasAck != 0 {
			q.acknowledged(p.Ack)
			q.complete(r)
		}
		q.takeRequest(r, p, payload)
	default:
		q.takeOther(r, p, payload)
	}
}

func (q *qp) turnAway(from link.Link, p *link.Packet) {
	if channel, shared := from.(*shm.Channel); shared {
		fault := link.NotReady
		if q.destroyed || q.attr.State == provider.StateError {
			fault = q.gone()
		}
		channel.TurnAway(p, fault)
	}
}

func (q *qp) takeOther(r *link.Round, p *link.Packet, payload []byte) {
	switch p.Op {
	case link.ReadResponse, link.AtomicResponse:
		q.takeResponse(p, payload)
	case link.Ack:
		q.acknowledged(p.Ack)
		q.complete(r) // ahead of the peer's answer, as on an adapter: ib_send_lat -e counts on that
	case link.AckRequest:
		q.ackOwed, q.ackDue = q.acked, q.acked
	case link.Nak:
		q.takeNak(r, p)
	case link.Ready:
		q.takeReady()
	case link.Disconnect:
		// A channel outlives connections, so this may be meant for an earlier one.
		if q.conn != nil && (q.channel == nil || p.Seq == q.attr.RecvPSN) {
			q.complete(r)
			q.disconnected(p.Fault)
		} else if q.channel == nil && p.Fault == link.InjectedFailure {
			q.lose(&link.Break{Status: p.Fault.Status(), Cause: p.Fault.Err().Error(), Kind: inject.ErrInjected})
		}
	}
}

func (q *qp) takeRequest(r *link.Round, p *link.Packet, payload []byte) {
	switch {
	case p.Flags&link.First != 0:
		if q.refusal != nil || !q.begin(p) {
			return
		}
	case q.discarding:
		return
	case p.Op != q.inProgress || p.Offset != q.placed:
		q.decline(p, link.Malformed)
		return
	}
	var fault link.Fault
	if q.faults != nil {
		fault = q.obstacle(p)
	}
	switch {
	case fault != 0:
	case uint64(q.placed)+uint64(len(payload)) > maxMessage:
		fault = link.Malformed
	case p.Op == link.Send:
		fault = q.takeSend(r, p, payload)
	case p.Op == link.Write:
		fault = q.takeWrite(r, p, payload)
	default:
		r.OneSided, r.Load, fault = true, r.Load+link.HeavyLoad, q.takeQuery(p)
	}
	switch {
	case fault != 0:
		q.decline(p, fault)
	case p.Flags&link.Last != 0:
		q.expected, q.inProgress = q.expected+1, 0
		if p.Flags&link.WantsAck != 0 {
			q.ackOwed = q.acked
		}
	}
}

// begin reports whether to take the message that p starts.
func (q *qp) begin(p *link.Packet) bool {
	if p.Seq != q.expected && (p.Seq^q.expected)&mask24 == 0 { // above the PSN, the requester counts its connections
		q.expected, q.ackSent = p.Seq, p.Seq
	}
	if p.Seq != q.expected && q.acked {
		if !q.discarding || !q.rejectedOne {
			q.nak, q.nakSeq, q.discarding = link.OutOfSequence, p.Seq, true
		}
		return false
	}
	q.inProgress, q.placed, q.discarding, q.rejectedOne = p.Op, 0, false, false
	if q.attr.State == provider.StateRTR && !q.announced {
		q.announced = true
		q.device.events.raise(provider.EventEstablished, q.owner, nil)
	}
	return true
}

// takeReceive reports whether a receive is at the head of the queue pair's own queue.
func (q *qp) takeReceive() bool {
	return q.rq.head != q.rq.tail || q.srq != nil && q.srq.lend(q, q.acked)
}

func (q *qp) takeSend(r *link.Round, p *link.Packet, payload []byte) link.Fault {
	if !q.takeReceive() {
		return link.NoReceive
	}
	w, list := q.rq.at(q.rq.head)
	if int(q.placed)+len(payload) > int(w.length) {
		cause := fmt.Errorf("receive %d is too short: it holds %d bytes, and the message has at least %d", w.id, w.length, int(q.placed)+len(payload))
		return q.spoilReceive(p, link.TooLong, provider.StatusLocalLength, cause)
	}
	if err := q.scatter(list, q.placed, payload, q.recvDomain); err != nil {
		return q.spoilReceive(p, link.ResponderFault, provider.StatusLocalProtection, fmt.Errorf("receive %d: %w", w.id, err))
	}
	q.placed += uint32(len(payload))
	if p.Flags&link.Last == 0 {
		return 0
	}
	flags := immFlag(p)
	if p.Flags&link.Invalidates != 0 {
		if flags = provider.WithInvalidate; q.invalidate(p.Imm, true) != nil {
			return link.CannotInvalidate
		}
	}
	q.completeReceive(r, p, provider.OpRecv, flags)
	return 0
}

func immFlag(p *link.Packet) provider.WCFlags {
	if p.Flags&link.HasImm != 0 {
		return provider.WithImm
	}
	return 0
}

// spoilReceive fails the queue pair, and blames the receive that it was filling.
func (q *qp) spoilReceive(p *link.Packet, fault link.Fault, status provider.Status, cause error) link.Fault {
	f := failure{cause: cause, recvStatus: status}
	if q.typ == provider.RC {
		f.nak = link.Packet{Op: link.Nak, Fault: fault, Seq: p.Seq}
	}
	q.condemnAfterReplies(f)
	return fault
}

// completeReceive completes the oldest receive, which has taken q.placed bytes.
func (q *qp) completeReceive(r *link.Round, p *link.Packet, op provider.Opcode, flags provider.WCFlags) {
	w, _ := q.rq.at(q.rq.head)
	q.rq.head++
	q.counters.Receives++
	q.counters.BytesReceived += uint64(q.placed)
	var queued provider.WC
	out := slot(r, q.recvCQ)
	wc := out
	if out == nil {
		wc = &queued
	}
	q.succeed(wc, w.id, op, q.placed)
	if wc.Flags = flags; flags&(provider.WithImm|provider.WithInvalidate) != 0 {
		wc.Imm = p.Imm
	}
	if p.Op == link.Datagram {
		wc.SrcQPN, wc.SrcLID = p.Src, uint16(p.Tag)
	}
	if out == nil {
		q.push(q.recvCQ, &queued, p.Flags&link.Solicited != 0)
	}
}

func (q *qp) takeWrite(r *link.Round, p *link.Packet, payload []byte) link.Fault {
	if int(p.Length) < len(payload) {
		return link.Malformed
	}
	mem, window, fault := q.remote(p.RKey, provider.RemoteWrite, p.Addr, p.Length)
	if fault != 0 {
		return fault
	}
	region.Place(mem, payload)
	window.unpin()
	q.placed += uint32(len(payload))
	if p.Flags&(link.Last|link.HasImm) != link.Last|link.HasImm {
		r.OneSided = r.OneSided || p.Flags&link.HasImm == 0
		return 0
	}
	if !q.takeReceive() {
		return link.NoReceive
	}
	q.completeReceive(r, p, provider.OpRecvWriteImm, provider.WithImm)
	return 0
}

// decline turns down the request that p is part of.
func (q *qp) decline(p *link.Packet, fault link.Fault) {
	q.discarding, q.rejectedOne, q.inProgress = true, true, 0
	switch {
	case q.doom != nil || q.refusal != nil:
	case q.typ == provider.UC:
		q.counters.Dropped++
	case fault == link.NoReceive && q.acked, fault == link.InjectedRNR:
		q.nak, q.nakSeq, q.starved, q.readyOwed = fault, p.Seq, fault == link.NoReceive, false
		q.counters.RNRNaksSent++
	case fault == link.InjectedPortDown, fault == link.InjectedDeath:
		q.nak, q.nakSeq = fault, p.Seq // links lose nothing, so the requester needs this in place of silence
	default:
		q.condemnAfterReplies(refusal(p.Seq, fault, describeRequest(p)+" was refused"))
	}
}

// refusal is the failure of a queue pair over what the peer has asked of it.
func refusal(seq uint32, fault link.Fault, what string) failure {
	event := provider.EventQPRequestError
	if fault.Status() == provider.StatusRemoteAccess {
		event = provider.EventQPAccessError
	}
	return failure{cause: fmt.Errorf("%s: %v", what, fault), event: event, nak: link.Packet{Op: link.Nak, Fault: fault, Seq: seq}}
}

func describeRequest(p *link.Packet) string {
	switch p.Op {
	case link.Send:
		return "the peer's Send"
	case link.Write:
		return fmt.Sprintf("the peer's Write of %d bytes at %#x with rkey %#x", p.Length, p.Addr, p.RKey)
	case link.Read:
		return fmt.Sprintf("the peer's Read of %d bytes at %#x with rkey %#x", p.Length, p.Addr, p.RKey)
	}
	return fmt.Sprintf("the peer's atomic at %#x with rkey %#x", p.Addr, p.RKey)
}
