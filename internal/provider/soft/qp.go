package soft

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/provider/link/shm"
	"github.com/weft-rdma/weft/internal/region"
	"github.com/weft-rdma/weft/internal/spin"
)

type qp struct {
	mu spin.Mutex

	// These never change.
	num            uint32
	typ            provider.QPType
	domain         uint16
	recvDomain     uint16 // the SRQ's, if there is one
	regions        *region.Table
	sendCQ, recvCQ *cq
	srq            *srq

	attr provider.QPAttr
	path
	requester
	responder

	// For the short cuts.
	source, sink knownRegion
	postedAtTake uint32
	guess        guess

	packet    link.Packet // the one being sent
	batch     link.Link   // the link on which a batch has begun
	batchSlot int         // for UD, the peer of such a link on this host
	copier    region.Copier
	counters  provider.Counters
	faults    *injector // nil without any; it never changes

	object
	pd          *pd
	owner       any
	err         error // why it is in the error state
	destroyed   bool
	connections uint8
	left        *shm.Channel  // where a direct copy through its gate may still be under way
	groups      int           // of multicast
	changed     chan struct{} // closed when it enters RTR or is closed
}

// A path is a connected queue pair's way to its peer.
type path struct {
	link    link.Link // nil until it is up, and after it has ended
	input   *link.Source
	channel *shm.Channel // the same link, on one host
	route   region.Route
	traits  link.Traits
	acked   bool // the peer acknowledges requests
	express bool // and no faults are injected, so the short cuts apply

	peer    string      // for messages, once link is gone
	peerIP  netip.Addr  // of a peer that is connected by hand over TCP
	lost    *link.Break // why link has ended
	pending *pendingLink
	conn    *connection // if package cm made the connection
}

func (p *pd) NewQP(init provider.QPInit, owner any) (provider.QP, error) {
	size := init.Cap
	if err := cmp.Or(
		inRange("the queue pair's type", int(init.Type), int(provider.RC), int(provider.UD)),
		inRange("Cap.SendWR", size.SendWR, 1, maxWR), inRange("Cap.RecvWR", size.RecvWR, 1, maxWR),
		inRange("Cap.SendSGE", size.SendSGE, 1, maxSGE), inRange("Cap.RecvSGE", size.RecvSGE, 1, maxSGE),
		inRange("Cap.Inline", size.Inline, 0, maxInline),
	); err != nil {
		return nil, err
	}
	d := p.device
	q := &qp{typ: init.Type, pd: p, domain: p.domain, recvDomain: p.domain, regions: d.regions, owner: owner}
	var sendOK, recvOK bool
	q.sendCQ, sendOK = init.SendCQ.(*cq)
	q.recvCQ, recvOK = init.RecvCQ.(*cq)
	if q.srq, _ = init.SRQ.(*srq); !sendOK || !recvOK || q.srq == nil && init.SRQ != nil {
		return nil, invalid("the CQs and the SRQ must be of the same device as the PD")
	}
	parents := slices.Compact([]*object{&p.object, &q.sendCQ.object, &q.recvCQ.object})
	if q.srq != nil {
		// Its own queue holds the one receive that it has taken from there.
		size.RecvWR, size.RecvSGE, q.recvDomain = 1, q.srq.Attr().SGE, q.srq.domain
		parents = append(parents, &q.srq.object)
	}
	q.sq, q.rq = newSendQueue(size, init.Type), newRecvQueue(size.RecvWR, size.RecvSGE)

	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.admit(&q.object, kindQP, parents...); err != nil {
		return nil, err
	}
	if d.adapter != nil {
		q.faults = q.newInjector(d.adapter)
	}
	// Numbers go round, so that a late packet seldom finds a successor.
	for d.qps[d.nextIndex].Load() != nil {
		d.nextIndex = (d.nextIndex + 1) % maxQP
	}
	q.num = shm.QPN(d.slot, d.nextIndex)
	d.qps[d.nextIndex].Store(q)
	d.nextIndex = (d.nextIndex + 1) % maxQP
	return q, nil
}

func (q *qp) Num() uint32 { return q.num }

func (q *qp) index() int {
	_, index := shm.Split(q.num)
	return index
}

func (q *qp) Attr() provider.QPAttr {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.attr
}

func (q *qp) Link() string {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.traits.Name
}

func (q *qp) Err() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.err
}

func (q *qp) Close() error {
	q.mu.Lock()
	var err error
	if q.groups > 0 {
		err = busy("%v is attached to %d multicast groups; detach it first", q, q.groups)
	} else if err = q.beginClose(); err == nil {
		q.reset("its queue pair was closed")
		q.destroyed = true
		q.announceChange()
	}
	counters := q.counters
	q.unlockAndSettle()
	if err != nil {
		return err
	}
	d := q.device
	d.events.discard(q.owner)
	d.mu.Lock()
	d.qps[q.index()].Store(nil)
	d.retired.Add(&counters)
	d.mu.Unlock()
	q.finishClose()
	return nil
}

