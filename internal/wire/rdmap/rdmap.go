// Package rdmap has the messages of the RDMA Protocol (RFC 5040 and 7306), the top
// layer of iWARP, and those that Weft adds between its own peers.
package rdmap

import (
	"encoding/binary"
	"errors"
)

// ErrLength means that a message of a fixed size has another.
var ErrLength = errors.New("the RDMAP message has the wrong length")

var be = binary.BigEndian

// An Opcode is a kind of message.
type Opcode uint8

// The opcodes. Those from OpImmediate to OpAtomicResponse are RFC 7306's.
const (
	OpWrite Opcode = iota
	OpReadRequest
	OpReadResponse
	OpSend
	OpSendInvalidate
	OpSendSE
	OpSendSEInvalidate
	OpTerminate
	OpImmediate
	OpImmediateSE
	OpAtomicRequest
	OpAtomicResponse

	OpNote Opcode = 0xF // Weft's own
)

// The queues of untagged messages.
const (
	SendQueue = iota
	RequestQueue
	TerminateQueue
	AtomicResponseQueue
	NoteQueue // Weft's own

	Queues
)

var queues = [16]uint8{
	OpReadRequest: RequestQueue, OpAtomicRequest: RequestQueue,
	OpTerminate: TerminateQueue, OpAtomicResponse: AtomicResponseQueue, OpNote: NoteQueue,
}

// IsStandard reports whether an RFC defines the opcode.
func (o Opcode) IsStandard() bool { return o <= OpAtomicResponse }

// Tagged reports whether the message travels in tagged segments.
func (o Opcode) Tagged() bool { return o == OpWrite || o == OpReadResponse }

// Queue returns the queue of an untagged message.
func (o Opcode) Queue() uint32 { return uint32(queues[o&opcodeMask]) }

// Control returns the control field for the opcode.
func (o Opcode) Control() Control { return version | Control(o) }

// A Control is the byte that RDMAP puts in each DDP header.
type Control uint8

const (
	versionMask = 0xC0
	version     = 0x40
	opcodeMask  = 0x0F
)

// Between Weft peers the reserved bits have a meaning.
const (
	WantsAck Control = 0x10
	HasImm   Control = 0x20 // a Send holds it in place of a key to invalidate; after a Write it follows as Immediate Data
)

// Opcode returns the kind of message.
func (c Control) Opcode() Opcode { return Opcode(c & opcodeMask) }

// VersionOK reports whether the RDMAP version is 1.
func (c Control) VersionOK() bool { return c&versionMask == version }
