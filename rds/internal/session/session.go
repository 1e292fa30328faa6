// Package session is the protocol between a node and one peer address. It
// outlives their TCP connections, and does no I/O and reads no clock, so a
// seeded simulation runs the very code that a node does.
//
// A connection starts in Linux's framing with a congestion map each way. If
// both maps say "Weft", the rest is per-flow frames with end-to-end
// acknowledgements (weft_*.go); otherwise it stays Linux's (linux_*.go).
//
// The owner holds one lock around all calls, which is also the lock of the
// session's flows, and has these duties:
//
//  1. Call Connected and Disconnected as connections come and go, reading each
//     to its end first. Make one while WantsConnection.
//  2. Pass what arrives to Input, or read it into Body and call Filled.
//  3. Write Output and call Wrote: soon after Enqueue, and whenever Urgent.
//  4. Call Tick once Due has passed, and Acknowledged while AwaitsTCP.
//  5. Call PortChanged and PortClosed for the local ports.
package session

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/fifo"
	"github.com/weft-rdma/weft/internal/inspect"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

// Never is what Due returns when nothing is pending.
const Never time.Duration = math.MaxInt64

const (
	greetingTimeout = 5 * time.Second
	stallTimeout    = 10 * time.Second // in the middle of a frame
	checkEvery      = 100 * time.Millisecond

	// A check visits every flow, so checks are spaced by this much per flow.
	checkSpacing = 5 * time.Microsecond
)

// ErrFlood means that the peer ignores congestion. Input has consumed all it
// was given, and takes what else the connection has already acknowledged.
var ErrFlood = errors.New("the peer keeps sending to a congested port")

var (
	errNoConnection = errors.New("the peer has not answered")
	errNoGreeting   = errors.New("the peer accepted the connection and did not greet")
	errStalled      = errors.New("the peer stalled in the middle of a message")
	errReplaced     = errors.New("another RDS implementation has taken over the address")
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
	// MarkCongested sets the bit of each congested port.
	MarkCongested(*wire.CongestionMap)
}

// A Dialect is the framing that a peer speaks.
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

	connected   bool
	connectedAt time.Duration
	speaking    Dialect // on this connection
	known       Dialect // on the last one that got a greeting
	obstacle    error   // why there is no connection

	now       time.Duration // as of the latest call that was told the time
	checkAt   time.Duration // when the senders and the connection are next examined
	restUntil time.Duration // but no sooner than this
	beatAt    time.Duration // when a heartbeat was last considered

	senders    map[ports]*Sender
	ready      fifo.Queue[*Sender] // those with something to transmit
	nextFlowID uint32
	pings      map[uint16]func()
	nextToken  uint16

	in    input
	out   output
	weft  weftState
	linux linuxState

	// Datagrams ever transmitted, replays included, and ever placed.
	Sent, Received uint64
}

// ports names a flow within a session.
type ports struct{ src, dst uint16 }

// New returns a session with no connection. A random seed keeps its flows apart
// from those of an earlier process at this address.
func New(host Host, peer netip.Addr, seed uint32) *Session {
	s := &Session{
		host: host, peer: peer, obstacle: errNoConnection, checkAt: Never,
		senders: map[ports]*Sender{}, nextFlowID: seed, pings: map[uint16]func(){},
	}
	s.weft.ackAt, s.linux.pollAt = Never, Never
	return s
}

// Dialect returns what the peer spoke last.
func (s *Session) Dialect() Dialect { return s.known }

// Up reports whether there is a connection on which the peer has greeted.
func (s *Session) Up() bool { return s.speaking != "" }

// Obstacle returns why the peer could last not be reached.
func (s *Session) Obstacle() error { return s.obstacle }

// SetObstacle records why an attempt to connect failed, for the flows' reports.
func (s *Session) SetObstacle(err error) { s.obstacle = err }

// WantsConnection reports whether anything here waits for the peer.
func (s *Session) WantsConnection() bool { return len(s.senders)+len(s.pings) > 0 }

// Connected starts a connection by greeting the peer.
func (s *Session) Connected(now time.Duration) {
	s.now, s.connected, s.connectedAt = now, true, now
	s.sendCongestionMap(wire.WeftGreeting)
	s.checkBy(now + checkEvery)
}

// greeted settles the dialect from the peer's first header.
func (s *Session) greeted(first wire.Header) {
	s.speaking = Linux
	if first.IsCongestionMap() && first.Ack == wire.WeftGreeting {
		s.speaking = Weft
	}
	if s.known != s.speaking {
		for _, sender := range s.sortedSenders() {
			if sender.bound {
				s.End(sender, errReplaced)
			}
		}
		s.linux.forget()
		s.weft.receivers, s.weft.receiverCount = nil, 0
	}
	s.known = s.speaking
	if s.speaking == Weft {
		s.startWeft()
	} else {
		s.startLinux()
	}
	for token := range s.pings {
		s.sendPing(token)
	}
}

// Disconnected ends the connection. No write of Output may be under way.
func (s *Session) Disconnected(now time.Duration, cause error) {
	s.now, s.connected, s.speaking, s.obstacle = now, false, "", cause
	s.in.reset()
	s.out.reset()
	s.stopWeft()
	s.stopLinux()
	for _, sender := range s.sortedSenders() {
		sender.Reachable, sender.obstacle = false, nil
		// With nothing outstanding the next write may as well start afresh, and
		// then it also reaches a peer that has restarted.
		if !sender.Outstanding() {
			s.End(sender, nil)
		}
	}
}

// Due returns when Tick is next needed.
func (s *Session) Due() time.Duration {
	return min(max(s.checkAt, s.restUntil), s.weft.ackAt, s.linux.pollAt)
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
	if now >= s.linux.pollAt {
		s.scheduleTCPPoll()
	}
	if now < max(s.checkAt, s.restUntil) {
		return nil
	}
	s.checkAt, s.restUntil = Never, now+checkSpacing*time.Duration(len(s.senders))
	waiting := s.checkSenders(contact)
	switch {
	case s.connected && !s.Up():
		if now-s.connectedAt >= greetingTimeout {
			return errNoGreeting
		}
		s.checkBy(now + checkEvery)
	case s.in.midFrame():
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

// maxPings keeps the search for a free token short.
const maxPings = 1 << 14

// Ping asks the peer's node for an answer, on this connection and later ones,
// until pong is called or the token is passed to ForgetPing.
func (s *Session) Ping(pong func()) (token uint16, err error) {
	if len(s.pings) >= maxPings {
		return 0, fmt.Errorf("%d pings are already waiting", maxPings)
	}
	// Toward Linux the token is the source port, which must not look like a probe.
	for s.nextToken++; s.nextToken <= wire.ProbePort || s.pings[s.nextToken] != nil; {
		s.nextToken++
	}
	s.pings[s.nextToken] = pong
	s.sendPing(s.nextToken)
	return s.nextToken, nil
}

// ForgetPing stops waiting for a ping that has not been answered.
func (s *Session) ForgetPing(token uint16) { delete(s.pings, token) }

func (s *Session) sendPing(token uint16) {
	switch s.speaking {
	case Weft:
		s.sendFrame(wire.Frame{Kind: wire.Ping, SrcPort: token})
	case Linux:
		s.sendLinuxNotice(wire.Header{SrcPort: token, DstPort: wire.PingPort})
	}
}

func (s *Session) receivePong(token uint16) {
	if pong := s.pings[token]; pong != nil {
		delete(s.pings, token)
		pong()
	}
}
