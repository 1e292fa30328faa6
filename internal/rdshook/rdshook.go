// Package rdshook opens an rds.Conn to the drop-in's AF_RDS sockets, which wait in C
// and so need calls that never park, and word of when to try again.
package rdshook

import (
	"net/netip"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
)

// Attach takes an *rds.Conn that has not been used yet. Package rds sets it.
//
// From then on failures go to events instead of to the socket's next call, and as in
// Linux, datagrams for a port of this host that is not bound fail at once.
var Attach func(conn any, events Events) Conn

// Events are called with the socket's locks held. They must not block, or call it.
type Events interface {
	// Arrived follows a [Conn.Ready] that reported false, once that is worth asking again.
	Arrived()
	// Completed says that a transfer's completion is ready.
	Completed()
	// Filled says that a destination has refused a write with EAGAIN, and Drained that it has room again.
	Filled()
	Drained()
	// Cleared says that a port which refused a write with ENOBUFS is worth trying again.
	Cleared(port uint16)
	// Failed reports datagrams or a transfer that were accepted, and that no completion accounts for.
	Failed(err error)
}

// A Datagram describes one that was read. Len is its whole length, even if the buffer was shorter.
type Datagram struct {
	Len    int
	From   netip.AddrPort
	Cookie wire.Cookie
}

// A Conn is what an rds.Conn can do beyond its public methods.
type Conn interface {
	// Read takes a datagram if one is at hand, and sets d. It may overwrite any part of p.
	Read(p []byte, d *Datagram) bool
	// Poll is Read after a look at the network. If patient, it keeps looking for as long as a
	// read would before it parks, or until a completion is ready.
	Poll(p []byte, d *Datagram, patient bool) bool
	// Peek is Read, except that the datagram stays first in the queue.
	Peek(p []byte, d *Datagram) bool
	// Ready reports whether Read would succeed.
	Ready() bool
	// HasCompletions reports whether PollCompletions would return any.
	HasCompletions() bool
	// Rest is called before waiting for an event. It leaves the network to the socket's goroutines.
	Rest()

	// Write is a TryWrite that only succeeds or does nothing, at the speed of WriteToAddrPort.
	Write(p []byte, dst netip.AddrPort) bool
	// PlaceEmpty queues an empty datagram, as if from had sent it.
	PlaceEmpty(from netip.AddrPort)
	// Grant opens a region to dst, as sending its cookie there would.
	Grant(cookie wire.Cookie, dst netip.AddrPort) error
	// SetBuffers changes SendBuffer and ReceiveBuffer. Both must be positive.
	SetBuffers(send, receive int)
	// AbandonUnreached fails the flows whose receivers are not within reach.
	AbandonUnreached(cause error)
}
