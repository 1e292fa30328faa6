package iwarp

import (
	"errors"

	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/wire/mpa"
	"github.com/weft-rdma/weft/internal/wire/rdmap"
)

const (
	// Packets of less than smallPacket are written once smallGather bytes wait. Their
	// cost is in handling them, so the receiver should not be kept waiting for more.
	smallPacket = 1 << 10
	smallGather = 63 << 10 // just under one of the kernel's segments

	// A payload is not split to fill a write if the piece would be less than this.
	minPiece  = 4 << 10
	cacheLine = 64

	// A batch holds its owner's lock, so it ends after this many bytes.
	maxBatch = 4 << 20
)

var errFlooded = errors.New("the peer reads nothing, and too many control packets wait for it")

// output is the sending half of a link.
type output struct {
	buf        buffer
	encoder    encoder
	maxPayload int
	reserved   frames
	unsummed   int // bytes at the end of buf whose FPDUs may lack their CRCs

	batchBytes int
	urgent     bool // the peer is waiting for something in this batch
	burst      sock.Burst

	peerSpoke bool // an FPDU has arrived
	gated     bool // a responder may not speak before a standard initiator has
	stalled   bool // the socket is full, and is being watched
	refused   bool // the owner is owed a Resume
	scheduled bool // the engine has been asked to catch up
	muted     bool // no more packets are taken
	closing   bool // the socket and the buffer belong to windUp

	failure  error // why the connection was cut from this side
	watchdog watchdog
}

// Begin implements [link.Link].
func (l *Link) Begin() { l.mu.Lock() }

// Reserve implements [link.Link].
func (l *Link) Reserve(_ link.Owner, p *link.Packet, size int) (room []byte, ok bool) {
	o := &l.out
	o.reserved.bytes = nil
	if !l.carries(p.Op) {
		return nil, true
	}
	n, ok := l.admit(size)
	if !ok {
		o.refused = true
		return nil, false
	}
	return l.stage(p, n, n == size), true
}

func (l *Link) carries(op link.Op) bool {
	return op <= link.AtomicResponse || op == link.Nak || l.traits.Native
}

// admit returns how much of a payload may be buffered now, after writing what has gathered if that is enough.
func (l *Link) admit(size int) (n int, ok bool) {
	o := &l.out
	if o.gated || o.muted || o.batchBytes >= maxBatch {
		return 0, false
	}
	n = min(size, o.maxPayload)
	free := func() int { return (sock.GatherBytes - maxOverhead - o.buf.len()) &^ (cacheLine - 1) }
	least := min(n, minPiece)
	if !o.stalled && (free() < least || size < smallPacket && o.buf.len() >= smallGather) {
		l.write()
	}
	return min(n, free()), free() >= least && !o.muted
}

// stage frames a packet with n bytes of payload just beyond the buffer's end, and returns the room for those.
func (l *Link) stage(p *link.Packet, n int, last bool) (room []byte) {
	o := &l.out
	o.buf.ensure(n + maxOverhead)
	f, b := &o.reserved, o.buf.room()[:0]
	if f.fatal = p.Op == link.Nak && !l.traits.Native; f.fatal {
		// The owner's lock guards the culprit, since it changes only between Enter and Leave.
		culprit := l.in.decoder.culpritOf(p.Seq)
		*f = frames{bytes: appendTerminate(b, causeOf(p.Fault, culprit.Tagged()), culprit), fatal: true, urgent: true, next: o.encoder.position}
		return nil
	}
	return o.encoder.encode(f, b, p, n, last)
}

// Commit implements [link.Link].
func (l *Link) Commit() {
	o := &l.out
	f := &o.reserved
	if f.bytes == nil {
		return
	}
	if f.openEnd > 0 {
		mpa.Pad(f.bytes[:f.openEnd], f.openStart)
	}
	o.buf.end += len(f.bytes)
	o.batchBytes += len(f.bytes)
	o.unsummed += len(f.bytes)
	o.encoder.position = f.next
	o.urgent, o.muted = o.urgent || f.urgent, f.fatal
	f.bytes = nil
}

// End implements [link.Link].
func (l *Link) End() {
	o := &l.out
	if o.batchBytes > 0 && o.buf.len() > 0 && !o.stalled {
		if l.heard.Load() {
			l.heard.Store(false)
			o.burst.Heard()
		}
		// Behind bytes that already wait, the burst goes on however long ago the last write was.
		if o.urgent || o.buf.len() <= o.batchBytes && o.burst.Inline() {
			l.write()
		}
	}
	o.batchBytes, o.urgent, o.reserved.bytes = 0, false, nil
	l.settle()
	l.mu.Unlock()
}

// Tell implements [link.Link].
func (l *Link) Tell(p *link.Packet) {
	l.Begin()
	defer l.End()
	if l.carries(p.Op) && l.admitUnbidden() {
		l.stage(p, 0, true)
		l.Commit()
	}
}

// terminate reports a breach of the protocol to the peer, as the link's last word.
func (l *Link) terminate(cause rdmap.Cause, culprit *rdmap.Culprit) {
	l.Begin()
	defer l.End()
	if o := &l.out; l.admitUnbidden() {
		o.buf.ensure(maxOverhead)
		o.reserved = frames{bytes: appendTerminate(o.buf.room()[:0], cause, culprit), fatal: true, urgent: true}
		l.Commit()
	}
}

// admitUnbidden reports whether a packet that cannot wait may be buffered. Such
// packets have the part of a large buffer that lies beyond sock.GatherBytes.
func (l *Link) admitUnbidden() bool {
	o := &l.out
	if !o.muted && o.buf.len()+maxOverhead > largeBuffer {
		l.cut(errFlooded)
	}
	return !o.gated && !o.muted
}
