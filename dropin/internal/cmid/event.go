package cmid

import (
	"net/netip"
	"syscall"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/verbs"
)

// A Kind is a type of event, with librdmacm's value.
type Kind uint8

// The kinds that the identifiers raise.
const (
	AddrResolved    Kind = 0
	AddrError       Kind = 1
	RouteResolved   Kind = 2
	ConnectRequest  Kind = 4
	ConnectResponse Kind = 5
	ConnectError    Kind = 6
	Unreachable     Kind = 7
	Rejected        Kind = 8
	Established     Kind = 9
	Disconnected    Kind = 10
	MulticastJoin   Kind = 12
	MulticastError  Kind = 13
	TimewaitExit    Kind = 15
)

// The statuses of Rejected, and of Unreachable in the UDP port space. Any other is a negative errno.
const (
	RejectedNoListener = 8
	RejectedByProgram  = 28

	LookUpNoListener = 1
	LookUpRejected   = 2
)

// An Event is the outcome of a call, or something that a peer did.
type Event struct {
	Kind     Kind
	Status   int
	ID       *ID
	Listener *ID   // of a ConnectRequest, whose ID is new
	Route    Route // the identifier's, as the event is taken

	// Params are the peer's, turned round to be what this end should use. In the UDP port space,
	// QPN, QKey and Dest say where to send.
	Params
	QKey uint32
	Dest verbs.AHAttr

	Cookie uint64     // what the program gave to Join or Post
	group  netip.Addr // of a MulticastJoin
}

// Recipient returns the identifier that the event is counted against.
func (e *Event) Recipient() *ID {
	if e.Listener != nil {
		return e.Listener
	}
	return e.ID
}

func statusOf(err error) int { return -int(bridge.Errno(err)) }

// A Channel queues the events of identifiers.
type Channel struct{ queue *bridge.Queue[Event] }

// NewChannel returns an empty channel.
func NewChannel() (*Channel, error) {
	queue, err := bridge.NewQueue[Event]()
	if err != nil {
		return nil, err
	}
	return &Channel{queue}, nil
}

// FD returns the descriptor, which has a token for each event.
func (c *Channel) FD() int { return c.queue.FD() }

// Close drops the events, and any that its identifiers go on to raise.
func (c *Channel) Close() {
	mu.Lock()
	defer mu.Unlock()
	for _, event := range c.queue.Close() {
		if event.Kind == ConnectRequest {
			event.ID.destroy()
		}
	}
}

// Take gives the oldest event to deliver, or fails with EAGAIN. Until deliver returns, no
// identifier can be destroyed or migrated, and it must call none.
func (c *Channel) Take(deliver func(*Event)) error {
	mu.Lock()
	defer mu.Unlock()
	event, ok := c.queue.Pop(nil)
	if !ok {
		return syscall.EAGAIN
	}
	switch event.Kind {
	case ConnectRequest:
		event.ID.channel = c
		event.Listener.listener.requestTaken()
	case Established, Rejected:
		event.ID.Owner.ShowQPState()
	case MulticastJoin:
		event.ID.completeJoin(&event)
	}
	event.Route = event.ID.route
	deliver(&event)
	return nil
}

func (c *Channel) push(event Event) { c.queue.Push(&event.Recipient().events, event) }

func (c *Channel) withdraw(id *ID) []Event { return c.queue.Discard(&id.events, nil) }

// Migrate moves the identifier to another channel, with the events that have not been taken.
func (id *ID) Migrate(to *Channel) {
	mu.Lock()
	defer mu.Unlock()
	for _, event := range id.channel.withdraw(id) {
		to.push(event)
	}
	id.channel = to
}

// Post raises an event of the program's own.
func (id *ID) Post(kind Kind, status int, cookie uint64) {
	mu.Lock()
	defer mu.Unlock()
	id.raise(Event{Kind: kind, Status: status, Cookie: cookie})
}

func (id *ID) raise(event Event) {
	if event.ID = id; id.state != destroyed {
		id.channel.push(event)
	}
}
