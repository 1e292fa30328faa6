package soft

import (
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/provider/link/shm"
	"github.com/weft-rdma/weft/internal/region"
	"github.com/weft-rdma/weft/internal/spin"
)

// This file has short cuts for the requests whose whole cost is in this package:
// small Sends, and mapped Writes and Reads, of one buffer, on RC between Weft peers.
// Each takes under half the instructions of the general path, and leaves whatever is
// unusual or wrong untouched, for that path.

// A knownRegion is the last region that a queue pair has found fit for some use.
// Deregister clears it.
type knownRegion struct {
	key uint32
	mem []byte
}

// slice returns nil unless the region holds those bytes.
func (k *knownRegion) slice(key uint32, address uintptr, length int) []byte {
	offset := int(address - region.Address(k.mem))
	if key != k.key || offset < 0 || offset > len(k.mem)-length {
		return nil
	}
	return k.mem[offset : offset+length]
}

// learn is slice, after a look at the table.
func (q *qp) learn(k *knownRegion, s sge, need provider.Access, domain uint16) []byte {
	mem, denial := q.local(&s, need, domain)
	if r := q.regions.Find(s.lkey); denial == region.Allowed && r != nil && r.Key == s.lkey {
		*k = knownRegion{s.lkey, r.Mem}
	}
	return mem
}

// clearRoad reports whether a request that is posted now would start at once.
func (q *qp) clearRoad() bool {
	return q.attr.State == provider.StateRTS && q.express && q.link != nil &&
		q.sq.next == q.sq.tail && q.window == 0 && q.replyOffset == 0
}

// simpleSource returns the one buffer of a request, or nil if it has another number, or a fence.
func (q *qp) simpleSource(wr *provider.SendWR) []byte {
	if len(wr.SGL) != 1 || wr.Flags&provider.Fence != 0 || q.sq.tail-q.sq.freed == q.sq.size && !q.hasRoom() {
		return nil
	}
	s := &wr.SGL[0]
	switch address := region.Address(s.Buf); {
	case len(s.Buf) == 0 || len(s.Buf) > maxMessage:
		return nil
	case wr.Flags&provider.Inline != 0:
		if len(s.Buf) > int(q.sq.maxInline) {
			return nil
		}
	case q.source.slice(s.LKey, address, len(s.Buf)) == nil:
		return q.learn(&q.source, sge{address, uint32(len(s.Buf)), s.LKey}, 0, q.domain)
	}
	return s.Buf
}

// postSends posts and sends the first requests of the list, and returns their number.
func (q *qp) postSends(list []provider.SendWR) (posted int) {
	sq, c := &q.sq, q.channel
	h := shm.SendHeader{Path: shm.NewPath(q.num, q.attr.DestQPN), Ack: q.expected}
	acks := q.ackRides()
	if acks {
		h.Flags = link.HasAck
	}
	if q.link.Begin(); len(list) > 1 && c != nil {
		c.Withhold()
	}
	for ; posted < len(list); posted++ {
		wr := &list[posted]
		buf := q.simpleSource(wr)
		if buf == nil || len(buf) > shm.MaxSmallSend || wr.Op != provider.OpSend || wr.Flags&provider.Solicited != 0 {
			break
		}
		signalled := wr.Flags&provider.Unsignalled == 0
		if h.Seq = q.nextSeq; signalled {
			h.Flags |= link.WantsAck
		}
		if c != nil && !c.PutSend(h, buf, posted == len(list)-1) || c == nil && !q.putSend(h, buf) {
			break
		}
		// The rest is done while the message travels.
		if h.Flags, q.nextSeq = 0, h.Seq+1; signalled {
			q.askedSeq = q.nextSeq
		}
		i := sq.place(sq.tail)
		w := &sq.wqes[i]
		w.id, w.op, w.flags, w.state, w.seq, w.length, w.sges = wr.ID, provider.OpSend, wr.Flags, sent, h.Seq, uint32(len(buf)), 1
		if wr.Flags&provider.Inline != 0 {
			region.Copy(sq.inline[i*sq.maxInline:], buf)
		} else {
			sq.sges[i*sq.maxSGE] = sge{region.Address(buf), w.length, wr.SGL[0].LKey}
		}
		q.counters.BytesPosted += uint64(len(buf))
		sq.tail++
	}
	if c != nil && posted > 0 {
		spin.StoreRelease(&q.guess.record, uint64(c.NextAddress()))
	}
	q.link.End()
	if posted > 0 {
		sq.next, sq.started = sq.tail, sq.tail
		q.counters.Sends += uint64(posted)
		if q.sendCQ.follow(q.input); acks {
			q.noteAckSent()
		}
	}
	return posted
}

