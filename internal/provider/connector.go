package provider

import (
	"context"
	"errors"
	"net/netip"
	"time"
)

// A Connector is a device's connection manager. The queue pairs that it is given are
// in INIT, or have been brought up toward [ManagedQPN] and then keep their attributes.
// Two ends that both give none get a connection that only tells each of the other's end.
type Connector interface {
	Listen(local Port) (Listener, error)

	// Dial sends a request, and waits until it is accepted. Of the offer, it uses what travels.
	Dial(ctx context.Context, local Port, to netip.AddrPort, offer Offer) (Response, error)
}

// ManagedQPN is the DestQPN of a queue pair that goes to RTR before the connection
// manager knows its peer. Its requests wait until it is connected. No queue pair has this number.
const ManagedQPN = 0xFFFFFE

// A Port is where to listen, or to dial from.
type Port struct {
	Space  PortSpace
	Addr   netip.AddrPort // for dialling, it need not be valid
	V6Only bool           // the unspecified IPv6 address does not stand for IPv4 too
	TOS    uint8
}

// A PortSpace is a set of port numbers, and the kind of service behind them.
type PortSpace uint8

// The port spaces.
const (
	SpaceTCP PortSpace = iota
	SpaceUDP
	SpaceSDP
	SpaceIB
)

func (s PortSpace) String() string { return name(s, "port space", "TCP", "UDP", "SDP", "IB") }

// MaxPrivateData is MPA's limit, less the Read limits that revision 2 puts there.
const MaxPrivateData = 508

// An Offer is what one end proposes.
type Offer struct {
	PrivateData []byte
	IRD, ORD    int

	// These do not travel.
	RNRRetry uint8         // for this end's own sends
	OwnsCQ   bool          // nothing else uses the queue pair's CQ, so waiting there ends with the connection
	Patience time.Duration // how long Accept waits for the dialler, if not the default

	// These travel once the request is accepted, and only to Weft.
	SwapRNRRetry bool   // RNRRetry is for the peer's sends, as in InfiniBand; ours get the peer's, if it swaps too
	QPN, QKey    uint32 // what to announce in SpaceUDP, in place of a queue pair
}

// A Peer is what is known of the other end.
type Peer struct {
	Local, Remote netip.AddrPort
	Offer         Offer
}

// A Listener takes connection requests.
type Listener interface {
	Addr() netip.AddrPort
	Next(ctx context.Context) (Request, error)
	Close() error
}

// A Request awaits one answer.
type Request interface {
	Peer() Peer
	Accept(ctx context.Context, qp QP, offer Offer) (Conn, error)
	Reject(privateData []byte) error
	Drop() // hangs up with no answer, unless it has had one
}

// A Response is a listener's acceptance, which awaits one of Establish and Drop.
type Response interface {
	Peer() Peer
	Establish(ctx context.Context, qp QP, offer Offer) (Conn, error)
	Drop()
}

// A Conn is an established connection, whose queue pair is in RTS.
type Conn interface {
	Peer() Peer
	Datagram() (dest AHAttr, qpn, qkey uint32) // of the peer, in SpaceUDP
	Done() <-chan struct{}
	Err() error
	Disconnect()
	Unpolled() bool // a successful completion of its queue pair is still in a CQ
}

// ErrDisconnected is why a connection ended, if either end asked for that.
var ErrDisconnected = errors.New("disconnected")

// ErrAbandoned means that a handshake failed through the other end's doing.
var ErrAbandoned = errors.New("the peer did not complete the handshake")

// A RejectError means that the listener turned the request down.
type RejectError struct {
	PrivateData []byte
}

func (e *RejectError) Error() string { return "the listener rejected the request" }
