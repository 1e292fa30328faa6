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

var errSilent = errors.New("the peer's host has stopped answering")

// A Sender is the sending end of a flow over TCP. Its queue holds finished Data
// frames, so the copy kept for replay is also what is written to the socket.
type Sender struct {
	flow.Flow
	header  wire.Frame // of its Data frames
	bound   bool       // it has reached a socket, and will never go to another
	isReady bool       // it is in Session.ready

	since    time.Duration // the start of the wait that Timeout limits, or of its idleness
	progress bool          // the receiver has made some since the last check
	idle     bool          // as of the last check
	obstacle error         // why the peer's node refused it

	retryAt time.Duration // of its Open
	backoff flow.Backoff
}

func (sender *Sender) ports() ports { return ports{sender.Src.Port(), sender.Dst.Port()} }

// sortedSenders keeps the order of a map out of the protocol, so that a seed replays.
func (s *Session) sortedSenders() []*Sender {
	return slices.SortedFunc(maps.Values(s.senders), func(a, b *Sender) int {
		return cmp.Compare(a.header.Flow, b.header.Flow)
	})
}

// Add starts an initialised flow. No other may be running between its ports.
func (s *Session) Add(now time.Duration, sender *Sender) error {
	if len(s.senders) >= MaxFlows {
		return fmt.Errorf("%d flows already lead to that address: %w", MaxFlows, syscall.ENOSPC)
	}
	s.now = now
	s.nextFlowID++
	key := sender.ports()
	sender.header = wire.Frame{Kind: wire.Data, SrcPort: key.src, DstPort: key.dst, Flow: s.nextFlowID}
	sender.since, sender.retryAt = now, Never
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
func (s *Session) Enqueue(sender *Sender, size int) []byte {
	record := sender.Queue.Append(wire.FrameLen + size)
	sender.header.Arg, sender.header.Seq = size, uint32(sender.Accepted)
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
	return sender.Reachable && !sender.Congested && sender.Queue.HasUnsent() && sender.Queue.Sent().Bytes < window
}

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
	sender.Changed()
}

// markSent moves the flow's mark past datagrams that are going to the socket.
func (s *Session) markSent(sender *Sender, span records.Span) {
	first := sender.Acked + uint64(sender.Queue.Sent().Records)
	end := first + uint64(span.Records)
	if first < sender.Sent {
		retransmitted.Add(min(end, sender.Sent) - first)
	}
	sender.Queue.MarkSent(span)
	sender.Sent = max(sender.Sent, end)
	s.Sent += uint64(span.Records)
}

// acknowledge frees the flow's n oldest datagrams.
func (sender *Sender) acknowledge(n int) {
	sender.Acked += uint64(n)
	sender.progress = sender.progress || n > 0
	for n > 0 {
		run := sender.Queue.Front()
		span := run.Span()
		if n < span.Records {
			span = records.Span{Records: n}
			for range n {
				span.Bytes += wire.FrameLen + wire.PayloadLen(run.Data()[span.Bytes:])
			}
		}
		sender.Queue.Drop(span)
		n -= span.Records
	}
}

// End finishes a flow, which fails with cause if it has anything outstanding.
func (s *Session) End(sender *Sender, cause error) {
	delete(s.senders, sender.ports())
	if s.speaking == Weft {
		s.sendFlowFrame(sender, wire.End)
	}
	sender.End(cause)
}

// checkSenders retries, fails and retires flows as their times come, and
// reports whether any is waiting for the peer.
func (s *Session) checkSenders(contact time.Duration) (waiting bool) {
	beatEvery := time.Second
	var finished []*Sender
	for _, sender := range s.senders {
		deadline := s.deadline(sender, contact)
		if s.now >= deadline {
			finished = append(finished, sender)
			continue
		}
		s.checkBy(deadline)
		if s.now >= sender.retryAt {
			s.announce(sender)
		}
		s.checkBy(sender.retryAt)
		if !sender.idle {
			waiting = waiting || sender.Outstanding()
			beatEvery = min(beatEvery, sender.Timeout/4)
			s.checkBy(s.now + max(min(checkEvery, sender.Timeout/4), time.Millisecond))
		}
	}
	slices.SortFunc(finished, func(a, b *Sender) int { return cmp.Compare(a.header.Flow, b.header.Flow) })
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
	case sender.Reachable && !sender.Outstanding():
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
	case s.connected:
		return errNoGreeting
	}
	return s.obstacle
}
