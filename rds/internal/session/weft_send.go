package session

import (
	"errors"
	"fmt"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
)

// A flow's life at its sender: Open until an Ack comes, so that datagrams only
// ever go to one socket; Data; after each reconnect Resume, whose Ack says
// where to continue; End.

var errElsewhere = errors.New("the port is bound by a process that does not host its address's node, " +
	"so only that host can reach it")

func (s *Session) startWeft() {
	s.weft.epoch++
	for _, sender := range s.sortedSenders() {
		s.announce(sender)
	}
	s.sendFrame(wire.Frame{Kind: wire.Resumed})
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

func (s *Session) sendFlowFrame(sender *Sender, kind wire.Kind) {
	f := sender.header
	f.Kind, f.Arg, f.Seq = kind, 0, 0
	s.sendFrame(f)
}

func (s *Session) fillWeft() {
	s.sendAcks()
	s.out.commitControl()
	s.takeTurns((*Session).transmitRun)
	if s.weft.wantAck {
		s.weft.wantAck = s.ready.Len() > 0
		s.sendFrame(wire.Frame{Kind: wire.AckNow})
	}
}

func (s *Session) transmitRun(sender *Sender) {
	run := sender.Queue.Unsent()
	s.out.commit(run.Data(), run.Chunk)
	s.markSent(sender, run.Span())
}

// receiveAnswer handles an Ack or a Refuse.
func (s *Session) receiveAnswer(f wire.Frame) error {
	sender := s.senders[ports{f.SrcPort, f.DstPort}]
	if sender == nil || sender.header.Flow != f.Flow {
		return nil // about a flow that has ended
	}
	if f.Kind == wire.Ack || f.Arg == wire.Closed {
		placed := uint64(f.Seq - uint32(sender.Acked))
		if placed > sender.Sent-sender.Acked {
			return fmt.Errorf("the peer acknowledged datagram %d of port %d, which was never sent", f.Seq, f.SrcPort)
		}
		sender.acknowledge(int(placed))
	}
	switch {
	case f.Kind == wire.Ack:
		s.receiveAck(sender, f.Arg)
	case f.Arg == wire.Closed:
		sender.Sent = sender.Acked
		s.End(sender, flow.ErrPeerClosed)
	case sender.bound || f.Arg == wire.Unknown:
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
	sender.Congested = flags&wire.AckCongested != 0
	sender.progress = sender.progress || !sender.bound || sender.Congested
	sender.Reachable, sender.bound, sender.obstacle, sender.retryAt = true, true, nil, Never
	s.changed(sender)
}
