package session

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

const (
	// An acknowledgement rides on other output, or goes alone after so much.
	ackDelay = 5 * time.Millisecond
	ackBytes = 512 << 10

	// After a reconnect, flows that have ended count beside their successors for a moment.
	maxReceivers = 2 * MaxFlows

	maxRun = 256 << 10

	inquirySpacing = 200 * time.Microsecond
	queryEvery     = time.Second

	// What may be on its way when a sender is told of congestion: its window,
	// which it passes by at most one run of its queue, and the same sent again.
	inFlightBytes = 2 * (window + 2*wire.MaxPayload)
)

type weftState struct {
	receivers     map[uint16]map[uint16]*receiver // by local port, then the peer's
	receiverCount int
	current       *receiver   // of the latest record
	dirty         []*receiver // owed an Ack
	unackedBytes  int
	ackAt         time.Duration
	queryAt       time.Duration
	epoch         uint64 // counts connections
	soliciting    []*Sender
	nextInquiry   time.Duration

	keptBytes int        // of all receivers' answers
	result    wire.Frame // that is arriving
	resultFor *Sender
}

// A receiver is the receiving end of a flow. It belongs to one socket: the next
// to bind the port knows nothing of the flow, and refuses to resume it.
type receiver struct {
	ports
	id     uint32
	from   netip.AddrPort
	inbox  *inbox.Inbox // nil once the flow is forgotten
	placed uint32       // which is also the next number expected
	epoch  uint64       // of the last connection that named it

	dirty         bool
	toldCongested bool
	deferred      bool // a datagram found no room, and must be asked for again
	allowance     int  // bytes that may still come while toldCongested

	steps *stepper // nil until its first
}

func (s *Session) receiveFrame(b []byte) error {
	f, err := wire.ParseFrame(b)
	if err != nil {
		return err
	}
	if s.passToGuest(f, b) {
		return nil
	}
	switch f.Kind {
	case wire.Data, wire.Step:
		return s.receiveRecord(f)
	case wire.Open:
		return s.receiveOpen(f)
	case wire.Resume:
		s.resume(f)
	case wire.End:
		if r := s.receiverOf(f); r != nil {
			s.forget(r)
		}
	case wire.Got:
		if r := s.receiverOf(f); r != nil {
			s.freeAnswers(r, f.Seq)
		}
	case wire.Ack, wire.Refuse:
		return s.receiveAnswer(f)
	case wire.Result, wire.Denied:
		return s.receiveResult(f)
	case wire.Query:
		s.answerQuery(f)
	case wire.AckNow:
		s.out.urgent = s.out.urgent || len(s.weft.dirty) > 0
	case wire.Ping:
		pingsAnswered.Add(1)
		f.Kind = wire.Pong
		s.sendFrame(f)
	case wire.Pong:
		s.receivePong(uint16(f.Seq))
	}
	return nil
}

// answerQuery leaves the question open if only a process that has yet to attach could tell.
func (s *Session) answerQuery(f wire.Frame) {
	if s.host.Inbox(f.SrcPort) != nil || s.senderOf(f) != nil || !s.mayBeElsewhere(f.SrcPort, true) {
		s.receiveQuery(f)
	}
}

func (s *Session) sortedReceivers() (all []*receiver) {
	for _, port := range s.weft.receivers {
		all = slices.AppendSeq(all, maps.Values(port))
	}
	slices.SortFunc(all, func(a, b *receiver) int { return cmp.Or(cmp.Compare(a.dst, b.dst), cmp.Compare(a.src, b.src)) })
	return all
}

func (s *Session) receiverOf(f wire.Frame) *receiver {
	r := s.weft.current
	if r == nil || r.ports != (ports{f.SrcPort, f.DstPort}) {
		r = s.weft.receivers[f.DstPort][f.SrcPort]
	}
	if r == nil || r.id != f.Flow {
		return nil
	}
	return r
}

