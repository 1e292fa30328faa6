package provider

import (
	"cmp"
	"math/bits"
	"strings"
)

// A QPType is a transport service.
type QPType uint8

// The services.
const (
	RC QPType = iota
	UC
	UD
)

func (t QPType) String() string { return name(t, "type", "RC", "UC", "UD") }

// A State is a queue pair's state, with libibverbs' values.
type State uint8

// The states.
const (
	StateReset State = iota
	StateInit
	StateRTR
	StateRTS
	StateSQD
	StateSQE
	StateError
)

func (s State) String() string {
	return name(s, "state", "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERROR")
}

// QPCap is the size of a queue pair's queues and requests.
type QPCap struct {
	SendWR, RecvWR   int // requests outstanding
	SendSGE, RecvSGE int // buffers in one request
	Inline           int // bytes in an inline request
}

// The default sizes of queues and requests.
const (
	DefaultWR  = 128
	DefaultSGE = 4

	defaultInline = 64
)

// WithDefaults fills in the fields that are zero.
func (c QPCap) WithDefaults() QPCap {
	return QPCap{
		cmp.Or(c.SendWR, DefaultWR), cmp.Or(c.RecvWR, DefaultWR),
		cmp.Or(c.SendSGE, DefaultSGE), cmp.Or(c.RecvSGE, DefaultSGE), cmp.Or(c.Inline, defaultInline),
	}
}

// SRQAttr is the size of a shared receive queue.
type SRQAttr struct {
	WR    int // receives posted
	SGE   int // buffers in one receive
	Limit int // EventSRQLimit is raised once, when fewer receives than this are left; 0 for never
}

// AHAttr is the address of a port, or of a multicast group.
type AHAttr struct {
	LID      uint16
	GID      GID // wins over LID unless it is zero
	GIDIndex int // which of the local port's GIDs is the source, when GID is given
}

// Numbers with a meaning of their own.
const (
	MulticastQPN    = 0xFFFFFF
	GRHLen          = 40
	GRHSource       = 8 // the offsets of its two GIDs
	GRHDestination  = 24
	RNRRetryForever = 7
)

// QPAttr holds a queue pair's attributes, in InfiniBand's encodings.
type QPAttr struct {
	State     State
	Port      int
	PKeyIndex int
	Access    Access // what the peer may do through this queue pair
	QKey      uint32 // UD: datagrams with another are dropped

	Dest    AHAttr
	DestQPN uint32
	MTU     int    // in bytes: 256, 512, 1024, 2048 or 4096
	RecvPSN uint32 // must equal the peer's SendPSN
	SendPSN uint32

	IRD int // Reads and atomics that the peer may have in flight
	ORD int // our own; further ones wait

	MinRNRTimer uint8 // how long the peer waits after finding no receive: 1 is 0.01 ms, 12 is 0.64 ms, 31 is 492 ms, 0 is 655 ms
	RNRRetry    uint8 // 0 to 6, or RNRRetryForever
	Timeout     uint8 // 4.096 µs times 2 to this power; 0 is for ever
	RetryCount  uint8 // 0 to 7 more such waits for a queue pair that does not answer
}

// DefaultAttr returns the attributes that suit most uses, with no peer.
func DefaultAttr(reads int) QPAttr {
	return QPAttr{
		Port: 1, Access: RemoteAccess, MTU: 4096, IRD: reads, ORD: reads,
		MinRNRTimer: 12, RNRRetry: RNRRetryForever, Timeout: 18, RetryCount: 7,
	}
}

// An AttrMask selects fields of a [QPAttr].
type AttrMask uint32

// One for each field. AttrNotifyDrained asks for EventSQDrained on going to SQD.
const (
	AttrState AttrMask = 1 << iota
	AttrPort
	AttrPKeyIndex
	AttrAccess
	AttrQKey
	AttrDest
	AttrDestQPN
	AttrMTU
	AttrRecvPSN
	AttrSendPSN
	AttrIRD
	AttrORD
	AttrMinRNRTimer
	AttrRNRRetry
	AttrTimeout
	AttrRetryCount
	AttrNotifyDrained
)

func (m AttrMask) String() string {
	var names []string
	for ; m != 0; m &= m - 1 {
		names = append(names, name(uint8(bits.TrailingZeros32(uint32(m))), "bit",
			"State", "Port", "PKeyIndex", "Access", "QKey", "Dest", "DestQPN", "MTU", "RecvPSN", "SendPSN",
			"IRD", "ORD", "MinRNRTimer", "RNRRetry", "Timeout", "RetryCount", "NotifyDrained"))
	}
	return strings.Join(names, ", ")
}

// Required returns the attributes that take a queue pair one step up, to INIT,
// RTR or RTS.
func Required(t QPType, to State) AttrMask {
	const path = AttrDest | AttrDestQPN | AttrMTU | AttrRecvPSN
	return AttrState | [...][StateRTS + 1]AttrMask{
		RC: {
			StateInit: AttrPort | AttrPKeyIndex | AttrAccess,
			StateRTR:  path | AttrIRD | AttrMinRNRTimer,
			StateRTS:  AttrSendPSN | AttrORD | AttrRNRRetry | AttrTimeout | AttrRetryCount,
		},
		UC: {StateInit: AttrPort | AttrPKeyIndex | AttrAccess, StateRTR: path, StateRTS: AttrSendPSN},
		UD: {StateInit: AttrPort | AttrPKeyIndex | AttrQKey, StateRTS: AttrSendPSN},
	}[t][to]
}
