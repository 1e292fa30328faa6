package rds

import "fmt"

// FrameLen is the length of a [Frame]'s header.
const FrameLen = 16

// A Kind says what a [Frame] means.
type Kind uint8

// Frames from a flow's sender. Its records, Data and Step, are numbered together from 0.
const (
	Data   Kind = iota + 1 // record Seq, a datagram
	Open                   // start a flow with whichever socket holds the port
	Resume                 // continue a flow with the socket that accepted it, and no other
	End                    // forget the flow
	Step                   // record Seq, a [StepHeader] and its payload
	Got                    // the answers to the records before Seq have arrived
	AckNow                 // acknowledge without delay; with no ports, a heartbeat
	Ping                   // to port 0; Seq is a token
)

// Frames from a flow's receiver.
const (
	Ack    Kind = iota + 9 // Seq records are placed; Arg holds flags
	Refuse                 // Arg is the reason
	Result                 // what step Seq read
	Denied                 // step Seq was refused; Arg is a [Denial]
	Query                  // End the flow if you have forgotten it
	Pong                   // returns a Ping's ports and token
	kindLimit
)

// Flags of an Ack.
const (
	AckCongested = 1 << iota // send no more until an Ack without this flag
	AckRewind                // send again from Seq
	AckAnswers               // answers are kept until a Got
)

// Reasons of a Refuse.
const (
	Unbound   = iota + 1 // no socket holds the port
	Elsewhere            // a process that has not attached to the node holds the port
	Closed               // the flow's socket closed, having placed exactly Seq records
	Unknown              // the flow's socket is gone, and so is its count
)

// A Frame is the header of a message between Weft nodes. The ports are those of
// the flow, whichever way the frame travels.
type Frame struct {
	Kind             Kind
	Arg              int // 24 bits; the payload's length for Data, Step and Result
	SrcPort, DstPort uint16
	Flow             uint32 // tells a flow from earlier ones between the same ports
	Seq              uint32 // the low bits
}

// ParseFrame decodes the header that starts b.
func ParseFrame(b []byte) (Frame, error) {
	if len(b) < FrameLen {
		return Frame{}, ErrTruncated
	}
	f := Frame{
		Kind: Kind(b[0]), Arg: PayloadLen(b),
		SrcPort: be.Uint16(b[4:]), DstPort: be.Uint16(b[6:]), Flow: be.Uint32(b[8:]), Seq: be.Uint32(b[12:]),
	}
	switch {
	case f.Kind == 0 || f.Kind >= kindLimit:
		return Frame{}, fmt.Errorf("unknown frame kind %d", f.Kind)
	case f.Arg > MaxPayload && (f.Kind != Step || f.Arg > MaxPayload+StepLen):
		return Frame{}, tooLong(f.Arg)
	}
	return f, nil
}

// IsRecord reports whether the frame's sender keeps it until it is acknowledged.
func (f *Frame) IsRecord() bool { return f.Kind == Data || f.Kind == Step }

// Len returns the length of the frame with its payload.
func (f *Frame) Len() int {
	if f.IsRecord() || f.Kind == Result {
		return FrameLen + f.Arg
	}
	return FrameLen
}

// Route returns the port at which the frame starts, and the one that it is for.
func (f *Frame) Route() (from, to uint16) {
	if f.Kind >= Ack {
		return f.DstPort, f.SrcPort
	}
	return f.SrcPort, f.DstPort
}

// PayloadLen returns the length of the payload of the record that starts b.
func PayloadLen(b []byte) int { return int(be.Uint32(b) & (1<<24 - 1)) }

// Put encodes the header into the first FrameLen bytes of b.
func (f *Frame) Put(b []byte) {
	be.PutUint64(b[8:], uint64(f.Flow)<<32|uint64(f.Seq))
	be.PutUint64(b, uint64(f.Kind)<<56|uint64(f.Arg)<<32|uint64(f.SrcPort)<<16|uint64(f.DstPort))
}

// Run measures the whole Data frames at the start of b that belong to f's flow
// and are numbered consecutively from f.Seq.
func (f *Frame) Run(b []byte) (frames, bytes int) {
	ports, seq := uint32(f.SrcPort)<<16|uint32(f.DstPort), f.Seq
	for rest := b; len(rest) >= FrameLen; rest = b[bytes:] {
		n := PayloadLen(rest)
		if Kind(rest[0]) != Data || n > min(len(rest)-FrameLen, MaxPayload) ||
			be.Uint32(rest[4:]) != ports || be.Uint32(rest[8:]) != f.Flow || be.Uint32(rest[12:]) != seq {
			break
		}
		frames, bytes, seq = frames+1, bytes+FrameLen+n, seq+1
	}
	return frames, bytes
}

// RecordsToOnePort measures the whole records at the start of b that are for the same port.
func RecordsToOnePort(b []byte) (port uint16, bytes int) {
	for rest := b; len(rest) >= FrameLen; rest = b[bytes:] {
		kind, n, to := Kind(rest[0]), PayloadLen(rest), be.Uint16(rest[6:])
		if kind != Data && kind != Step || n > min(len(rest)-FrameLen, MaxPayload) || bytes > 0 && to != port {
			break
		}
		port, bytes = to, bytes+FrameLen+n
	}
	return port, bytes
}