func (s *Session) receiveOpen(f wire.Frame) error {
	if s.receiverOf(f) != nil {
		s.resume(f) // the answer to an earlier Open was lost
		return nil
	}
	w := &s.weft
	if earlier := w.receivers[f.DstPort][f.SrcPort]; earlier != nil {
		s.forget(earlier)
	}
	in := s.host.Inbox(f.DstPort)
	switch {
	case in == nil && s.mayBeElsewhere(f.DstPort, false):
		s.refuse(f, wire.Elsewhere)
		return nil
	case in == nil:
		s.refuse(f, wire.Unbound)
		return nil
	case w.receiverCount >= maxReceivers:
		return fmt.Errorf("the peer opened more than %d flows", MaxFlows)
	}
	if w.receivers == nil {
		w.receivers = map[uint16]map[uint16]*receiver{}
	}
	if w.receivers[f.DstPort] == nil {
		w.receivers[f.DstPort] = map[uint16]*receiver{}
	}
	w.receivers[f.DstPort][f.SrcPort] = &receiver{
		ports: ports{f.SrcPort, f.DstPort}, id: f.Flow, from: netip.AddrPortFrom(s.peer, f.SrcPort), inbox: in,
	}
	w.receiverCount++
	s.resume(f)
	return nil
}

// mayBeElsewhere reports whether a process that is not attached holds port. Finding out costs
// system calls, so a peer that asks about many ports at once gets a guess, and asks again.
func (s *Session) mayBeElsewhere(port uint16, guess bool) bool {
	if s.now < s.weft.nextInquiry {
		return guess
	}
	s.weft.nextInquiry = s.now + inquirySpacing
	return s.host.BoundElsewhere(port)
}

func (s *Session) resume(f wire.Frame) {
	r := s.receiverOf(f)
	switch {
	case r == nil && s.host.Inbox(f.DstPort) == nil && s.mayBeElsewhere(f.DstPort, true):
		s.refuse(f, wire.Elsewhere)
		return
	case r == nil:
		s.refuse(f, wire.Unknown)
		return
	case r.epoch != s.weft.epoch:
		r.epoch, r.allowance = s.weft.epoch, 0 // nothing is on its way before the first Ack
	}
	s.freeAnswers(r, f.Seq)
	s.sendAck(r)
}

func (s *Session) refuse(f wire.Frame, reason int) {
	f.Kind, f.Arg = wire.Refuse, reason
	s.sendFrame(f)
}

func (r *receiver) frame(kind wire.Kind) wire.Frame {
	return wire.Frame{Kind: kind, SrcPort: r.src, DstPort: r.dst, Flow: r.id, Seq: r.placed}
}

func (s *Session) forget(r *receiver) {
	w := &s.weft
	delete(w.receivers[r.dst], r.src)
	if len(w.receivers[r.dst]) == 0 {
		delete(w.receivers, r.dst)
	}
	w.receiverCount--
	r.inbox = nil
	s.freeAnswers(r, r.placed)
	if w.current == r {
		w.current = nil
	}
}

// PortClosed ends the flows into a port whose inbox has been closed and which
// the Host no longer returns.
func (s *Session) PortClosed(port uint16) {
	receivers := s.weft.receivers[port]
	for _, src := range slices.Sorted(maps.Keys(receivers)) {
		if r := receivers[src]; s.speaking == Weft {
			s.sendAnswers(r)
			s.refuse(r.frame(wire.Refuse), wire.Closed)
		}
		s.forget(receivers[src])
	}
}

func (s *Session) receiveRecord(f wire.Frame) error {
	r := s.receiverOf(f)
	s.in.expect(f.Arg, nil)
	if r == nil || r.epoch != s.weft.epoch { // its sender has been told, or will be when it resumes
		return nil
	}
	s.weft.current = r
	if r.toldCongested {
		if r.allowance -= wire.FrameLen + f.Arg; r.allowance < 0 {
			s.in.flooded = true
			return nil
		}
	}
	switch {
	case f.Seq == r.placed && f.Kind == wire.Step:
		return s.beginStep(r, f.Arg)
	case f.Seq == r.placed:
		s.beginDatagram(r, f.Arg)
	case int32(f.Seq-r.placed) < 0:
		duplicates.Add(1)
	}
	return nil
}

func (s *Session) beginDatagram(r *receiver, size int) {
	s.in.expectDatagram(size, r.from, r.inbox, (*Session).finishData)
	if r.isAffected() {
		var drop bool
		if s.in.cookie, drop = r.steps.Next(); drop {
			s.in.to, s.in.consume = nil, discard
		}
	}
}

