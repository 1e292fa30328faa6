package session

import (
	"math"
	"net/netip"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

// Linux forgets a datagram once our kernel has acknowledged it, so none can be
// refused. A peer that gets this far past a port's congestion, or finds the
// port this far past its limit, is cut off instead until the port clears.
const (
	linuxPeerOvershoot = 32 << 20
	linuxPortOvershoot = 256 << 20
)

// A duplicateFilter decides which of Linux's numbered messages are new.
//
// Linux lets any message that is not flagged as retransmitted set the expected
// number, even backwards, since that is all that a restarted peer shows. One
// stale frame then lets a whole replay through twice. But a restart means a new
// connection, on which replays come first: only the first message may rewind.
type duplicateFilter struct {
	expected uint64
	started  bool   // this connection has carried a numbered message
	rewound  uint64 // what was expected before that message rewound it, or 0
}

func (f *duplicateFilter) newConnection() { f.started, f.rewound = false, 0 }

func (f *duplicateFilter) admit(seq uint64, retransmitted bool) bool {
	switch {
	case retransmitted:
		// After a real restart no replay could follow, so a rewind was a stale frame.
		f.expected, f.rewound = max(f.expected, f.rewound), 0
	case !f.started && seq < f.expected:
		f.expected, f.rewound = seq, f.expected
	}
	f.started = true
	return seq >= f.expected
}

func (s *Session) receiveHeader(b []byte) error {
	h, err := wire.ParseHeader(b)
	if err != nil {
		return err
	}
	l := &s.linux
	s.in.expect(h.Len, nil)
	switch {
	case h.IsCongestionMap():
		s.in.expect(h.Len, (*Session).finishCongestionMap)
		return nil
	case h.Flags == wire.FlagCongestionMap || h.Sequence == 0:
		return nil
	}
	if h.Generation != 0 && h.Generation != l.generation {
		if l.generation != 0 {
			l.filter = duplicateFilter{}
		}
		l.generation = h.Generation
	}
	if !l.filter.admit(h.Sequence, h.Flags&wire.FlagRetransmitted != 0) {
		duplicates.Add(1)
		return nil
	}
	// The number is used up only once the whole message is here.
	l.arriving = h
	if in := s.host.Inbox(h.DstPort); in != nil && h.SrcPort != wire.PingPort {
		s.in.expectDatagram(h.Len, netip.AddrPortFrom(s.peer, h.SrcPort), in, (*Session).finishDatagram)
	} else {
		l.filter.expected = h.Sequence + 1
		s.receiveForNode(h)
	}
	return nil
}

// receiveForNode handles a message that no socket will see.
func (s *Session) receiveForNode(h wire.Header) {
	switch {
	case h.SrcPort == wire.PingPort && h.DstPort == wire.ProbePort:
		if !s.linux.synced {
			s.linux.synced = true
			s.openAllTowardLinux()
		}
	case h.SrcPort == wire.PingPort:
		s.receivePong(h.DstPort)
	case h.DstPort == wire.PingPort:
		pong := wire.Header{SrcPort: wire.PingPort, DstPort: h.SrcPort}
		if h.SrcPort == wire.ProbePort {
			pong.Paths = 1
		}
		pingsAnswered.Add(1)
		s.sendLinuxNotice(pong)
	default:
		droppedUnbound.Add(1)
	}
}

func (s *Session) finishDatagram() error {
	l := &s.linux
	l.filter.expected = l.arriving.Sequence + 1
	placed, excess := s.place(math.MaxInt)
	if !placed {
		droppedUnbound.Add(1)
	}
	if excess <= 0 {
		return nil
	}
	if l.overshoot == nil {
		l.overshoot = map[uint16]int{}
	}
	l.overshoot[l.arriving.DstPort] += inbox.Cost(s.in.size)
	if l.overshoot[l.arriving.DstPort] > linuxPeerOvershoot || excess > linuxPortOvershoot {
		l.flooded, s.in.flooded = s.in.to, true
	}
	return nil
}

// Barred reports whether the peer flooded a port that is still congested. Its
// next connection must be left unread until that is over.
func (s *Session) Barred() bool {
	if l := &s.linux; l.flooded != nil && !l.flooded.Congested() {
		l.flooded = nil
	}
	return s.linux.flooded != nil
}

func (s *Session) finishCongestionMap() error {
	mapsReceived.Add(1)
	if s.linux.congested == nil {
		s.linux.congested = new(wire.CongestionMap)
	}
	copy(s.linux.congested[:], s.in.assembly.Payload())
	s.openAllTowardLinux()
	return nil
}

func (s *Session) linuxPortChanged(port uint16) {
	if in := s.host.Inbox(port); in == nil || !in.Congested() {
		delete(s.linux.overshoot, port)
	}
	if s.speaking == Linux {
		s.linux.mapOwed, s.out.urgent = true, true
	}
}
