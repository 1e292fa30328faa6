package rds

import "fmt"

// FrameLen is the length of a [Frame]'s header. Only Data has a payload.
const FrameLen = 16

// A Kind says what a [Frame] means.
type Kind uint8

// Frames from a flow's sender.
const (
	Data   Kind = iota + 1 // datagram number Seq, counted from 0
	Open                   // start a flow with whichever socket holds the port
	Resume                 // continue a flow with the socket that accepted it, and no other
	End                    // forget the flow
)

// Frames from a flow's receiver. Seq is the number of datagrams placed.
const (
	Ack    Kind = iota + 5 // Arg holds AckCongested and AckRewind
	Refuse                 // Arg is a Refusal
)

// Frames about the whole connection.
const (
	Resumed Kind = iota + 7 // every flow that the sender still has was named on this connection
	AckNow                  // acknowledge without delay; also serves as a heartbeat
	Ping                    // SrcPort is a token
	Pong                    // returns the token
	kindLimit
)

// Flags of an Ack.
const (
	AckCongested = 1 << iota // send no more until an Ack without this flag
	AckRewind                // send again from Seq
)

// Reasons of a Refuse.
const (
	Unbound   = iota + 1 // no socket holds the port
	Elsewhere            // a process that does not host the node holds the port
	Closed               // the flow's socket closed, having placed exactly Seq datagrams
	Unknown              // the flow's socket is gone, and so is its count
)

// A Frame is the header of a message between Weft nodes. The ports are those of
// the flow, whichever way the frame travels.
type Frame struct {
	Kind             Kind
	Arg              int // 24 bits; the payload's length for Data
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
	case f.Arg > MaxPayload:
		return Frame{}, tooLong(f.Arg)
	}
	return f, nil
}

// PayloadLen returns the length of the payload of the Data frame that starts b.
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
