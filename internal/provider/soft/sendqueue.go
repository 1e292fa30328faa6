package soft

import (
	"fmt"

	"github.com/weft-rdma/weft/internal/fifo"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/region"
)

type progressState uint8

const (
	queued progressState = iota
	sent                 // it has a number, and at least its first packet has gone
	done
)

// A sendWQE is a posted request, in one cache line.
type sendWQE struct {
	id       uint64
	addr     uint64
	compare  uint64
	operand  uint64
	position uint64 // of its completion in the CQ
	length   uint32
	rkey     uint32 // for UD, the Q_Key
	imm      uint32
	seq      uint32 // for UD, the destination's number
	op       provider.Opcode
	flags    provider.SendFlags
	state    progressState
	sges     uint8
	_        uint32
}

func (w *sendWQE) String() string {
	if opcodes[w.op].need == 0 {
		return fmt.Sprintf("%v of %d bytes (request %d)", w.op, w.length, w.id)
	}
	return fmt.Sprintf("%v of %d bytes at %#x with rkey %#x (request %d)", w.op, w.length, w.addr, w.rkey, w.id)
}

// A sendQueue holds requests from posting until their completions have been taken.
// Its counters run in this order.
type sendQueue struct {
	freed   uint32 // before this, places can be used again
	head    uint32 // before this, requests are complete
	next    uint32 // the one to send; a Nak moves it back
	started uint32 // the furthest that next has been, with a request that is half sent
	tail    uint32
	offset  uint32 // how much of next has gone

	size, maxSGE, maxInline uint32

	wqes     []sendWQE // a power of two
	sges     []sge
	inline   []byte
	handles  []*addressHandle    // UD
	bindings fifo.Queue[binding] // of the binds that have not been carried out
}

func newSendQueue(size provider.QPCap, t provider.QPType) sendQueue {
	n := ringLen(size.SendWR)
	sq := sendQueue{
		size: uint32(size.SendWR), maxSGE: uint32(size.SendSGE), maxInline: uint32(size.Inline),
		wqes: make([]sendWQE, n), sges: make([]sge, n*size.SendSGE), inline: make([]byte, n*size.Inline),
	}
	if t == provider.UD {
		sq.handles = make([]*addressHandle, n)
	}
	return sq
}

func (sq *sendQueue) place(counter uint32) uint32 { return counter & uint32(len(sq.wqes)-1) }
func (sq *sendQueue) at(counter uint32) *sendWQE  { return &sq.wqes[sq.place(counter)] }

func (sq *sendQueue) buffers(counter uint32) buffers {
	i := sq.place(counter)
	return sq.sges[i*sq.maxSGE:][:sq.wqes[i].sges]
}

func (sq *sendQueue) inlineData(counter uint32) []byte {
	i := sq.place(counter)
	return sq.inline[i*sq.maxInline:][:sq.wqes[i].length]
}

// forgetProgress follows the removal of every request.
func (sq *sendQueue) forgetProgress() {
	sq.next, sq.started, sq.offset, sq.bindings = sq.tail, sq.tail, 0, fifo.Queue[binding]{}
}

// hasRoom frees places as an adapter does: when a completion has been taken from
// the CQ, that of its request and all before. So a CQ as large as the queue cannot overflow.
func (q *qp) hasRoom() bool {
	return q.sq.tail-q.sq.freed < q.sq.size || q.reclaim() > 0
}

// reclaim returns the number of free places.
func (q *qp) reclaim() uint32 {
	sq := &q.sq
	taken := q.sendCQ.taken.Load()
	for i := sq.freed; i != sq.head; i++ {
		if w := sq.at(i); w.flags&provider.Unsignalled == 0 {
			if w.position > taken {
				break
			}
			sq.freed = i + 1
		}
	}
	return sq.size - (sq.tail - sq.freed)
}

var errSendQueueFull = full("the send queue is full; a request keeps its place until its completion, or a later one, has been polled")

