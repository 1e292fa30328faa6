// Package provider is what a device implements to appear in packages verbs and
// cm. It also holds the plain types that verbs aliases. Every method is safe for
// concurrent use, and does what its namesake in package verbs documents.
package provider

import "context"

// A Device is an opened device.
type Device interface {
	Attr() DeviceAttr
	Port(port int) (PortAttr, error)
	Counters() Counters
	NextEvent(ctx context.Context) (Event, error)
	NewPD() (PD, error)
	NewCQ(size int, owner any) (CQ, error)
	// Flush sends what is being held back, because the process is about to exit.
	Flush()
	Close() error
	Connector
}

// A PD is a protection domain. An owner is what the object's events carry.
type PD interface {
	Register(buf []byte, addr uint64, access Access) (MR, error)
	NewMW(MWType) (MW, error)
	NewAH(AHAttr) (AH, error)
	NewSRQ(attr SRQAttr, owner any) (SRQ, error)
	NewQP(init QPInit, owner any) (QP, error)
	Close() error
}

// An MR is a memory region.
type MR interface {
	Keys() (lkey, rkey uint32)
	Reregister(pd PD, buf []byte, addr uint64, access Access) (MR, error)
	Deregister() error
}

// An MW is a memory window.
type MW interface {
	RKey() uint32
	Close() error
}

// An AH is an address handle: the way to a host or a multicast group, for UD sends.
type AH interface {
	Attr() AHAttr
	Close() error
}

// A CQ is a completion queue. It must not keep out, which may lie on a stack.
type CQ interface {
	Poll(out []WC) (int, error)
	Wait(ctx context.Context, out []WC) (int, error)
	Arm(solicitedOnly bool) error
	// Watch is Arm for a caller that may go on polling, and calls Rest before it sleeps. Completions
	// that came since the last notification, and are still there, count too.
	Watch(solicitedOnly bool) error
	Rest()
	Notified() <-chan struct{}
	// OnNotify has notifications call notify, which must not block, in place of that channel.
	OnNotify(notify func())
	// Purge removes a queue pair's completions.
	Purge(qpn uint32)
	Size() int
	Resize(size int) error
	Close() error
}

// An SRQ is a shared receive queue. PostRecv is as for a [QP].
type SRQ interface {
	PostRecv(list []RecvWR) (posted int, err error)
	Attr() SRQAttr
	SetLimit(limit int) error
	Resize(size int) error
	Close() error
}

// A QP is a queue pair. The posting methods must keep no pointer into the list
// or its buffers, which may lie on a stack.
type QP interface {
	Num() uint32
	PostSend(list []SendWR) (posted int, err error)
	PostRecv(list []RecvWR) (posted int, err error)
	// PostBatch is PostSend of the whole list, or of none of it.
	PostBatch(list []SendWR) error
	// CheckBatch only returns what PostBatch would. An OpBind holds a place for a PostBind.
	CheckBatch(list []SendWR) error
	// Progress does the work that is waiting on its link, for a caller that posts much and polls little.
	Progress()
	PostBind(mw MW, mr MR, bind Bind) (rkey uint32, err error)
	Modify(attr QPAttr, mask AttrMask) error
	Attr() QPAttr
	Link() string
	Err() error
	AttachMulticast(group GID) error
	DetachMulticast(group GID) error
	Close() error
}

// CheckOnly is a flag that has PostBind post nothing, and only report a refusal.
const CheckOnly SendFlags = 1 << 7

// QPInit describes a new queue pair. Its objects are of the same device.
type QPInit struct {
	Type           QPType
	SendCQ, RecvCQ CQ
	SRQ            SRQ // or nil
	Cap            QPCap
}

// A Handle is embedded in a public type to let Weft's other packages reach the
// provider's object without making that part of the API.
type Handle[T any] struct{ object T }

// Wrap is the reverse of [Unwrap].
func Wrap[T any](object T) Handle[T] { return Handle[T]{object} }

func (h Handle[T]) unwrap() T { return h.object }

// Unwrap returns the object behind a type that embeds a [Handle].
func Unwrap[T any](public interface{ unwrap() T }) T { return public.unwrap() }