func (s *Session) finishData() error {
	r := s.weft.current
	if r == nil {
		return nil // the socket closed meanwhile
	}
	placed := s.in.to == nil
	if !placed {
		placed, _ = s.place(inbox.Overshoot)
	}
	if !placed {
		r.deferred = true
		deferredByRoom.Add(1)
	} else if r.placed++; r.steps != nil {
		r.steps.Passed()
	}
	s.oweAck(r, wire.FrameLen+s.in.size)
	return nil
}

// Missed says that records from the peer have been dropped on the way, so all flows must send again.
func (s *Session) Missed() {
	for _, r := range s.sortedReceivers() {
		if r.epoch == s.weft.epoch && s.speaking == Weft {
			r.deferred = true
			s.oweAck(r, 0)
		}
	}
}

// placeRun is the fast path for streams: with one copy, it places the whole Data
// frames at the start of b that continue the current flow.
func (s *Session) placeRun(b []byte, offer *Offer) (rest []byte) {
	r := s.weft.current
	if r == nil || r.toldCongested || r.isAffected() {
		return b
	}
	in := r.inbox
	in.Mu.Lock()
	defer in.Mu.Unlock()
	if in.Closed() || in.Excess() > inbox.Overshoot || offer.isFor(in) && in.Empty() {
		return b
	}
	first := r.frame(wire.Data)
	count, bytes := first.Run(b[:min(len(b), maxRun)])
	if count == 0 {
		return b
	}
	in.PlaceFrames(r.from, b[:bytes], count)
	s.Received += uint64(count)
	s.in.size, s.in.filled = 0, 0
	r.placed += uint32(count)
	s.oweAck(r, bytes)
	return b[bytes:]
}

// oweAck schedules an Ack for so many bytes of r's frames.
func (s *Session) oweAck(r *receiver, bytes int) {
	w := &s.weft
	if !r.dirty {
		r.dirty = true
		w.dirty = append(w.dirty, r)
		w.ackAt = min(w.ackAt, s.now+ackDelay)
	}
	w.unackedBytes += bytes
	if w.unackedBytes >= ackBytes || r.hasNews() {
		s.out.urgent = true
	}
	if len(w.dirty) > maxReceivers {
		s.sendAcks() // into the control queue, which has a limit
	}
}

func (r *receiver) hasNews() bool {
	congested := r.inbox.Congested()
	return congested != r.toldCongested || r.deferred && !congested
}

func (s *Session) weftPortChanged(port uint16) {
	if s.speaking != Weft {
		return
	}
	receivers := s.weft.receivers[port]
	for _, src := range slices.Sorted(maps.Keys(receivers)) {
		if r := receivers[src]; r.epoch == s.weft.epoch && r.hasNews() {
			s.oweAck(r, 0)
		}
	}
}

func (s *Session) sendAcks() {
	for _, r := range s.weft.dirty {
		if r.inbox != nil {
			s.sendAck(r)
		}
	}
	s.weft.clearDirty()
}

func (s *Session) sendAck(r *receiver) {
	ack := r.frame(wire.Ack)
	if r.toldCongested = r.inbox.Congested(); r.toldCongested {
		ack.Arg = wire.AckCongested
	} else {
		if r.deferred {
			ack.Arg = wire.AckRewind
		}
		r.deferred, r.allowance = false, inFlightBytes
	}
	if s.sendAnswers(r) {
		ack.Arg |= wire.AckAnswers
	}
	s.sendFrame(ack)
}

func (w *weftState) clearDirty() {
	for _, r := range w.dirty {
		r.dirty = false
	}
	clear(w.dirty)
	w.dirty, w.unackedBytes = w.dirty[:0], 0
}

func (s *Session) stopWeft() {
	s.weft.clearDirty()
	for _, sender := range s.weft.soliciting {
		sender.wantsAck = false
	}
	s.weft.current, s.weft.soliciting, s.weft.resultFor, s.weft.ackAt = nil, nil, nil, Never
	s.weft.queryAt = Never
}