func (q *qp) PostSend(list []provider.SendWR) (posted int, err error) {
	if len(list) == 1 {
		q.guess.prefetch(&list[0])
	}
	q.mu.Lock()
	if len(list) > 0 && q.clearRoad() {
		switch list[0].Op {
		case provider.OpSend:
			posted = q.postSends(list)
		case provider.OpWrite, provider.OpRead:
			if q.nextSeq != q.ackedSeq {
				q.collectAcks()
			}
			posted = q.postCopies(list)
		}
		if posted == len(list) {
			q.mu.Unlock()
			return posted, nil
		}
	}
	posted, err = q.postFrom(posted, list)
	q.mu.Unlock()
	return posted, err
}

// postFrom queues what the short cuts have left of a list.
func (q *qp) postFrom(first int, list []provider.SendWR) (posted int, err error) {
	if q.attr.State < provider.StateRTS {
		err = q.wrongState("a send", provider.StateRTS)
	}
	for posted = first; posted < len(list) && err == nil; {
		if err = q.stage(&list[posted]); err == nil {
			w := q.sq.at(q.sq.tail)
			if q.count(w); q.faults != nil {
				q.decideFate(w)
			}
			q.sq.tail++
			posted++
		}
	}
	q.startRequests()
	return posted, err
}

func (q *qp) wrongState(what string, needed provider.State) error {
	if q.destroyed {
		return errClosed("queue pair")
	}
	return invalid("%v is in %v, and %s needs %v", q, q.attr.State, what, needed)
}

func (q *qp) startRequests() {
	if q.attr.State >= provider.StateSQE {
		q.flushSends(0, provider.StatusSuccess, nil)
		return
	}
	q.pump(nil)
	if q.sq.head != q.sq.tail {
		q.sendCQ.follow(q.input)
	}
}

// stage checks a request and writes it at the tail, which it does not move.
func (q *qp) stage(wr *provider.SendWR) error {
	sq := &q.sq
	if wr.Op > provider.OpLocalInvalidate || q.typ > opcodes[wr.Op].lastType {
		return invalid("request %d: a %v queue pair cannot post a %v", wr.ID, q.typ, wr.Op)
	}
	if !q.hasRoom() {
		return errSendQueueFull
	}
	i := sq.place(sq.tail)
	w := &sq.wqes[i]
	w.id, w.op, w.flags, w.state = wr.ID, wr.Op, wr.Flags, queued
	w.addr, w.rkey, w.imm = wr.RemoteAddr, wr.RKey, wr.Imm
	var total uint64
	switch {
	case wr.Flags&provider.Inline != 0:
		room := sq.inline[i*sq.maxInline:][:sq.maxInline]
		for j := range wr.SGL {
			if buf := wr.SGL[j].Buf; total+uint64(len(buf)) <= uint64(len(room)) {
				region.Copy(room[total:], buf)
			}
			total += uint64(len(wr.SGL[j].Buf))
		}
		if w.sges = 0; total > uint64(len(room)) {
			return invalid("request %d has %d bytes inline, and Cap.Inline is %d", wr.ID, total, len(room))
		}
	case len(wr.SGL) > int(sq.maxSGE):
		return invalid("request %d has %d buffers, and Cap.SendSGE is %d", wr.ID, len(wr.SGL), sq.maxSGE)
	default:
		var count uint32
		count, total = storeList(sq.sges[i*sq.maxSGE:], wr.SGL)
		if w.sges = uint8(count); total > maxMessage {
			return invalid("request %d has %d bytes; the limit is 2 GiB", wr.ID, total)
		}
	}
	w.length = uint32(total)
	if wr.Op != provider.OpSend && wr.Op != provider.OpWrite || q.typ == provider.UD {
		return q.admitSpecial(wr, w)
	}
	return nil
}

