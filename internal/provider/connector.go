package provider

import (
	"context"
	"errors"
	"net/netip"
)

// A Connector is a device's connection manager. The queue pairs that it is given are in INIT.
type Connector interface {
	Listen(space PortSpace, addr netip.AddrPort) (Listener, error)

	// Dial connects from the given address, or from any if that is not valid.
	Dial(ctx context.Context, space PortSpace, from netip.Addr, to netip.AddrPort, qp QP, offer Offer) (Conn, error)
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
	RNRRetry uint8 // for this end's own sends
	OwnsCQ   bool  // nothing else uses the queue pair's CQ, so waiting there ends with the connection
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
}

// A Conn is an established connection, whose queue pair is in RTS.
type Conn interface {
	Peer() Peer
	Datagram() (dest AHAttr, qpn, qkey uint32) // of the peer, in SpaceUDP
	Done() <-chan struct{}
	Err() error
	Disconnect()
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
