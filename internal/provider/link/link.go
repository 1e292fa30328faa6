// Package link is the boundary between the queue pairs of a software device and
// what carries their packets. A link moves packets in order, and knows nothing
// of keys, queues or completions. Its [Owner] decides what they mean.
//
// # Locks
//
// A [Source]'s lock is taken first, then an owner's, and last whatever a link
// takes in Begin. So a link never calls an owner between Begin and End, or from
// any other method of [Link]; and those methods never wait for a source.
package link

import "github.com/weft-rdma/weft/internal/provider"

// A Link is the sending half of a way to a peer. Its owners call it with their own lock held.
type Link interface {
	// Begin starts a batch of packets, and End sends them on their way.
	Begin()
	End()

	// Reserve starts a packet within a batch, and returns the room for its
	// payload, which the caller fills and then commits. The room may be less
	// than size, but is empty only if size is 0, and a datagram is never split.
	// Last is not yet set in p: the packet is the last of its message if the room
	// is all of size. A reservation that is not committed has no effect.
	//
	// If ok is false the link is full or not yet up, and will call owner.Resume.
	Reserve(owner Owner, p *Packet, size int) (room []byte, ok bool)
	Commit()

	// Tell sends an Ack, a Nak or a Disconnect, outside a batch, however full the
	// link is. It is for an owner's last words.
	Tell(p *Packet)

	// Detach ends the owner's use of the link. What was committed is still sent.
	// Calls to the owner may follow for a while, and it must ignore them.
	Detach(owner Owner)

	Traits() Traits

	// Source returns what to poll for the peer's packets, or nil.
	Source() *Source

	// String names the peer for error messages, such as "192.0.2.1:7471" or "process 1234 on this host".
	String() string
}

// Traits are what a link and its peer can do. They never change.
type Traits struct {
	Name string // "shm", "iwarp" or "udp"

	// Native means that the peer is Weft: it acknowledges, reports errors to the
	// requester and retries. Otherwise a request is complete once it is sent, and
	// Nak is the only control packet, which is always fatal.
	Native bool

	// RFC7306 means that a peer that is not native has atomics and Write with immediate.
	RFC7306 bool
}

// An Owner is a queue pair.
type Owner interface {
	// Enter and Leave surround calls of Receive. They hold the owner's lock, so one
	// pair should serve a run of packets. The owner may send from any of the three.
	Enter()
	Leave(r *Round)

	// Receive handles a packet, and keeps neither it nor its payload. The packet's
	// fields are the peer's word, and the owner checks them.
	Receive(r *Round, from Link, p *Packet, payload []byte)

	// Resume says that a link that refused a Reserve may have room. It may be spurious.
	Resume()

	// Acknowledge sends the acknowledgement that the owner put off with [Round.Defer].
	Acknowledge()

	// Broken says that nothing more will cross the link, after all that did was received.
	Broken(from Link, cause *Break)
}

// A Break is why a link ended.
type Break struct {
	// Status is for the oldest request that is outstanding: StatusRetryExceeded,
	// unless the peer said why it hung up.
	Status provider.Status

	Orderly bool   // the peer closed the connection, between two messages
	Cause   string // a clause, such as "the connection was reset; the peer probably exited or was killed"
	Kind    error  // what the cause matches, or nil
}

// Err returns the cause as an error.
func (b *Break) Err() error { return provider.Errorf(b.Kind, "%s", b.Cause) }

// A Directory finds the queue pairs of a device, for links that serve many.
type Directory interface {
	// Owner returns nil if there is no such queue pair.
	Owner(qpn uint32) Owner

	// Members returns the queue pairs that are attached to a multicast group. The slice is never changed.
	Members(group provider.GID) []Owner
}
