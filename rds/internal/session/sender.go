package session

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/records"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
)

// MaxFlows bounds the flows from one address to another.
const MaxFlows = 1 << 16

// window bounds the bytes that a flow has transmitted and not seen
// acknowledged, whatever its send buffer, so a receiver can tell a flood.
const window = 16 << 20

// A flow with nothing outstanding ends after this long, or one socket talking
// to short-lived ports would collect them for as long as the connection lasts.
const idleFlowLife = time.Minute

// pace keeps each Write to one frame as far as it can, and lets the parts of a Read overlap.
var pace = flow.Pace{WritePiece: wire.MaxPayload, ReadPiece: 256 << 10, Window: 4 << 20}

var errSilent = errors.New("the peer's host has stopped answering")

// A Sender is the sending end of a flow over TCP. Its queue holds finished
// frames, so the copy kept for replay is also what is written to the socket.
type Sender struct {
	flow.Flow
	header  wire.Frame // of its latest record
	bound   bool       // it has reached a socket, and will never go to another
	isReady bool       // it is in Session.ready

	since    time.Duration // the start of the wait that Timeout limits, or of its idleness
	progress bool          // the receiver has made some since the last check
	idle     bool          // as of the last check
	obstacle error         // why the peer's node refused it

	retryAt time.Duration // of its Open or Resume
	backoff flow.Backoff

	wantsAck bool       // it is in weftState.soliciting
	answered bool       // it has had answers since it last said so
	guest    *guestFlow // set if it stands in for a guest's flow to Linux
}

func (sender *Sender) ports() ports { return ports{sender.Src.Port(), sender.Dst.Port()} }

// sortedSenders keeps the order of a map out of the protocol, so that a seed replays.
func (s *Session) sortedSenders() []*Sender {
	return slices.SortedFunc(maps.Values(s.senders), byFlow)
}

func byFlow(a, b *Sender) int { return cmp.Compare(a.header.Flow, b.header.Flow) }

// Add starts an initialised flow. No other may be running between its ports.
func (s *Session) Add(now time.Duration, sender *Sender) error {
	if len(s.senders) >= MaxFlows {
		return fmt.Errorf("%d flows already lead to that address: %w", MaxFlows, syscall.ENOSPC)
	}
	s.now = now
	s.nextFlowID++
	key := sender.ports()
	sender.header = wire.Frame{Kind: wire.Data, SrcPort: key.src, DstPort: key.dst, Flow: s.nextFlowID}
	sender.since, sender.retryAt, sender.Pace = now, Never, pace
	s.senders[key] = sender
	s.checkBy(now + min(checkEvery, sender.Timeout))
	switch s.speaking {
	case Weft:
		s.announce(sender)
	case Linux:
		s.openTowardLinux(sender)
	}
	return nil
}

// Enqueue accepts a datagram of size bytes on a flow that admits it. The caller
// fills the result before Output's buffers are next written.
func (s *Session) Enqueue(sender *Sender, size int) []byte { return s.enqueue(sender, wire.Data, size) }

// EnqueueRecords is Enqueue for a step, whose payload the caller fills, and a datagram.
func (s *Session) EnqueueRecords(sender *Sender, r *flow.Records) (payload []byte) {
	if r.Step.Op != 0 {
		step := s.enqueue(sender, wire.Step, wire.StepLen+len(r.Payload))
		r.Step.Put(step)
		payload = step[wire.StepLen:]
	}
	if r.HasDatagram {
		copy(s.Enqueue(sender, len(r.Datagram)), r.Datagram)
	}
	return payload
}

func (s *Session) enqueue(sender *Sender, kind wire.Kind, size int) []byte {
	record := sender.Queue.Append(wire.FrameLen + size)
	sender.header.Kind, sender.header.Arg, sender.header.Seq = kind, size, uint32(sender.Accepted)
	sender.header.Put(record)
	sender.Accepted++
	if sender.idle {
		sender.idle, sender.progress = false, true
		s.checkAt = 0
	}
	s.markReady(sender)
	return record[wire.FrameLen:]
}

func (sender *Sender) canTransmit() bool {
	return sender.Reachable && !sender.Congested && sender.Queue.HasUnsent() && sender.Queue.Sent().Bytes < window &&
		sender.next() < sender.Limit
}

func (sender *Sender) owesGot() bool { return sender.answered && sender.Reachable }

// next returns the number of the next record to transmit.
func (sender *Sender) next() uint64 { return sender.Acked + uint64(sender.Queue.Sent().Records) }

