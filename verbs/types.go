package verbs

import "github.com/weft-rdma/weft/internal/provider"

// Access is a set of rights to memory. Reading locally is always allowed.
type Access = provider.Access

// The rights. RemoteWrite and RemoteAtomic need LocalWrite too.
const (
	LocalWrite   = provider.LocalWrite // by receives, Reads and atomics
	RemoteWrite  = provider.RemoteWrite
	RemoteRead   = provider.RemoteRead
	RemoteAtomic = provider.RemoteAtomic
	WindowBind   = provider.WindowBind
	RemoteAccess = provider.RemoteAccess // the three remote rights
)

// An SGE is one buffer of a request: Buf, and the LKey of the region that holds
// it. [MR.SGE] makes one. A request with the [Inline] flag needs no region.
type SGE = provider.SGE

// A SendWR is a request for [QP.PostSend]. Its zero value is an empty Send.
//
//	ID          returned in the completion
//	Op, Flags   an [Opcode] and [SendFlags]
//	SGL         the buffers: gathered, or scattered into by a Read; 8 bytes for an atomic's old value
//	RemoteAddr  Write, Read and atomics: the peer's [MR.Addr], plus an offset
//	RKey        for those, the peer's [MR.RKey]; for the two invalidates, the key to revoke
//	Imm         the immediate data
//	Compare     what OpCompareSwap expects
//	Operand     what OpFetchAdd adds, or OpCompareSwap stores
//	AH, RemoteQPN, QKey   the destination of a UD send
type SendWR = provider.SendWR

// A RecvWR is a request for [QP.PostRecv]: an ID for the completion, and the buffers SGL.
type RecvWR = provider.RecvWR

// An Opcode says what a request does, or what a completion is for.
type Opcode = provider.Opcode

// UC has the Sends and Writes, and UD the first two.
const (
	OpSend            = provider.OpSend
	OpSendImm         = provider.OpSendImm
	OpSendInvalidate  = provider.OpSendInvalidate // also revokes the peer's window RKey, of type 2
	OpWrite           = provider.OpWrite
	OpWriteImm        = provider.OpWriteImm // also completes a receive at the peer, whose buffers it leaves alone
	OpRead            = provider.OpRead
	OpFetchAdd        = provider.OpFetchAdd
	OpCompareSwap     = provider.OpCompareSwap
	OpAtomicWrite     = provider.OpAtomicWrite     // a Write of 8 aligned bytes, which the peer never sees half done
	OpLocalInvalidate = provider.OpLocalInvalidate // revokes our own window RKey, of type 2

	// Only in completions.
	OpBind         = provider.OpBind
	OpRecv         = provider.OpRecv
	OpRecvWriteImm = provider.OpRecvWriteImm
)

// SendFlags change how a request is done.
type SendFlags = provider.SendFlags

// The flags of a request.
const (
	// Unsignalled gives no completion unless the request fails. It keeps its place in
	// the send queue until a later, signalled one completes.
	Unsignalled = provider.Unsignalled
	Fence       = provider.Fence     // starts only after earlier Reads and atomics have finished
	Solicited   = provider.Solicited // wakes a receiver that armed its CQ for solicited completions only
	Inline      = provider.Inline    // a small Send or Write is copied while it is posted, from any memory
)

// A WC is a work completion.
//
//	ID       the request's
//	Err      nil on success; otherwise it names the cause, and errors.Is(Err, Status) holds
//	Status   a [Status]
//	Op       the request's, or OpRecv or OpRecvWriteImm
//	QPN      the local queue pair
//	Len      bytes moved; for a UD receive, [GRHLen] more
//	Flags    [WCFlags]
//	Imm      with WithImm the immediate data, and with WithInvalidate the revoked key
//	SrcQPN, SrcLID   the sender of a UD message
//
// After a failure only the first five are valid.
type WC = provider.WC

// WCFlags say which optional parts of a completion are valid.
type WCFlags = provider.WCFlags

