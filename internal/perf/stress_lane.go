package perf

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/wire/stress"
	"github.com/weft-rdma/weft/rds"
)

// A lane is one task's conversation with one task of the peer. It does no I/O.
type lane struct {
	dst               netip.AddrPort
	outgoing, awaited []byte // encoded headers, restamped for each datagram

	sendSeq, receiveSeq uint32
	ours, theirs        window          // requests awaiting an ack, from the peer and from us
	sentAt              []time.Duration // for each slot of ours

	heard     bool
	heardAt   time.Duration
	congested bool // until the congestion monitor says otherwise

	rdma *rdmaLane // nil in a run without transfers
}

// A window is a run of consecutive slots in a ring.
type window struct{ oldest, length, depth int }

func (w *window) full() bool { return w.length == w.depth }

func (w *window) next() int { return w.wrap(w.oldest + w.length) }

func (w *window) push() { w.length++ }

func (w *window) pop() { w.oldest, w.length = w.wrap(w.oldest+1), w.length-1 }

func (w *window) wrap(slot int) int {
	if slot >= w.depth {
		return slot - w.depth
	}
	return slot
}

func newLane(local, dst netip.AddrPort, depth int) lane {
	return lane{
		dst:      dst,
		outgoing: stress.Header{From: local, To: dst}.Append(nil),
		awaited:  stress.Header{From: dst, To: local}.Append(nil),
		ours:     window{depth: depth},
		theirs:   window{depth: depth},
		sentAt:   make([]time.Duration, depth),
	}
}

// A shape is what the datagrams of a run look like.
type shape struct {
	requestSize, ackSize int
	pattern              []byte // nil unless payloads are verified
}

func (s *shape) size(op stress.Op) int {
	if op == stress.OpAck {
		return s.ackSize
	}
	return s.requestSize
}

// accept checks that datagram is exactly the one that must come next, and returns its operation and slot.
func (l *lane) accept(datagram []byte, cookie rds.Cookie, want *shape) (op stress.Op, slot int, err error) {
	if len(datagram) < len(l.awaited) {
		return 0, 0, fmt.Errorf("%d bytes are too few for a header", len(datagram))
	}
	header, payload := datagram[:len(l.awaited)], datagram[len(l.awaited):]
	op, slot = stress.OpRequest, l.theirs.next()
	unexpected := l.theirs.full()
	if stress.PeekOp(header) == stress.OpAck {
		op, slot, unexpected = stress.OpAck, l.ours.oldest, l.ours.length == 0
	}
	stress.Restamp(l.awaited, l.receiveSeq, uint16(slot), op)
	if l.rdma != nil {
		l.rdma.expected(op, slot, header, cookie).Stamp(l.awaited)
	}
	switch {
	case !bytes.Equal(header, l.awaited):
		return 0, 0, l.headerError(header)
	case unexpected:
		return 0, 0, fmt.Errorf("one %v more than the requests in flight allow", op)
	case len(datagram) != want.size(op):
		return 0, 0, fmt.Errorf("the %v has %d bytes instead of %d", op, len(datagram), want.size(op))
	case want.pattern != nil && !bytes.Equal(payload, want.pattern[:len(payload)]):
		return 0, 0, corruption("payload", payload, want.pattern)
	case l.rdma != nil && op == stress.OpRequest && cookie == 0:
		return 0, 0, errors.New("the request came without its cookie")
	}
	l.receiveSeq++
	if op == stress.OpAck {
		l.ours.pop()
	} else {
		l.theirs.push()
	}
	return op, slot, nil
}

func (l *lane) headerError(header []byte) error {
	got, _, _ := stress.ParseHeader(header, stress.FamilyOf(l.dst.Addr()))
	switch ahead := int32(got.Seq - l.receiveSeq); {
	case ahead > 0:
		return fmt.Errorf("lost or reordered: got sequence number %d instead of %d", got.Seq, l.receiveSeq)
	case ahead < 0:
		return fmt.Errorf("duplicated or reordered: got sequence number %d instead of %d", got.Seq, l.receiveSeq)
	}
	return corruption("header", header, l.awaited)
}

func corruption(part string, got, want []byte) error {
	first, wrong := 0, 0
	for i := len(got) - 1; i >= 0; i-- {
		if got[i] != want[i] {
			first, wrong = i, wrong+1
		}
	}
	return fmt.Errorf("corrupted %s: %d of %d bytes are wrong, the first at offset %d", part, wrong, len(got), first)
}
