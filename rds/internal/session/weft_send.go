package session

import (
	"errors"
	"fmt"
	"slices"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
)

// A flow's life at its sender: Open until an Ack comes, so that datagrams only
// ever go to one socket; Data; after each reconnect Resume, whose Ack says
// where to continue; End.

var errElsewhere = errors.New("the port is bound by a process that is not attached to its address's node; " +
	"it is stopped, or does not trust the node's user")

func (s *Session) startWeft() {
	s.weft.epoch++
	for _, sender := range s.sortedSenders() {
		s.announce(sender)
	}
	// Flows may have ended while there was no connection to say so on.
	for _, r := range s.sortedReceivers() {
		s.query(r)
	}
}

func (s *Session) query(r *receiver) {
	if s.sendFrame(r.frame(wire.Query)); r.keepsAnswers() {
		s.weft.queryAt = s.now + queryEvery
	}
}

// queryAgain follows up the questions that the peer has left open, where answers take up memory meanwhile.
func (s *Session) queryAgain() {
	s.weft.queryAt = Never
	for _, r := range s.sortedReceivers() {
		if r.epoch != s.weft.epoch && r.keepsAnswers() {
			s.query(r)
		}
	}
}

func (s *Session) receiveQuery(f wire.Frame) {
	switch sender := s.senderOf(f); {
	case sender == nil:
		f.Kind = wire.End
		s.sendFrame(f)
	case sender.retryAt != Never:
		s.announce(sender) // its receiver's process has just attached
	}
}

func (s *Session) senderOf(f wire.Frame) *Sender {
	if sender := s.senders[ports{f.SrcPort, f.DstPort}]; sender != nil && sender.header.Flow == f.Flow {
		return sender
	}
	return nil
}

func (s *Session) announce(sender *Sender) {
	sender.retryAt = Never
	switch {
	case s.speaking != Weft:
	case sender.bound:
		s.sendFlowFrame(sender, wire.Resume)
	default:
		s.sendFlowFrame(sender, wire.Open)
	}
}

// AnnounceAgain repeats what a port's flows and pings have said to a host that was not passing it on.
func (s *Session) AnnounceAgain(port uint16, obstacle error) {
	for _, sender := range s.sortedSenders() {
		if sender.Src.Port() == port && !sender.Reachable && s.Up() {
			sender.obstacle = obstacle
			s.announce(sender)
		}
	}
	s.repeatPings()
}

func (s *Session) sendFlowFrame(sender *Sender, kind wire.Kind) {
	f := sender.header
	f.Kind, f.Arg, f.Seq = kind, 0, uint32(sender.Acked)
	s.sendFrame(f)
}

func (s *Session) fillWeft() {
	s.sendAcks()
	s.out.startBatch()
	s.takeTurns((*Session).transmitRun)
	// One that has more to transmit asks again after that.
	s.weft.soliciting = slices.DeleteFunc(s.weft.soliciting, func(sender *Sender) bool {
		if !sender.HasEnded() {
			s.sendFlowFrame(sender, wire.AckNow)
		}
		sender.wantsAck = sender.isReady
		return !sender.wantsAck
	})
}

// Solicit asks a flow's receiver to acknowledge without delay.
func (s *Session) Solicit(sender *Sender) {
	if s.speaking != Weft {
		return
	}
	if s.out.urgent = true; !sender.wantsAck {
		sender.wantsAck, s.weft.soliciting = true, append(s.weft.soliciting, sender)
	}
}

func (s *Session) transmitRun(sender *Sender) {
	if sender.answered {
		s.confirmAnswers(sender)
		s.out.commitControl()
	}
	run := sender.Queue.Unsent()
	span := firstRecords(run, sender.Limit-sender.next())
	s.out.commit(run.Data()[:span.Bytes], run.Chunk)
	s.markSent(sender, span)
}

// confirmAnswers lets the receiver free them. That goes ahead of the flow's next
// records, or else with its next check.
func (s *Session) confirmAnswers(sender *Sender) {
	sender.answered = false
	s.sendFlowFrame(sender, wire.Got)
}

func (s *Session) receiveResult(f wire.Frame) error {
	sender := s.senderOf(f)
	if s.in.expect(f.Len()-wire.FrameLen, nil); sender == nil {
		return nil
	}
	if f.Kind == wire.Denied {
		return sender.Answer(&f, 0, nil)
	}
	s.weft.result, s.weft.resultFor, s.in.consume = f, sender, (*Session).consumeResult
	return nil
}

func (s *Session) consumeResult(part []byte) error {
	return s.weft.resultFor.Answer(&s.weft.result, s.in.filled, part)
}

// receiveAnswer handles an Ack or a Refuse.
func (s *Session) receiveAnswer(f wire.Frame) error {
	sender := s.senderOf(f)
	if sender == nil {
		return nil // about a flow that has ended
	}
	if f.Kind == wire.Ack || f.Arg == wire.Closed {
		placed := uint64(f.Seq - uint32(sender.Acked))
		if placed > sender.Sent-sender.Acked {
			return fmt.Errorf("the peer acknowledged record %d of port %d, which was never sent", f.Seq, f.SrcPort)
		}
		sender.acknowledge(int(placed))
		s.otherProgress += min(placed, 1)
	}
	switch {
	case f.Kind == wire.Ack:
		s.receiveAck(sender, f.Arg)
	case f.Arg == wire.Closed:
		sender.Sent = sender.Acked
		s.End(sender, flow.ErrPeerClosed)
	case sender.bound && f.Arg != wire.Elsewhere:
		s.End(sender, flow.ErrPeerGone)
	default:
		if f.Arg == wire.Elsewhere {
			sender.obstacle = errElsewhere
		} else if sender.obstacle == nil {
			sender.obstacle = flow.ErrUnbound
		}
		sender.retryAt = s.now + sender.backoff.Next(flow.MaxRetryDelay)
		s.checkBy(sender.retryAt)
	}
	return nil
}

func (s *Session) receiveAck(sender *Sender, flags int) {
	if !sender.Reachable || flags&wire.AckRewind != 0 {
		sender.Queue.Rewind()
	}
	if flags&wire.AckAnswers != 0 {
		sender.answered = true
		s.checkBy(s.now + checkEvery)
	}
	sender.Congested = flags&wire.AckCongested != 0
	sender.progress = sender.progress || !sender.bound || sender.Congested
	// A retry stays due: the peer's host forgets a flow that it refuses, even if its guest then accepts it.
	sender.Reachable, sender.bound, sender.obstacle = true, true, nil
	s.changed(sender)
}