// admitSpecial checks and completes a request that is not a plain Send or Write.
func (q *qp) admitSpecial(wr *provider.SendWR, w *sendWQE) error {
	info := &opcodes[wr.Op]
	isAtomic := info.need == provider.RemoteAtomic
	foreign := q.conn != nil && !q.traits.Native
	switch {
	case info.answered && wr.Flags&provider.Inline != 0:
		return invalid("request %d: a %v cannot be inline", wr.ID, wr.Op)
	case isAtomic && w.length != 8:
		return invalid("request %d: a %v needs 8 bytes for the old value, and has %d", wr.ID, wr.Op, w.length)
	case wr.Op == provider.OpAtomicWrite && (w.length != 8 || w.addr%8 != 0):
		return invalid("request %d: an %v takes 8 aligned bytes, not %d at %#x", wr.ID, wr.Op, w.length, w.addr)
	case info.answered && q.attr.ORD == 0 && q.attr.State != provider.StateError:
		return invalid("request %d: the ORD of %v is 0, so it cannot post a %v", wr.ID, q, wr.Op)
	case foreign && (wr.Op == provider.OpSendImm || wr.Op == provider.OpAtomicWrite):
		return unsupported("%v: the peer is not Weft, and iWARP has no %v", q, wr.Op)
	case foreign && (isAtomic || wr.Op == provider.OpWriteImm) && !q.traits.RFC7306:
		return unsupported("%v: the peer is not Weft, and may lack %v; if it has RFC 7306, set WEFT_RFC7306=on", q, wr.Op)
	case q.typ == provider.UD:
		return q.addressDatagram(wr, w)
	case wr.Op == provider.OpSendInvalidate:
		w.imm = wr.RKey
	}
	w.compare, w.operand = wr.Compare, wr.Operand
	return nil
}

func (q *qp) count(w *sendWQE) {
	c := &q.counters
	switch opcodes[w.op].need {
	case provider.RemoteWrite:
		c.Writes++
	case provider.RemoteRead:
		c.Reads++
	case provider.RemoteAtomic:
		c.Atomics++
	default:
		if w.op == provider.OpLocalInvalidate {
			return
		}
		c.Sends++
	}
	c.BytesPosted += uint64(w.length)
}

func (q *qp) PostBind(mw provider.MW, mr provider.MR, bind provider.Bind) (uint32, error) {
	w, windowOK := mw.(*window)
	m, regionOK := mr.(*memoryRegion)
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.attr.State < provider.StateRTS:
		return 0, q.wrongState("a bind", provider.StateRTS)
	case !windowOK || w.device != q.device || mr != nil && (!regionOK || m.device != q.device):
		return 0, invalid("the window, the region and the queue pair are not of one opened device")
	case w.isClosed():
		return 0, errClosed("window")
	case mr == nil && (w.typ != provider.MWType1 || len(bind.Buf) > 0):
		return 0, invalid("a bind needs a region, unless it unbinds a window of type 1")
	case mr != nil && m.isClosed():
		return 0, errClosed("region")
	case q.typ == provider.UD:
		return 0, invalid("a UD queue pair cannot bind a window")
	case bind.Access&^provider.RemoteAccess != 0:
		return 0, invalid("a window takes only remote rights")
	case bind.ZeroBased && w.typ == provider.MWType1:
		return 0, invalid("a window of type 1 cannot be zero-based")
	case !q.hasRoom():
		return 0, errSendQueueFull
	}
	key, err := w.nextKey(bind.RKey)
	if err != nil || bind.Flags&provider.CheckOnly != 0 {
		return 0, err
	}
	w.lastKey.Store(key)
	q.sq.bindings.Push(binding{w, m, region.Address(bind.Buf), len(bind.Buf), bind.Access, bind.ZeroBased, key})
	*q.sq.at(q.sq.tail) = sendWQE{id: bind.ID, op: provider.OpBind, flags: bind.Flags}
	q.sq.tail++
	q.startRequests()
	return key, nil
}
