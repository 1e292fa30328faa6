package session

import (
	"time"

	"github.com/weft-rdma/weft/internal/fifo"
	"github.com/weft-rdma/weft/internal/records"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

// Linux numbers messages per address pair, not per flow, and its only
// acknowledgement is TCP's. So each datagram gets a number when it is first
// transmitted, and stays in flight until TCP has acknowledged its last byte.

const maxTCPPollDelay = 100 * time.Millisecond

type linuxState struct {
	lastSeq  uint64
	inFlight fifo.Queue[transmission]
	resent   int                     // how many of those have been sent on this connection
	notices  fifo.Queue[wire.Header] // pings, pongs and probes, numbered once the replay is out
	mapOwed  bool
	pollAt   time.Duration
	backoff  flow.Backoff

	// synced says that Linux has answered a probe, and so expects our numbers.
	// Until then it might drop a replay as a duplicate from an earlier process.
	synced    bool
	congested *wire.CongestionMap // the peer's

	filter     duplicateFilter
	arriving   wire.Header
	generation uint32
	overshoot  map[uint16]int // bytes for each local port since it became congested
	flooded    *inbox.Inbox
}

// A transmission is a datagram that Linux may not have yet.
type transmission struct {
	sender  *Sender
	seq     uint64
	payload []byte
	chunk   *records.Chunk // held
	end     uint64         // its end in the connection's stream
}

func (l *linuxState) forget() {
	for l.inFlight.Len() > 0 {
		l.inFlight.Pop().chunk.Release()
	}
	*l = linuxState{pollAt: Never}
}

func (s *Session) startLinux() {
	s.linux.filter.newConnection()
	if s.linux.synced {
		s.openAllTowardLinux()
	} else {
		// One path: with more, Linux pairs them up differently after a reconnect.
		s.sendLinuxNotice(wire.Header{SrcPort: wire.ProbePort, DstPort: wire.PingPort, Paths: 1})
	}
	s.linux.mapOwed, s.out.urgent = true, true // the one in the greeting may be out of date
}

func (s *Session) stopLinux() {
	l := &s.linux
	l.resent, l.notices, l.mapOwed, l.pollAt = 0, fifo.Queue[wire.Header]{}, false, Never
}

func (s *Session) openAllTowardLinux() {
	for _, sender := range s.sortedSenders() {
		s.openTowardLinux(sender)
	}
}

func (s *Session) openTowardLinux(sender *Sender) {
	if !s.linux.synced {
		return
	}
	sender.Congested = s.linux.congested != nil && s.linux.congested.Has(sender.Dst.Port())
	sender.progress = sender.progress || !sender.bound || sender.Congested
	sender.Reachable, sender.bound = true, true
	s.changed(sender)
}

func (s *Session) sendLinuxNotice(h wire.Header) {
	s.linux.notices.Push(h)
	s.out.urgent = true
}

func (s *Session) linuxHasOutput() bool {
	l := &s.linux
	return s.speaking == Linux && (l.mapOwed || l.notices.Len() > 0 || l.resent < l.inFlight.Len())
}

func (s *Session) fillLinux() {
	l := &s.linux
	if l.mapOwed {
		l.mapOwed = false
		s.sendCongestionMap()
	}
	s.out.startBatch()
	// Any new number would make Linux drop the rest of the replay.
	for ; l.resent < l.inFlight.Len(); l.resent++ {
		if !s.out.hasRoom() {
			return
		}
		if t := &l.inFlight.All()[l.resent]; t.sender.HasEnded() {
			t.end = s.out.committed
		} else {
			retransmitted.Add(1)
			s.Sent++
			s.transmit(t, wire.FlagRetransmitted)
		}
	}
	for l.notices.Len() > 0 {
		h := l.notices.Pop()
		l.lastSeq++
		h.Sequence = l.lastSeq
		s.sendHeader(h)
	}
	s.takeTurns((*Session).transmitOne)
}

func (s *Session) transmitOne(sender *Sender) {
	l := &s.linux
	run := sender.Queue.Unsent()
	size := wire.FrameLen + wire.PayloadLen(run.Data())
	s.markSent(sender, records.Span{Records: 1, Bytes: size})
	l.lastSeq++
	t := transmission{sender: sender, seq: l.lastSeq, payload: run.Data()[wire.FrameLen:size], chunk: run.Chunk.Hold()}
	s.transmit(&t, 0)
	l.inFlight.Push(t)
	l.resent++
}

func (s *Session) transmit(t *transmission, flags uint8) {
	s.sendHeader(wire.Header{
		Sequence: t.seq, Len: len(t.payload), SrcPort: t.sender.Src.Port(), DstPort: t.sender.Dst.Port(), Flags: flags,
	})
	s.out.commitControl()
	s.out.commit(t.payload, t.chunk)
	t.end = s.out.committed
	if s.linux.pollAt == Never {
		s.linux.pollAt, s.linux.backoff = 0, flow.Backoff{}
	}
}

// AwaitsTCP reports whether datagrams wait for TCP's acknowledgement.
func (s *Session) AwaitsTCP() bool { return s.linux.resent > 0 }

// scheduleTCPPoll is needed because the kernel has no event for an acknowledgement.
func (s *Session) scheduleTCPPoll() {
	s.linux.pollAt = Never
	if s.AwaitsTCP() {
		s.linux.pollAt = s.now + s.linux.backoff.Next(maxTCPPollDelay)
	}
}

// Acknowledged takes TCP's word that the peer has all that was written to the
// connection but the last so many bytes. It reports whether that is news.
func (s *Session) Acknowledged(allBut int) (news bool) {
	l := &s.linux
	for l.resent > 0 && l.inFlight.All()[0].end+uint64(allBut) <= s.out.written {
		t := l.inFlight.Pop()
		l.resent--
		t.chunk.Release()
		if !t.sender.HasEnded() {
			t.sender.acknowledge(1)
			s.changed(t.sender)
		}
		l.backoff, news = flow.Backoff{}, true
		s.otherProgress++
	}
	s.tellGuests()
	return news
}
