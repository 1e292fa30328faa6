// Package session is the protocol between a node and one peer address. It
// outlives their TCP connections, and does no I/O and reads no clock, so a
// seeded simulation runs the very code that a node does.
//
// Toward Weft it is per-flow frames with end-to-end acknowledgements (weft_*.go),
// and toward Linux it is Linux's (linux_*.go). Each process of an address has a
// session of its own. The one that hosts the node passes the frames of the others,
// its guests, through its connection (channel.go, gateway.go).
//
// The owner holds one lock around all calls, which is also the lock of the
// session's flows, and has these duties:
//
//  1. Call Connected and Disconnected as connections come and go, reading each
//     to its end first. Make one while WantsConnection.
//  2. Pass what arrives to Input, or read it into Body and call Filled.
//  3. Write Output and call Wrote: soon after Enqueue, and whenever Urgent.
//  4. Call Tick once Due has passed, and Acknowledged while AwaitsTCP.
//  5. Call PortChanged and PortClosed for the local ports, and PortLost for guests'.
//  6. Call Resign at the end of a term as the host.
package session

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/fifo"
	"github.com/weft-rdma/weft/internal/inspect"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

// Never is what Due returns when nothing is pending.
const Never time.Duration = math.MaxInt64

const (
	stallTimeout = 10 * time.Second // in the middle of a frame
	checkEvery   = 100 * time.Millisecond

	// A check visits every flow, so checks are spaced by this much per flow.
	checkSpacing = 5 * time.Microsecond
)

// ErrFlood means that the peer ignores congestion. Input has consumed all it
// was given, and takes what else the connection has already acknowledged.
var ErrFlood = errors.New("the peer keeps sending to a congested port")

var (
	errNoConnection = errors.New("the peer has not answered")
	errStalled      = errors.New("the peer stalled in the middle of a message")
	errReplaced     = errors.New("the address has passed between Weft and Linux, or the connection to Linux between processes")
	errNoRDMA       = fmt.Errorf("the peer is Linux's rds_tcp, which has no RDMA: %w", syscall.EOPNOTSUPP)
)

var (
	retransmitted  = inspect.RDSCounters.New("send_retransmitted")
	duplicates     = inspect.RDSCounters.New("recv_drop_old_seq")
	droppedUnbound = inspect.RDSCounters.New("recv_drop_no_sock")
	deferredByRoom = inspect.RDSCounters.New("recv_deferred_queue_full")
	pingsAnswered  = inspect.RDSCounters.New("recv_ping")
	mapsReceived   = inspect.RDSCounters.New("cong_update_received")
)

// A Host is the local end of a session.
type Host interface {
	// Inbox returns the queue of the socket bound to port, or nil.
	Inbox(port uint16) *inbox.Inbox
	// BoundElsewhere reports whether another process holds port.
	BoundElsewhere(port uint16) bool
	// Channel returns the one to the guest that has port, opening it if need be, or else nil.
	Channel(port uint16) *Channel
	// MarkCongested sets the bit of each congested port.
	MarkCongested(*wire.CongestionMap)
}

// A Dialect is a framing, or the kind of peer that speaks it.
type Dialect string

// The zero Dialect means that the peer has not greeted.
const (
	Weft  Dialect = "weft"
	Linux Dialect = "linux"
)

// A Session is all that a node knows about one peer address.
type Session struct {
	host Host
	peer netip.Addr

	connectedAt time.Duration
	speaking    Dialect // on this connection, if there is one
	spoken      Dialect // on the last one
	known       Dialect // what the peer is; a guest speaks Weft to its host whatever that is
	obstacle    error   // why there is no connection

	now       time.Duration // as of the latest call that was told the time
	checkAt   time.Duration // when the senders and the connection are next examined
	restUntil time.Duration // but no sooner than this
	beatAt    time.Duration // when a heartbeat was last considered

	senders    map[ports]*Sender
	ready      fifo.Queue[*Sender] // those with something to transmit
	nextFlowID uint32
	pings      map[uint16]ping
	nextToken  uint16

	in     input
	out    output
	weft   weftState
	linux  linuxState
	guests guestState

	// Records ever transmitted, replays included, and ever placed.
	Sent, Received uint64

	otherProgress uint64 // acknowledgements that brought news, and traffic for guests
}

// ports names a flow within a session.
type ports struct{ src, dst uint16 }

// New returns a session with no connection. A random seed keeps its flows apart
// from those of an earlier process at this address.
func New(host Host, peer netip.Addr, seed uint32) *Session {
	s := &Session{
		host: host, peer: peer, obstacle: errNoConnection, checkAt: Never,
		senders: map[ports]*Sender{}, nextFlowID: seed, pings: map[uint16]ping{},
	}
	s.weft.ackAt, s.weft.queryAt, s.linux.pollAt = Never, Never, Never
	return s
}

