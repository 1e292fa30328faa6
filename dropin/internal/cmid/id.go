// Package cmid is the state machine of librdmacm's identifiers, on a device's connection manager.
//
// No call but [ID.Establish] waits for the network: each starts its work, and the outcome is an [Event] on
// the identifier's [Channel]. Events and their statuses are those of InfiniBand.
package cmid

import (
	"context"
	"net/netip"
	"sync"
	"syscall"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/verbs"
)

// mu guards every identifier and channel, since requests and migration join any two. No data passes here.
var mu sync.Mutex

type state uint8

const (
	idle state = iota
	bound
	listening
	addressResolved
	routeResolved
	requested  // a listener's child, which awaits Accept or Reject
	responded  // a dialler, which awaits Establish
	connecting // a goroutine is at work
	connected
	finished // it was rejected, has failed or has been disconnected
	destroyed
)

func (s state) String() string {
	return [...]string{
		"not bound", "bound", "listening", "resolved, but for its route", "resolved", "a request", "waiting for rdma_establish",
		"connecting", "connected", "at the end of its connection", "destroyed",
	}[s]
}

// An Owner is the program's side of an identifier. It is called only during the program's own calls,
// and before another thread can take the events that they raise.
type Owner interface {
	// QP returns the queue pair whose states the identifier manages, or nil.
	QP() *verbs.QP

	// FindQP returns any queue pair of the process by its number, or nil.
	FindQP(num uint32) *verbs.QP

	ShowRoute(Route) // it has changed
	ShowQPState()    // of QP, which may have changed
	ForgetQP()       // QP returns nil from now on
}

// An ID is a connection manager's counterpart of a socket.
type ID struct {
	// Owner must be set before any call, and for a request's identifier as its event is taken.
	Owner Owner

	device  *verbs.Device
	channel *Channel
	events  bridge.Backlog[Event] // on channel
	state   state
	route   Route
	life    context.Context
	endLife context.CancelFunc

	port        provider.Port
	sharesPort  bool
	reservation *sock.Reservation
	listener    *listener

	ackTimeout uint8
	terms      Params // this end's, once it has given them
	request    provider.Request
	response   provider.Response
	conn       provider.Conn
	abandon    context.CancelFunc // ends the connecting
	groups     map[netip.Addr]*membership
}

// A Route is what is known of the two ends.
type Route struct {
	Local, Remote netip.AddrPort
	OnDevice      bool // Local is one address, or the identifier is otherwise tied to the device
	HasPath       bool
	Source, Dest  verbs.AHAttr
}

// New returns an identifier whose events go to channel.
func New(device *verbs.Device, channel *Channel, space provider.PortSpace) *ID {
	id := &ID{device: device, channel: channel, port: provider.Port{Space: space}, ackTimeout: provider.DefaultAttr(0).Timeout}
	id.life, id.endLife = context.WithCancel(context.Background())
	port, _ := device.Port(1) // every device has it, with a GID
	id.route.Source = verbs.AHAttr{LID: port.LID, GID: port.GIDs[0]}
	return id
}

// Route returns the addresses as they are now.
func (id *ID) Route() Route {
	mu.Lock()
	defer mu.Unlock()
	return id.route
}

// Destroy rejects or disconnects, leaves all groups, and discards the events that have not been taken.
func (id *ID) Destroy() {
	mu.Lock()
	defer mu.Unlock()
	id.destroy()
}

func (id *ID) destroy() {
	id.endLife()
	id.releasePort()
	switch id.state {
	case requested:
		_ = reject(id.request, nil) // a dialler that has gone needs no answer
	case responded:
		id.response.Drop()
	case connected:
		id.conn.Disconnect()
	}
	id.state = destroyed
	for _, m := range id.groups {
		m.detach()
	}
	for _, event := range id.channel.withdraw(id) {
		if event.Kind == ConnectRequest {
			event.ID.destroy()
		}
	}
}

// SetTOS sets the type of service of the TCP connections that are made from now on.
func (id *ID) SetTOS(tos uint8) {
	mu.Lock()
	defer mu.Unlock()
	id.port.TOS = tos
}

// SetAckTimeout sets the Timeout that the queue pair gets when it is connected.
func (id *ID) SetAckTimeout(timeout uint8) error {
	const limit = 31
	mu.Lock()
	defer mu.Unlock()
	switch {
	case id.looksUp():
		return invalid("an identifier in the UDP port space has no ACK timeout")
	case timeout > limit:
		return invalid("the ACK timeout is %d; the limit is %d", timeout, limit)
	}
	id.ackTimeout = timeout
	return nil
}

// SetReuseAddr lets identifiers that do not listen be bound to one port.
func (id *ID) SetReuseAddr(on bool) error {
	mu.Lock()
	defer mu.Unlock()
	if id.state == listening || !on && id.state != idle {
		return id.wrongState("setting REUSEADDR")
	}
	id.sharesPort = on
	return nil
}

// SetV6Only keeps a listener on the unspecified IPv6 address from taking IPv4.
func (id *ID) SetV6Only(on bool) error {
	mu.Lock()
	defer mu.Unlock()
	if id.state > bound {
		return id.wrongState("setting AFONLY")
	}
	if id.port.V6Only = on; id.state == bound {
		id.releasePort()
		id.state = idle
		return id.bind(id.route.Local, true)
	}
	return nil
}

func (id *ID) looksUp() bool { return id.port.Space == provider.SpaceUDP }

func (id *ID) wrongState(action string) error {
	return invalid("%s is not possible while the identifier is %v", action, id.state)
}

func invalid(format string, args ...any) error {
	return provider.Errorf(syscall.EINVAL, format, args...)
}
