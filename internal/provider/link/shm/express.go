package shm

import (
	"unsafe"

	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/region"
)

// This file is a shorter way to write and read one kind of record: a whole, small,
// plain Send. It takes under half the instructions of a [link.Packet], and either
// end may use it or not.

// MaxSmallSend is the length of the longest such Send.
const MaxSmallSend = 511

// A SendHeader is what such a Send has.
type SendHeader struct {
	Flags    link.Flags // only Solicited, WantsAck and HasAck
	Path     Path
	Seq, Ack uint32
}

// A Path names the two queue pairs of a packet.
type Path struct{ src, dst uint16 }

// NewPath returns the path from one queue pair to another.
func NewPath(src, dst uint32) Path { return Path{uint16(src & indexMask), uint16(dst & indexMask)} }

const (
	whole     = link.First | link.Last
	sendFlags = link.Solicited | link.WantsAck | link.HasAck
)

// PutSend is Reserve and Commit. If it reports false, it has done nothing. The last
// of a batch is padded, since a message that starts on a cache line arrives a tenth sooner.
func (c *Channel) PutSend(h SendHeader, payload []byte, last bool) bool {
	if !c.live || len(c.controls) > 0 {
		return false
	}
	padding := 0
	if last {
		padding = c.out.Padding(shortLen + len(payload))
	}
	record, ok := c.out.Reserve(shortLen + len(payload) + padding)
	if !ok {
		return false
	}
	out := (*shortHeader)(unsafe.Pointer(&record[0]))
	out.op, out.flags, out.detail, out.path, out.seq, out.ack = link.Send, h.Flags|whole, uint8(padding), h.Path, h.Seq, h.Ack
	region.Copy(record[shortLen:], payload)
	c.out.Publish()
	return true
}

// NextAddress returns where the next packet will go, within a batch in which one has gone.
func (c *Channel) NextAddress() uintptr { return c.out.Address() }

// Withhold keeps the packets that follow from the peer until the batch ends, so that it takes them in one go.
func (c *Channel) Withhold() {
	if c.live {
		c.out.Withhold()
	}
}

// PeekSend returns the next record, if it is such a Send. Otherwise payload is nil.
func (c *Channel) PeekSend() (h SendHeader, payload []byte, size int) {
	record, size := c.in.PeekSmall()
	if size < shortLen {
		return SendHeader{}, nil, 0
	}
	in := (*shortHeader)(unsafe.Pointer(record))
	end := size - int(in.detail)
	if h = (SendHeader{in.flags, in.path, in.seq, in.ack}); in.op != link.Send || h.Flags&^sendFlags != whole || end < shortLen {
		return SendHeader{}, nil, 0
	}
	return h, record[shortLen:end], size
}

// DropSend consumes the record whose size PeekSend returned.
func (c *Channel) DropSend(size int) { c.in.DropSmall(size) }

// deliverSends offers the next record to its owner, if it may be such a Send.
func (c *Channel) deliverSends(r *link.Round) int {
	record, size := c.in.PeekSmall()
	if in := (*shortHeader)(unsafe.Pointer(record)); size >= shortLen && in.op == link.Send {
		if owner := c.hub.owner(in.path.dst & indexMask); owner != nil {
			count, oneWay := owner.TakeSends(r, c)
			c.stream.took(count, oneWay, !r.Full())
			return count
		}
	}
	return 0
}
