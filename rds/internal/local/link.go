package local

import (
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/rdma"
)

const (
	// A reader that is at work gets this long to make room in a full ring.
	// Spilling at once would put two more copies on every fast stream.
	spillGrace = time.Millisecond

	// A reader waits for the pieces of one datagram for no longer than this in all.
	maxPieceWait = time.Millisecond
)

var corruptRings = inspect.RDSCounters.New("recv_ring_corrupt")

// A link is the receiving end of one local flow.
type link struct {
	receiver *Receiver
	from     netip.AddrPort
	bell     sock.Socket // closed once orphaned
	mem      []byte      // nil once removed
	ring     ring.Reader

	isActive bool
	misses   int  // polls in a row that found nothing
	orphaned bool // the sender has gone, and the link goes when its ring is empty

	// A datagram whose sender paused between two pieces.
	partial inbox.Assembly
	filled  int

	inStep    bool // its sender paused between two pieces
	responder rdma.Responder
	answers   answerWriter

	waiter     spin.Waiter
	readsAtAsk uint64
	grace      *time.Timer
}

// connect gives the sender behind c a ring, and takes over a copy of c as the doorbell.
func (l *link) connect(c *net.UnixConn) (err error) {
	r := l.receiver
	l.grace = clock.StoppedTimer(l.endGrace)
	if l.bell, err = sock.Detach(c); err != nil {
		return err
	}
	if err = r.doorbells.Watch(l.bell.FD(), l.rung); err == nil {
		err = l.offerRing(c)
	}
	if err != nil {
		l.hangUp()
	}
	return err
}

func (l *link) offerRing(c *net.UnixConn) error {
	r := l.receiver
	size := min(max(1<<bits.Len(uint(r.inbox.Limit()-1)), ring.MinSize), ring.MaxSize)
	segment, err := shm.NewSegment(ring.ControlSize + size + answerRingBytes)
	if err != nil {
		return err
	}
	records, answers := splitRings(segment.Mem)
	l.ring, _ = ring.NewReader(records) // the sizes are valid
	l.answers.ring, _ = ring.NewWriter(answers)
	l.ring.SetFlags(r.flags())
	l.ring.Sleep()
	if err := segment.Offer(c); err != nil {
		return err
	}
	l.mem = segment.Mem
	return nil
}

// rung is the doorbell's handler.
func (l *link) rung() {
	r := l.receiver
	r.inbox.Mu.Lock()
	defer r.inbox.Mu.Unlock()
	if l.orphaned {
		return
	}
	var heard [1]byte
	if _, err := l.bell.Read(heard[:]); err != nil {
		l.hangUp()
	}
	if remaining, ok := l.ring.Peek(); ok && remaining == ring.Skip {
		l.assemble(remaining) // which frees the rest of the ring, even if no reader comes
	}
	r.activate(l)
	l.attend(false)
}

var chime = func() (v sock.Vector) {
	v.Add([]byte{0})
	return v
}()

// wakeSender cannot fail to any effect: a full socket already holds a wake-up, and rung sees a dead one.
func (l *link) wakeSender() {
	if !l.orphaned {
		_, _ = l.bell.Write(chime)
	}
}

func (l *link) hangUp() {
	if !l.orphaned {
		l.orphaned = true
		l.receiver.doorbells.Ignore(l.bell.FD())
		l.bell.Close()
	}
}

// attend sees to the sender's request. A congested port answers when it clears.
func (l *link) attend(graceOver bool) {
	in := l.receiver.inbox
	request := l.ring.Request()
	if !l.orphaned && (request == ring.NoRequest || in.Congested()) {
		return
	}
	readerAtWork := in.Reads != l.readsAtAsk
	l.readsAtAsk = in.Reads
	if request == ring.WantSpace && readerAtWork && (!graceOver || in.SpillsLate) && !l.orphaned {
		l.grace.Reset(spillGrace)
		return
	}
	// The request is withdrawn first, so that a newer one is not lost with it.
	answer := l.ring.Answer()
	if l.spill(0); answer {
		l.wakeSender()
	}
}

func (l *link) endGrace() {
	l.receiver.inbox.Mu.Lock()
	defer l.receiver.inbox.Mu.Unlock()
	if l.mem != nil {
		l.attend(true)
	}
}

