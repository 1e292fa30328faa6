package soft

import (
	"encoding/binary"
	"fmt"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/provider/link/shm"
)

// A Q_Key with this bit stands for the sender's own.
const controlledQKey = 1 << 31

func (q *qp) addressDatagram(wr *provider.SendWR, w *sendWQE) error {
	ah, ok := wr.AH.(*addressHandle)
	switch {
	case !ok || ah.pd != q.pd:
		return invalid("request %d: a UD send needs an AH of the queue pair's PD", wr.ID)
	case ah.shut.Load():
		return errClosed("address handle")
	case wr.RemoteQPN > mask24 || ah.attr.GID.IsMulticast() != (wr.RemoteQPN == provider.MulticastQPN):
		return invalid("request %d: RemoteQPN is %#x; it has 24 bits, and is MulticastQPN just when the AH is of a group", wr.ID, wr.RemoteQPN)
	}
	if w.seq, w.rkey = wr.RemoteQPN, wr.QKey; wr.QKey&controlledQKey != 0 {
		w.rkey = q.attr.QKey
	}
	q.sq.handles[q.sq.place(q.sq.tail)] = ah
	return nil
}

func (q *qp) sendDatagram(w *sendWQE) bool {
	if w.length > mtu {
		return q.stumble(provider.StatusLocalLength, fmt.Errorf("a UD message is at most the MTU, %d bytes", mtu))
	}
	ah := q.sq.handles[q.sq.place(q.sq.next)]
	l := ah.link
	if l == nil {
		slot, _ := shm.Split(w.seq)
		l = q.channelTo(slot)
	}
	if l != nil && !q.transmitDatagram(l, ah, w) {
		return false
	}
	w.state = done
	q.advance()
	return true
}

// channelTo returns nil if nobody has the slot.
func (q *qp) channelTo(slot int) link.Link {
	if batched, ok := q.batch.(*shm.Channel); ok && slot == q.batchSlot {
		return batched
	}
	q.endBatch() // finding a channel may need the hub's lock, which comes first
	channel := q.device.hub.Route(slot)
	if channel == nil {
		return nil
	}
	q.batchSlot = slot
	return channel
}

func (q *qp) transmitDatagram(l link.Link, ah *addressHandle, w *sendWQE) bool {
	if q.batch != l {
		q.endBatch()
	}
	p := &q.packet
	p.Op, p.Flags, p.Src, p.Dst = link.Datagram, link.First|opcodes[w.op].flags, q.num, w.seq
	if p.RKey, p.Tag, p.Imm = w.rkey, uint32(q.device.self.lid), w.imm; w.flags&provider.Solicited != 0 {
		p.Flags |= link.Solicited
	}
	room, ok := q.reserve(l, provider.GRHLen+int(w.length))
	if !ok {
		q.sendCQ.follow(l.Source())
		return false
	}
	if copy(room, ah.grh[:]); ah.grh[0] != 0 {
		const grhLength, headers = 4, 12 + 8 + 4 // BTH, DETH and ICRC would follow on a wire
		binary.BigEndian.PutUint16(room[grhLength:], uint16(headers+(w.length+3)&^3))
	}
	if err := q.fill(room[provider.GRHLen:], w, 0, false); err != nil {
		return q.stumble(provider.StatusLocalProtection, err)
	}
	l.Commit()
	return true
}

func (q *qp) takeDatagram(r *link.Round, p *link.Packet, payload []byte) {
	state := q.attr.State
	if q.typ != provider.UD || state < provider.StateRTR || state == provider.StateError || p.RKey != q.attr.QKey ||
		len(payload) < provider.GRHLen || len(payload) > provider.GRHLen+mtu || q.cutOff() != 0 || !q.takeReceive() {
		q.counters.Dropped++
		return
	}
	w, list := q.rq.at(q.rq.head)
	if len(payload) > int(w.length) {
		// Anyone can send one, so it must not take the queue pair down.
		q.failReceive(&completionError{provider.StatusLocalLength, fmt.Errorf(
			"%v: receive %d is too short: it holds %d bytes, the first 40 are for the GRH, and QP %#06x sent %d",
			q, w.id, w.length, p.Src, len(payload)-provider.GRHLen)})
		return
	}
	if err := q.scatter(list, 0, payload, q.recvDomain); err != nil {
		q.spoilReceive(p, 0, provider.StatusLocalProtection, fmt.Errorf("receive %d: %w", w.id, err))
		return
	}
	flags := immFlag(p)
	if payload[0] != 0 {
		flags |= provider.WithGRH
	}
	q.placed = uint32(len(payload))
	q.completeReceive(r, p, provider.OpRecv, flags)
}