// The flags of a completion.
const (
	WithImm        = provider.WithImm
	WithInvalidate = provider.WithInvalidate
	WithGRH        = provider.WithGRH // the first GRHLen bytes of a UD receive hold the sender's and our GID
)

// A Status is the outcome of a request, with libibverbs' values. It is also an error.
type Status = provider.Status

// The statuses of InfiniBand.
const (
	StatusSuccess              = provider.StatusSuccess
	StatusLocalLength          = provider.StatusLocalLength // a receive was too short, or a UD send longer than the MTU
	StatusLocalOperation       = provider.StatusLocalOperation
	StatusLocalProtection      = provider.StatusLocalProtection // a local key, range or right was wrong
	StatusFlushed              = provider.StatusFlushed         // the queue pair had failed
	StatusBindError            = provider.StatusBindError
	StatusBadResponse          = provider.StatusBadResponse
	StatusLocalAccess          = provider.StatusLocalAccess
	StatusRemoteInvalidRequest = provider.StatusRemoteInvalidRequest
	StatusRemoteAccess         = provider.StatusRemoteAccess // a remote key, range or right was wrong
	StatusRemoteOperation      = provider.StatusRemoteOperation
	StatusRetryExceeded        = provider.StatusRetryExceeded    // the peer is gone, or was never there
	StatusRNRRetryExceeded     = provider.StatusRNRRetryExceeded // the peer posted no receive in time
)

// A QPType is a transport service.
type QPType = provider.QPType

// The services.
const (
	RC = provider.RC // reliable connected
	UC = provider.UC // unreliable connected: a message that cannot be placed is dropped
	UD = provider.UD // unreliable datagrams of up to the MTU, to any queue pair
)

// A State is a queue pair's state.
type State = provider.State

// The states.
const (
	StateReset = provider.StateReset
	StateInit  = provider.StateInit // receives may be posted
	StateRTR   = provider.StateRTR  // ready to receive
	StateRTS   = provider.StateRTS  // ready to send
	StateSQD   = provider.StateSQD  // no new request starts
	StateSQE   = provider.StateSQE  // UC and UD: a send failed, and receiving goes on
	StateError = provider.StateError
)

// QPCap is the size of a queue pair: SendWR and RecvWR requests outstanding (by
// default 128 each), SendSGE and RecvSGE buffers in one (4), and Inline bytes (64).
// A zero field takes its default.
type QPCap = provider.QPCap

// QPAttr holds a queue pair's attributes, in InfiniBand's encodings.
//
//	State, Port, PKeyIndex
//	Access          what the peer may do through this queue pair
//	QKey            UD: datagrams with another are dropped
//	Dest, DestQPN   the peer
//	MTU             in bytes
//	SendPSN         must equal the peer's RecvPSN
//	RecvPSN
//	IRD, ORD        Reads and atomics in flight from and to the peer; ours beyond ORD wait
//	MinRNRTimer     how long the peer waits after finding no receive: 1 is 0.01 ms, 12 is 0.64 ms, 31 is 492 ms
//	RNRRetry        how often we then try again: 0 to 6, or [RNRRetryForever]
//	Timeout         4.096 µs times 2 to this power; 0 is for ever
//	RetryCount      0 to 7 more such waits for a queue pair that does not answer
type QPAttr = provider.QPAttr

// An AttrMask selects fields of a [QPAttr].
type AttrMask = provider.AttrMask

// One for each field.
const (
	AttrState         = provider.AttrState
	AttrPort          = provider.AttrPort
	AttrPKeyIndex     = provider.AttrPKeyIndex
	AttrAccess        = provider.AttrAccess
	AttrQKey          = provider.AttrQKey
	AttrDest          = provider.AttrDest
	AttrDestQPN       = provider.AttrDestQPN
	AttrMTU           = provider.AttrMTU
	AttrRecvPSN       = provider.AttrRecvPSN
	AttrSendPSN       = provider.AttrSendPSN
	AttrIRD           = provider.AttrIRD
	AttrORD           = provider.AttrORD
	AttrMinRNRTimer   = provider.AttrMinRNRTimer
	AttrRNRRetry      = provider.AttrRNRRetry
	AttrTimeout       = provider.AttrTimeout
	AttrRetryCount    = provider.AttrRetryCount
	AttrNotifyDrained = provider.AttrNotifyDrained // asks for EventSQDrained on going to SQD
)

