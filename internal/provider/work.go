package provider

// Access is a set of rights to memory, with libibverbs' values.
type Access uint32

// Reading locally is always allowed.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	RemoteAtomic
	WindowBind

	RemoteAccess = RemoteWrite | RemoteRead | RemoteAtomic
)

// An Opcode says what a request does, or what a completion is for.
type Opcode uint8

// The last three appear only in completions.
const (
	OpSend Opcode = iota
	OpSendImm
	OpSendInvalidate
	OpWrite
	OpWriteImm
	OpRead
	OpFetchAdd
	OpCompareSwap
	OpAtomicWrite
	OpLocalInvalidate
	OpBind
	OpRecv
	OpRecvWriteImm
)

func (o Opcode) String() string {
	return name(o, "opcode", "Send", "Send with immediate", "Send with Invalidate", "Write", "Write with immediate",
		"Read", "fetch-add", "compare-swap", "atomic Write", "local invalidate", "window bind", "receive", "receive of a Write with immediate")
}

// SendFlags change how a request is done.
type SendFlags uint8

// The flags of a request.
const (
	Unsignalled SendFlags = 1 << iota
	Fence
	Solicited
	Inline
)

// An SGE is one buffer of a request. It lies within the region that LKey names.
type SGE struct {
	Buf  []byte
	LKey uint32
}

// A SendWR is a request for a send queue.
type SendWR struct {
	ID    uint64 // returned in the completion
	Op    Opcode
	Flags SendFlags
	SGL   []SGE // gathered, or scattered into by a Read; 8 bytes for an atomic's old value

	RemoteAddr uint64 // Write, Read and atomics
	RKey       uint32 // the same, and the key that OpSendInvalidate or OpLocalInvalidate revokes
	Imm        uint32 // OpSendImm and OpWriteImm

	Compare uint64 // OpCompareSwap
	Operand uint64 // what OpFetchAdd adds, or OpCompareSwap stores

	AH        AH     // UD
	RemoteQPN uint32 // UD
	QKey      uint32 // UD; with the top bit set, the sender's own is used
}

// A RecvWR is a request for a receive queue.
type RecvWR struct {
	ID  uint64 // returned in the completion
	SGL []SGE
}

// An MWType is the kind of a memory window.
type MWType uint8

// The kinds of window.
const (
	MWType1 MWType = 1
	MWType2 MWType = 2
)

// A Bind says what a memory window is to expose.
type Bind struct {
	ID        uint64 // returned in the completion
	Flags     SendFlags
	Buf       []byte // part of the region; empty to unbind a window of type 1
	Access    Access // remote rights
	ZeroBased bool   // type 2: the peer's addresses are offsets into Buf
	RKey      uint32 // type 2: a key that differs from the window's in its low byte only; 0 picks the next
}

// WCFlags say which optional parts of a completion are valid.
type WCFlags uint8

// The flags of a completion.
const (
	WithImm WCFlags = 1 << iota
	WithInvalidate
	WithGRH
)

// A WC is a work completion. After a failure only ID, Err, Status, Op and QPN are valid.
type WC struct {
	ID  uint64
	Err error // nil on success; otherwise it names the cause, and errors.Is(Err, Status) holds

	Len    uint32 // bytes moved; for a UD receive, 40 more
	Imm    uint32 // with WithImm the immediate data, and with WithInvalidate the revoked key
	QPN    uint32 // the local queue pair
	SrcQPN uint32 // the sender of a received message
	SrcLID uint16 // UD
	Status Status
	Op     Opcode
	Flags  WCFlags
}

// A Status is the outcome of a request, with libibverbs' values. It is also an error.
type Status uint8

// The statuses that a completion can have.
const (
	StatusSuccess              Status = 0
	StatusLocalLength          Status = 1
	StatusLocalOperation       Status = 2
	StatusLocalProtection      Status = 4
	StatusFlushed              Status = 5
	StatusBindError            Status = 6
	StatusBadResponse          Status = 7
	StatusLocalAccess          Status = 8
	StatusRemoteInvalidRequest Status = 9
	StatusRemoteAccess         Status = 10
	StatusRemoteOperation      Status = 11
	StatusRetryExceeded        Status = 12
	StatusRNRRetryExceeded     Status = 13
)

func (s Status) Error() string {
	return name(s, "status", "success", "local length error", "local QP operation error", "", "local protection error",
		"flushed", "window bind error", "bad response", "local access error", "remote invalid request",
		"remote access error", "remote operation error", "transport retries exceeded", "RNR retries exceeded")
}