// String names both ends. It needs the lock.
func (q *qp) String() string {
	peer := q.peer
	if q.link != nil {
		peer = q.link.String()
	}
	switch {
	case peer == "":
		return fmt.Sprintf("QP %#06x", q.num)
	case q.attr.DestQPN == 0:
		return fmt.Sprintf("QP %#06x to %s", q.num, peer)
	}
	return fmt.Sprintf("QP %#06x to QP %#06x on %s", q.num, q.attr.DestQPN, peer)
}

// attach gives the queue pair its link.
func (q *qp) attach(l link.Link) {
	q.link, q.input, q.traits = l, l.Source(), l.Traits()
	q.acked = q.traits.Native && q.typ == provider.RC
	q.express = q.acked && q.faults == nil
	q.channel, _ = l.(*shm.Channel)
}

// detach sends the last acknowledgement and any last words, and lets go of the link.
func (q *qp) detach(lastWords ...link.Packet) {
	q.endBatch()
	q.pending.cancel()
	q.pending = nil
	q.updateGate(false)
	q.stopTimer()
	l := q.link
	if l == nil {
		return
	}
	if q.acked && q.ackSent != q.expected {
		l.Tell(q.control(link.Ack))
	}
	if seq, unfinished := q.unfinishedRequest(); unfinished && q.channel != nil { // where the link itself does not end
		lastWords = append(lastWords, link.Packet{Op: link.Nak, Fault: q.gone(), Seq: seq})
	}
	for i := range lastWords {
		q.packet = lastWords[i]
		q.packet.Flags, q.packet.Src, q.packet.Dst = link.First, q.num, q.attr.DestQPN
		l.Tell(&q.packet)
	}
	l.Detach(q)
	q.left = q.channel
	q.peer, q.link, q.input, q.channel, q.route = l.String(), nil, nil, nil, region.Route{}
}

// control fills in a packet that has no payload.
func (q *qp) control(op link.Op) *link.Packet {
	p := &q.packet
	p.Op, p.Flags, p.Src, p.Dst, p.Ack = op, link.First, q.num, q.attr.DestQPN, q.expected
	return p
}

// reserve starts q.packet on l, in a batch that endBatch ends.
func (q *qp) reserve(l link.Link, size int) ([]byte, bool) {
	if q.batch == nil {
		q.batch = l
		l.Begin()
	}
	return l.Reserve(q, &q.packet, size)
}

func (q *qp) endBatch() {
	if q.batch != nil {
		q.batch.End()
		q.batch = nil
	}
}

// pump sends all that can be sent, and completes all that is done.
func (q *qp) pump(r *link.Round) {
	for {
		// A link takes one message at a time, so replies and requests take turns.
		replied := q.sq.offset == 0 && q.hasReplies() && q.sendReply()
		if requested := q.replyOffset == 0 && q.sendRequest(); !requested && !replied {
			break
		}
	}
	if q.ackDue {
		q.sendAck()
	}
	if q.mustSolicit && q.sq.offset == 0 {
		q.solicit()
	}
	q.endBatch()
	q.retire(r)
}

// Resume implements [link.Owner].
func (q *qp) Resume() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pump(nil)
}

// slot returns where to write a completion for c, if a poller of c can take it straight away.
func slot(r *link.Round, c *cq) *provider.WC {
	if r == nil {
		return nil
	}
	r.Completed = true
	if polled, _ := r.CQ.(*cq); polled != c {
		c.follow(r.Source())
		return nil
	}
	if r.N == len(r.Out) || c.plain.Load() != 0 {
		return nil
	}
	r.N++
	return &r.Out[r.N-1]
}

// succeed fills in a completion. A composite literal would be built on the stack and
// then copied, and that copy would stall on the narrow stores before it.
func (q *qp) succeed(wc *provider.WC, id uint64, op provider.Opcode, length uint32) {
	wc.ID, wc.Err, wc.Len, wc.Imm, wc.QPN, wc.SrcQPN = id, nil, length, 0, q.num, q.attr.DestQPN
	wc.SrcLID, wc.Status, wc.Op, wc.Flags = 0, provider.StatusSuccess, op, 0
}

// push adds a completion to c. If c is broken, the queue pair fails.
func (q *qp) push(c *cq, wc *provider.WC, solicited bool) (position uint64) {
	position, err := c.push(wc, solicited)
	if err != nil {
		q.condemn(failure{cause: err, event: provider.EventQPFatal})
	}
	return position
}