// spill moves the ring's datagrams to the inbox, while that exceeds its limit by
// no more than tolerance. It stops after two laps, one of which may be a skip.
func (l *link) spill(tolerance int) {
	in := l.receiver.inbox
	for end := l.ring.Position() + 2*ring.MaxSize; l.mem != nil && in.Excess() <= tolerance && l.ring.Position() <= end; {
		remaining, ok := l.ring.Peek()
		if !ok {
			if l.orphaned {
				l.receiver.remove(l)
			}
			return
		}
		l.assemble(remaining)
	}
}

// assemble adds the next piece to the partial datagram, and places that once it is whole.
func (l *link) assemble(remaining int) {
	if remaining == ring.Skip {
		l.take(nil, remaining)
		return
	}
	if l.inStep || remaining&ring.Marked != 0 {
		l.step(remaining)
		return
	}
	if !l.partial.Exists() && remaining <= wire.MaxPayload {
		l.partial, l.filled = inbox.NewAssembly(remaining), 0
	}
	if !l.partial.Exists() || remaining != len(l.partial.Payload())-l.filled {
		l.corrupt(remaining)
		return
	}
	n := l.take(l.partial.Payload()[l.filled:], remaining)
	if l.filled += n; n < remaining {
		return
	}
	if cookie, drop := l.responder.Next(); drop {
		l.partial.Discard()
	} else {
		l.receiver.inbox.Adopt(l.from, cookie, &l.partial)
	}
	l.responder.Passed()
}

// isPlain reports whether the next record starts a message, on which no step has a bearing.
func (l *link) isPlain() bool { return !l.partial.Exists() && !l.inStep && !l.responder.Affects }

func (l *link) take(dst []byte, remaining int) int {
	n, wake := l.ring.Take(dst, remaining)
	if wake {
		l.wakeSender()
	}
	return n
}

func (l *link) corrupt(remaining int) {
	l.drop(fmt.Errorf("%w: a record claims %d bytes", ring.ErrCorrupt, remaining))
}

func (l *link) drop(cause error) {
	corruptRings.Add(1)
	l.receiver.log.Warn("dropping a local sender", "from", l.from, "cause", cause)
	l.receiver.remove(l)
}

// delivered accounts for datagrams that went straight to a reader.
func (l *link) delivered(count, bytes int) {
	l.misses = 0
	l.receiver.burst += bytes + count*turnCost
	l.receiver.inbox.Reads += uint64(count)
}

// read handles the record that Peek announced, and reports whether m now holds a
// datagram. It copies the pieces into m as the sender writes them. If the sender
// pauses, or m is too short, the datagram is put together for the inbox instead.
func (l *link) read(m *inbox.Message, size int) bool {
	if size != ring.Skip && size&ring.Marked != 0 {
		// The datagram that a step belongs to is most likely there too.
		l.receiver.burst += size &^ ring.Marked
		if l.step(size); l.mem == nil || !l.ready() {
			return false
		}
		size, _ = l.ring.Peek()
	}
	cookie, drop := l.responder.Next()
	if l.partial.Exists() || l.inStep || drop || size > min(len(m.Buf), wire.MaxPayload) {
		l.receiver.burst += size &^ ring.Marked
		l.assemble(size)
		return false
	}
	buf := m.Buf[:size]
	var giveUpAt time.Duration
	for filled := l.take(buf, size); filled < len(buf); {
		remaining, ok := l.ring.Peek()
		switch {
		case ok && remaining != len(buf)-filled:
			l.corrupt(remaining)
			return false
		case ok:
			filled += l.take(buf[filled:], remaining)
			continue
		case giveUpAt == 0:
			giveUpAt = clock.Now() + maxPieceWait
		}
		if clock.Now() > giveUpAt || !l.waiter.Wait(l.ready) {
			l.partial, l.filled = inbox.NewAssembly(len(buf)), filled
			copy(l.partial.Payload(), buf[:filled])
			return false
		}
	}
	m.N, m.Addr, m.Cookie = size, l.from, cookie
	l.responder.Passed()
	l.delivered(1, size)
	return true
}

func (l *link) ready() bool {
	_, ok := l.ring.Peek()
	return ok
}
