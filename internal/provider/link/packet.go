package link

import (
	"fmt"

	"github.com/weft-rdma/weft/internal/inject"
	"github.com/weft-rdma/weft/internal/provider"
)

// An Op is a kind of packet.
type Op uint8

// Requests are numbered by Seq, a message at a time. A message is one packet or
// more, from First to Last. A sender finishes one message before it starts
// another, though between native peers it may abandon one, and control packets
// may come anywhere.
const (
	Send        Op = iota + 1 // Offset; with HasImm or Invalidates, Imm
	Write                     // Offset, RKey, Addr, Length; with HasImm, Imm
	Read                      // RKey, Addr, Length, Tag, TagAddr
	FetchAdd                  // RKey, Addr, Operand, Tag
	CompareSwap               // RKey, Addr, Compare, Operand, Tag

	ReadResponse   // Tag, TagAddr
	AtomicResponse // Tag, and the old value in Operand

	Ack        // Ack
	AckRequest // no fields
	Nak        // Seq, Fault, RNRTimer
	Ready      // no fields: a receive was posted after a Nak for NoReceive
	Disconnect // Fault, which is 0 if the program asked for it; on a shared link, the sender's first Seq

	Datagram // RKey is the Q_Key and Tag the source LID; with HasImm, Imm. The payload starts with a GRH.
)

// IsRequest reports whether packets of this kind are numbered.
func (o Op) IsRequest() bool { return o >= Send && o <= CompareSwap }

// Flags qualify a packet.
type Flags uint8

// Every packet of a message has the same flags, apart from First, Last and HasAck.
// A receiver relies on the others, and on Imm, only in the last one.
const (
	First Flags = 1 << iota
	Last
	Solicited
	HasImm
	Invalidates // Imm is the key
	WantsAck
	HasAck     // a request that also does the work of an Ack
	Unreliable // from a UC queue pair; carried only by links that serve many queue pairs
)

// A Packet is a header. The fields that its Op does not list may hold anything.
type Packet struct {
	Op       Op
	Flags    Flags
	Fault    Fault
	RNRTimer uint8

	Src, Dst uint32 // queue pair numbers; a link of a single queue pair need not carry them
	Seq      uint32
	Ack      uint32 // every request before this number has been carried out

	Imm    uint32
	Offset uint32 // of this payload in its message
	RKey   uint32
	Length uint32 // of a Read; for a Write, what is known to remain, this payload included
	Addr   uint64 // of this payload

	// A response repeats its request's Tag, and its TagAddr plus the offset of the payload.
	Tag     uint32
	TagAddr uint64

	Compare, Operand uint64
}

// A Fault is why a responder turned a request down.
type Fault uint8

// The first three are worth a retry between native peers.
const (
	NoReceive Fault = iota + 1
	NotReady        // the queue pair is not yet in RTR, or is connected to another
	OutOfSequence

	UnknownKey
	OutOfBounds
	Forbidden // by the rights of the region or of the queue pair
	WrongDomain
	CannotInvalidate
	TooLong // for the receive
	Misaligned
	TooManyReads
	Malformed
	ResponderFault // its own receive was bad, or its queue pair failed
	Gone

	// These are injected, and all but the last are worth a retry.
	InjectedRNR // no Ready follows
	InjectedPortDown
	InjectedDeath   // the responder acts as if the requester had died
	InjectedFailure // as Gone
)

var faults = [...]struct {
	status provider.Status
	text   string
}{
	NoReceive:        {provider.StatusRNRRetryExceeded, "no receive is posted"},
	NotReady:         {provider.StatusRetryExceeded, "the queue pair is not yet in RTR, or is connected to another"},
	Gone:             {provider.StatusRetryExceeded, "the queue pair does not exist, was closed or has failed"},
	OutOfSequence:    {provider.StatusRetryExceeded, "the receiver's RecvPSN is not the sender's SendPSN"},
	UnknownKey:       {provider.StatusRemoteAccess, "the key is unknown or was revoked"},
	OutOfBounds:      {provider.StatusRemoteAccess, "the range is outside the region"},
	Forbidden:        {provider.StatusRemoteAccess, "the region or the queue pair lacks the access right"},
	WrongDomain:      {provider.StatusRemoteAccess, "the key belongs to another protection domain or queue pair"},
	CannotInvalidate: {provider.StatusRemoteAccess, "the key to invalidate is not that of a bound window of type 2"},
	TooLong:          {provider.StatusRemoteInvalidRequest, "the message is longer than the receive"},
	Misaligned:       {provider.StatusRemoteInvalidRequest, "an atomic's address is not a multiple of 8"},
	TooManyReads:     {provider.StatusRemoteInvalidRequest, "more Reads and atomics are in flight than the responder's IRD"},
	Malformed:        {provider.StatusRemoteInvalidRequest, "the request breaks the protocol"},
	ResponderFault:   {provider.StatusRemoteOperation, "the queue pair failed at its own end"},
	InjectedRNR:      {provider.StatusRNRRetryExceeded, "it is not ready to receive"},
	InjectedPortDown: {provider.StatusRetryExceeded, "its port is down"},
	InjectedDeath:    {provider.StatusRetryExceeded, "it takes this end for dead"},
	InjectedFailure:  {provider.StatusRetryExceeded, "its queue pair has failed"},
}

func (f Fault) known() Fault {
	if f == 0 || int(f) >= len(faults) {
		return ResponderFault
	}
	return f
}

// Status returns the status with which the request fails.
func (f Fault) Status() provider.Status { return faults[f.known()].status }

func (f Fault) String() string { return faults[f.known()].text }

// Err returns the fault as the requester reports it.
func (f Fault) Err() error {
	if f.known() >= InjectedRNR {
		return fmt.Errorf("the peer says that %v (%w)", f, inject.ErrInjected)
	}
	return fmt.Errorf("the peer says that %v", f)
}
