package transfer

import "encoding/binary"

// A frame is one datagram: the magic, a kind, padding, the stream's id, a position, and a body.
type frame struct {
	kind     kind
	stream   streamID
	position uint64 // how many bytes of the stream come before this frame
	body     []byte
}

// A streamID tells a sender from an earlier one that had the same address.
type streamID uint64

type kind uint8

const (
	// From the sender.
	kindOpen kind = 1 + iota
	kindData
	kindEnd
	kindSenderAlive
	kindSenderFailed // the body says why

	// From the receiver.
	kindAccept
	kindRefuse // the body says why
	kindConfirm
	kindReceiverAlive
	kindReceiverFailed // the body says why
)

const (
	magic        = "weft/1"
	headerLen    = 24
	maxReasonLen = 1024
)

var be = binary.BigEndian

// parseFrame reports false for a datagram of some other protocol. The body aliases b.
func parseFrame(b []byte) (f frame, ok bool) {
	if len(b) < headerLen || string(b[:len(magic)]) != magic {
		return frame{}, false
	}
	f = frame{kind: kind(b[len(magic)]), stream: streamID(be.Uint64(b[8:])), position: be.Uint64(b[16:]), body: b[headerLen:]}
	return f, kindOpen <= f.kind && f.kind <= kindReceiverFailed
}

func (f frame) append(b []byte) []byte {
	b = append(append(b, magic...), byte(f.kind), 0)
	return append(be.AppendUint64(be.AppendUint64(b, uint64(f.stream)), f.position), f.body...)
}

func (f frame) reason() string { return string(f.body[:min(len(f.body), maxReasonLen)]) }