// Numbers with a meaning of their own.
const (
	MulticastQPN    = provider.MulticastQPN    // the RemoteQPN of a send to a multicast group
	GRHLen          = provider.GRHLen          // a UD message lands this far into its receive
	RNRRetryForever = provider.RNRRetryForever // an RNRRetry that never gives up
)

// A GID is the global address of a port or a multicast group.
type GID = provider.GID

// AHAttr is an address: a LID, or a GID, which wins unless it is zero. With a GID,
// GIDIndex says which of the local port's is the source.
type AHAttr = provider.AHAttr

// An AH is an address handle, for UD sends. It has the methods Attr and Close.
type AH = provider.AH

// SRQAttr is the size of a shared receive queue: WR receives (by default 128) of
// SGE buffers (4). Limit is as for [SRQ.SetLimit].
type SRQAttr = provider.SRQAttr

// An MWType is the kind of a memory window.
type MWType = provider.MWType

// The kinds of window.
const (
	MWType1 = provider.MWType1 // serves any queue pair of its domain, and can be bound again at any time
	MWType2 = provider.MWType2 // serves the queue pair that bound it, until it is invalidated
)

// A Bind says what a memory window is to expose.
//
//	ID, Flags   as in a [SendWR]
//	Buf         part of the region; empty to unbind a window of type 1
//	Access      remote rights
//	ZeroBased   type 2: the peer's addresses are offsets into Buf, instead of the region's
//	RKey        type 2: a key that differs from the window's in its low byte only; 0 picks the next
type Bind = provider.Bind

// DeviceAttr describes a device: its Name, GUID and Ports, and limits such as MaxQP and MaxWR.
type DeviceAttr = provider.DeviceAttr

// PortAttr describes a port: State, LinkLayer, LID, MTU, MaxMessage, and the tables GIDs and PKeys.
type PortAttr = provider.PortAttr

// A PortState is a port's logical state.
type PortState = provider.PortState

// The states of a port.
const (
	PortDown   = provider.PortDown
	PortInit   = provider.PortInit
	PortArmed  = provider.PortArmed
	PortActive = provider.PortActive
)

// Counters are totals over all the queue pairs that an opened device has had.
//
//	Sends, Writes, Reads, Atomics, BytesPosted   requests posted
//	Receives, BytesReceived                      receives completed
//	MappedCopies, CrossProcessCopies             one-sided requests that took a direct path
//	RNRNaksSent, RNRNaksReceived                 a Send found no receive posted
//	Dropped                                      UC and UD messages that arrived and were discarded
//	Errors                                       queue pairs that failed
type Counters = provider.Counters

// An EventKind says what an asynchronous event reports.
type EventKind = provider.EventKind

// The kinds of event.
const (
	EventCQOverflow     = provider.EventCQOverflow     // the CQ is unusable from now on
	EventQPFatal        = provider.EventQPFatal        // the queue pair failed, for a cause that no request explains
	EventQPRequestError = provider.EventQPRequestError // the peer made an invalid request
	EventQPAccessError  = provider.EventQPAccessError  // the peer broke the rules of a region
	EventEstablished    = provider.EventEstablished    // the first message reached a queue pair in RTR
	EventSQDrained      = provider.EventSQDrained      // in SQD, nothing is in flight any more
	EventSRQLimit       = provider.EventSRQLimit       // fewer receives are left than the limit
	EventLastWQE        = provider.EventLastWQE        // a failed queue pair will take no more from its SRQ
	EventPortError      = provider.EventPortError      // the port has gone down, which only [Faults] make it do
	EventPortActive     = provider.EventPortActive     // it is up again
)