// putSend is [shm.Channel.PutSend] for any link.
func (q *qp) putSend(h shm.SendHeader, buf []byte) bool {
	p := q.control(link.Send)
	p.Flags, p.Seq, p.Offset = link.First|h.Flags, h.Seq, 0
	room, ok := q.link.Reserve(q, p, len(buf))
	if !ok || len(room) < len(buf) {
		return false
	}
	region.Copy(room, buf)
	q.link.Commit()
	return true
}

// postCopies does the first requests of the list, and returns their number.
func (q *qp) postCopies(list []provider.SendWR) (posted int) {
	sq := &q.sq
	if q.route.Peer == nil || q.nextSeq != q.ackedSeq || sq.head != sq.tail || q.attr.State != provider.StateRTS {
		return 0
	}
	for ; posted < len(list); posted++ {
		wr := &list[posted]
		buf := q.simpleSource(wr)
		if buf == nil {
			break
		}
		if wr.Op == provider.OpWrite {
			target := q.route.Reopen(wr.RKey, provider.RemoteWrite, wr.RemoteAddr, len(buf))
			if target == nil {
				break
			}
			region.Place(target, buf)
			q.route.Close()
			spin.StoreRelease(&q.guess.writeBias, uint64(region.Address(target))-wr.RemoteAddr)
			q.counters.Writes++
		} else if wr.Op != provider.OpRead || !q.readMapped(wr, buf) {
			break
		}
		w := sq.at(sq.tail)
		w.id, w.op, w.flags, w.state, w.length = wr.ID, wr.Op, wr.Flags, done, uint32(len(buf))
		q.counters.BytesPosted += uint64(len(buf))
		sq.tail++
	}
	sq.next, sq.started = sq.tail, sq.tail
	q.counters.MappedCopies += uint64(posted)
	q.retire(nil)
	return posted
}

func (q *qp) readMapped(wr *provider.SendWR, buf []byte) bool {
	s := sge{region.Address(buf), uint32(len(buf)), wr.SGL[0].LKey}
	if wr.Flags&provider.Inline != 0 || q.attr.ORD == 0 || q.domain != q.recvDomain ||
		q.sink.slice(s.lkey, s.address, len(buf)) == nil && q.learn(&q.sink, s, provider.LocalWrite, q.domain) == nil {
		return false
	}
	target := q.route.Reopen(wr.RKey, provider.RemoteRead, wr.RemoteAddr, len(buf))
	if target == nil {
		return false
	}
	region.Place(buf, target)
	q.route.Close()
	q.counters.Reads++
	return true
}

// TakeSends implements [shm.Owner].
func (q *qp) TakeSends(r *link.Round, from *shm.Channel) (count int, oneWay bool) {
	if polled, _ := r.CQ.(*cq); polled != q.recvCQ {
		return 0, false
	}
	q.mu.Lock()
	if from == q.channel && q.express && q.attr.State == provider.StateRTS && q.inProgress == 0 && !q.discarding {
		count = q.takeSends(r, from)
	}
	oneWay, q.postedAtTake = q.postedAtTake == q.sq.tail, q.sq.tail
	q.Leave(r)
	return count, oneWay
}

func (q *qp) takeSends(r *link.Round, from *shm.Channel) (count int) {
	path := shm.NewPath(q.attr.DestQPN, q.num)
	for r.N < len(r.Out) {
		h, payload, size := from.PeekSend()
		if payload == nil || h.Path != path || h.Seq != q.expected {
			break
		}
		if h.Flags&link.HasAck != 0 && h.Ack != q.ackedSeq {
			q.acknowledged(h.Ack)
			if q.complete(r); r.N == len(r.Out) {
				break
			}
		}
		if q.recvCQ.plain.Load() != 0 || !q.takeReceive() {
			break
		}
		w, s := q.rq.first()
		dst := q.sink.slice(s.lkey, s.address, int(s.length))
		if dst == nil && w.sges > 0 {
			dst = q.learn(&q.sink, *s, provider.LocalWrite, q.recvDomain)
		}
		if w.sges == 0 || dst == nil || len(dst) < len(payload) {
			break
		}
		region.Copy(dst, payload)
		from.DropSend(size)
		q.succeed(&r.Out[r.N], w.id, provider.OpRecv, uint32(len(payload)))
		r.N++
		q.rq.head++
		q.expected++
		q.counters.BytesReceived += uint64(len(payload))
		q.ackOwed = q.ackOwed || h.Flags&link.WantsAck != 0
		if count++; h.Flags&link.HasAck != 0 {
			break // in a conversation nothing follows, and looking may cost a cache miss
		}
	}
	q.counters.Receives += uint64(count)
	return count
}