func (s *Session) markReady(sender *Sender) {
	if !sender.isReady && sender.canTransmit() {
		sender.isReady = true
		s.ready.Push(sender)
	}
}

// changed follows anything that the peer did to a flow.
func (s *Session) changed(sender *Sender) {
	if !sender.isReady {
		s.markReady(sender)
		s.out.urgent = s.out.urgent || sender.isReady
	}
	if sender.guest != nil {
		s.oweGuest(sender)
	}
	sender.Changed()
}

// markSent moves the flow's mark past datagrams that are going to the socket.
func (s *Session) markSent(sender *Sender, span records.Span) {
	first := sender.next()
	end := first + uint64(span.Records)
	if first < sender.Sent {
		retransmitted.Add(min(end, sender.Sent) - first)
	}
	sender.Queue.MarkSent(span)
	sender.Sent = max(sender.Sent, end)
	s.Sent += uint64(span.Records)
}

// acknowledge frees the flow's n oldest records.
func (sender *Sender) acknowledge(n int) {
	sender.Acked += uint64(n)
	sender.progress = sender.progress || n > 0
	for n > 0 {
		span := firstRecords(sender.Queue.Front(), uint64(n))
		sender.Queue.Drop(span)
		n -= span.Records
	}
	sender.Settle()
}

// firstRecords measures the first n records of a run, or all of them.
func firstRecords(run records.Run, n uint64) records.Span {
	span := run.Span()
	if n < uint64(span.Records) {
		span = records.Span{Records: int(n)}
		for range n {
			span.Bytes += wire.FrameLen + wire.PayloadLen(run.Data()[span.Bytes:])
		}
	}
	return span
}

// End finishes a flow, which fails with cause if it has anything outstanding.
func (s *Session) End(sender *Sender, cause error) {
	delete(s.senders, sender.ports())
	if s.speaking == Weft {
		s.sendFlowFrame(sender, wire.End)
	}
	if sender.guest != nil {
		s.guests.senders--
	}
	sender.End(cause)
}

// checkSenders retries, fails and retires flows as their times come, and
// reports whether any is waiting for the peer.
func (s *Session) checkSenders(contact time.Duration) (waiting bool) {
	beatEvery := time.Second
	var finished, due []*Sender
	for _, sender := range s.senders {
		if sender.guest != nil {
			continue // its guest keeps the time
		}
		deadline := s.deadline(sender, contact)
		if s.now >= deadline {
			finished = append(finished, sender)
			continue
		}
		if s.checkBy(deadline); sender.owesGot() || s.now >= sender.retryAt {
			due = append(due, sender)
		}
		if s.now < sender.retryAt {
			s.checkBy(sender.retryAt)
		}
		if !sender.idle {
			waiting = waiting || sender.Outstanding()
			beatEvery = min(beatEvery, sender.Timeout/4)
			s.checkBy(s.now + max(min(checkEvery, sender.Timeout/4), time.Millisecond))
		}
	}
	slices.SortFunc(due, byFlow)
	for _, sender := range due {
		if sender.owesGot() {
			s.confirmAnswers(sender)
		}
		if s.now >= sender.retryAt {
			s.announce(sender)
		}
	}
	slices.SortFunc(finished, byFlow)
	for _, sender := range finished {
		s.End(sender, flow.GaveUp(sender.Timeout, s.obstacleOf(sender)))
	}
	if waiting && s.now-s.beatAt >= beatEvery {
		s.beatAt = s.now
		s.Heartbeat()
	}
	return waiting
}

// deadline returns when the flow ends unless something changes.
func (s *Session) deadline(sender *Sender, contact time.Duration) time.Duration {
	switch {
	case sender.progress:
		sender.progress, sender.since = false, s.now
	case sender.Reachable && sender.IsIdle():
		sender.idle = true
		return sender.since + idleFlowLife
	case s.awaitsProcess(sender) && s.now-s.connectedAt >= min(time.Second, sender.Timeout/2):
		// The peer is slow, not lost. A connection has to last to prove that:
		// one that breaks again and again with nothing delivered is no contact.
		sender.since = max(sender.since, contact)
	}
	return sender.since + sender.Timeout
}

// awaitsProcess reports whether all that a flow lacks is for the peer's process to read or answer.
func (s *Session) awaitsProcess(sender *Sender) bool {
	return sender.Reachable || s.speaking == Weft && sender.obstacle == nil
}

func (s *Session) obstacleOf(sender *Sender) error {
	switch {
	case sender.obstacle != nil:
		return sender.obstacle
	case s.Up():
		return errSilent
	}
	return s.obstacle
}