// Dialect returns what the peer was last.
func (s *Session) Dialect() Dialect { return s.known }

// Up reports whether there is a connection.
func (s *Session) Up() bool { return s.speaking != "" }

// Progress returns a number that grows whenever a record gets through, either way.
func (s *Session) Progress() uint64 { return s.Received + s.otherProgress }

// Obstacle returns why the peer could last not be reached.
func (s *Session) Obstacle() error { return s.obstacle }

// SetObstacle records why an attempt to connect failed, for the flows' reports.
func (s *Session) SetObstacle(err error) { s.obstacle = err }

// WantsConnection reports whether anything here waits for the peer.
func (s *Session) WantsConnection() bool { return len(s.senders)+len(s.pings) > s.guests.senders }

// Connected starts a connection, after the greetings, to a peer of some kind.
func (s *Session) Connected(now time.Duration, framing, peer Dialect) {
	s.now, s.connectedAt = now, now
	replaced := s.spoken != framing || s.known != peer
	for _, sender := range s.sortedSenders() {
		if replaced && sender.bound {
			s.End(sender, errReplaced)
		} else if peer == Linux && sender.Steps() > 0 {
			s.End(sender, errNoRDMA)
		}
	}
	if replaced {
		s.linux.forget()
		for _, r := range s.sortedReceivers() {
			s.forget(r)
		}
	}
	s.speaking, s.spoken, s.known = framing, framing, peer
	s.checkBy(now + checkEvery)
	if s.speaking == Weft {
		s.startWeft()
	} else {
		s.startLinux()
	}
	s.repeatPings()
}

// Disconnected ends the connection. No write of Output may be under way.
func (s *Session) Disconnected(now time.Duration, cause error) {
	s.now, s.speaking, s.obstacle = now, "", cause
	s.closeChannels()
	s.in.reset()
	s.out.reset()
	s.stopWeft()
	s.stopLinux()
	for _, sender := range s.sortedSenders() {
		sender.Reachable, sender.obstacle = false, nil
		// With nothing outstanding the next write may as well start afresh, and
		// then it also reaches a peer that has restarted.
		if sender.IsIdle() && sender.guest == nil {
			s.End(sender, nil)
		}
	}
}

// Resign says that the process has stopped hosting its node. The next host sends Linux
// numbers of its own, so those of this session are void even if it hosts again.
func (s *Session) Resign() {
	if s.spoken == Linux {
		s.spoken = ""
	}
}

// Due returns when Tick is next needed.
func (s *Session) Due() time.Duration {
	return min(max(s.checkAt, s.restUntil), s.weft.ackAt, s.weft.queryAt, s.linux.pollAt)
}

func (s *Session) checkBy(t time.Duration) { s.checkAt = min(s.checkAt, t) }

// Tick does what has come due. contact is when the peer's host was last known
// to be reachable over the connection. An error means: drop the connection.
func (s *Session) Tick(now, contact time.Duration) error {
	s.now = now
	if now >= s.weft.ackAt {
		s.weft.ackAt = Never
		s.out.urgent = s.out.urgent || len(s.weft.dirty) > 0
	}
	if now >= s.weft.queryAt {
		s.queryAgain()
	}
	if now >= s.linux.pollAt {
		s.scheduleTCPPoll()
	}
	if now < max(s.checkAt, s.restUntil) {
		return nil
	}
	s.checkAt, s.restUntil = Never, now+checkSpacing*time.Duration(len(s.senders))
	waiting := s.checkSenders(contact)
	if s.in.midFrame() {
		// A peer that we wait for may be paused, and keeps its connection.
		if now-s.in.lastAt >= stallTimeout && !waiting {
			return errStalled
		}
		s.checkBy(now + time.Second)
	}
	return nil
}

// Heartbeat sends something harmless, so that TCP finds out if the peer is still there.
func (s *Session) Heartbeat() {
	switch {
	case s.out.pending():
	case s.speaking == Weft:
		s.sendFrame(wire.Frame{Kind: wire.AckNow})
	case s.speaking == Linux:
		// Linux ignores a congestion map of the wrong length.
		s.sendHeader(wire.Header{Flags: wire.FlagCongestionMap})
	}
}

// PortChanged tells the peer that a local port became congested or cleared.
func (s *Session) PortChanged(port uint16) {
	s.weftPortChanged(port)
	s.linuxPortChanged(port)
}

// CarriesRDMA fails if the peer is known to have none.
func (s *Session) CarriesRDMA() error {
	if s.known == Linux && s.Up() {
		return errNoRDMA
	}
	return nil
}
