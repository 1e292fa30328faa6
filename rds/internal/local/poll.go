package local

import (
	"slices"

	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

const (
	// A sender's turn ends after so many bytes, with each datagram counting turnCost more.
	turnBytes = 64 << 10
	turnCost  = 256

	// Polling an idle ring this often costs about as much as its doorbell would.
	maxMisses = 2048

	// An answer from a near core comes within so many polls. For a far one, polling
	// without a pause gets in the writer's way, and adds a quarter to the latency.
	eagerMisses = 8

	maxSkips = 64

	// Gather handles so many records at most, or a sender could keep it for ever.
	maxGathered = 1024
)

// Busy reports whether any ring is worth polling.
func (r *Receiver) Busy() bool { return len(r.active) > 0 }

// Read looks once at each active ring, and reports whether m holds a datagram.
// It stops while the inbox has any, since those left the rings earlier.
func (r *Receiver) Read(m *inbox.Message) bool {
	for untried := len(r.active); untried > 0 && r.inbox.Empty(); {
		if r.burst >= turnBytes || r.turn >= len(r.active) {
			if r.nextTurn(); len(r.active) == 0 {
				break
			}
		}
		l := r.active[r.turn]
		size, ok := l.ring.Peek()
		if !ok {
			untried--
			r.missed(l)
			continue
		}
		if l.isPlain() {
			if size, ok := l.ring.TakeSmall(m.Buf); ok {
				m.N, m.Addr, m.Cookie = size, l.from, 0
				l.delivered(1, 0)
				return true
			}
		}
		if l.read(m, size) {
			return true
		}
		untried-- // or a sender could keep us here with records that complete nothing
	}
	return false
}

// ReadRun follows a successful Read with the small datagrams that come next in
// the same ring, and returns how many messages it filled.
func (r *Receiver) ReadRun(messages []inbox.Message) (count int) {
	l := r.active[r.turn]
	for ; count < len(messages); count++ {
		m := &messages[count]
		size, ok := l.ring.TakeSmall(m.Buf)
		if !ok {
			break
		}
		m.N, m.Addr, m.Cookie = size, l.from, 0
	}
	l.delivered(count, 0)
	return count
}

func (r *Receiver) nextTurn() {
	if r.burst, r.turn = 0, r.turn+1; r.turn >= len(r.active) {
		r.turn = 0
	}
}

func (r *Receiver) missed(l *link) {
	l.ring.Anticipate()
	if l.misses++; l.misses > eagerMisses && len(r.active) == 1 {
		spin.Relax()
	}
	if l.orphaned || l.misses > maxMisses && len(r.active) > 1 {
		r.rest(l)
	} else {
		r.nextTurn()
	}
}

// Gather works through the rings until a whole datagram is at hand, and reports whether one
// is. With intoInbox it moves that to the inbox. Rings that it finds empty go to sleep.
func (r *Receiver) Gather(intoInbox bool) bool {
	for work := 0; work < maxGathered && r.inbox.Empty() && len(r.active) > 0; {
		if r.turn >= len(r.active) {
			r.turn = 0
		}
		l := r.active[r.turn]
		switch size, ok := l.ring.Peek(); {
		case !ok:
			if !r.rest(l) {
				work++
			}
		case !intoInbox && l.isPlain() && size < ring.Marked && len(l.ring.Piece(size)) == size:
			return true
		default:
			l.assemble(size)
			r.nextTurn()
			work++
		}
	}
	return !r.inbox.Empty()
}

// Sleep has every sender ring when it next writes. It reports false if one has already written.
func (r *Receiver) Sleep() bool {
	for len(r.active) > 0 {
		if !r.rest(r.active[len(r.active)-1]) {
			return false
		}
	}
	return true
}

// rest stops polling l, unless it has data.
func (r *Receiver) rest(l *link) bool {
	switch {
	case !l.ring.Sleep():
		return false
	case l.orphaned:
		r.remove(l)
	default:
		r.deactivate(l)
	}
	return true
}

// Skipped notes that a reader took a datagram from the inbox without looking at
// the rings. Busy senders could keep it so for ever, so now and then each ring
// gets a record into the inbox.
func (r *Receiver) Skipped() {
	if r.skips++; r.skips < maxSkips+2*len(r.active) {
		return
	}
	r.skips = 0
	for i := len(r.active) - 1; i >= 0 && r.inbox.Excess() <= inbox.Overshoot; i-- {
		l := r.active[i]
		if remaining, ok := l.ring.Peek(); ok {
			l.assemble(remaining)
		} else {
			r.rest(l)
		}
	}
}

// CongestionChanged tells the senders.
func (r *Receiver) CongestionChanged() {
	flags := r.flags()
	for _, l := range r.links {
		l.ring.SetFlags(flags)
		if flags == 0 && l.ring.Answer() {
			l.wakeSender()
		}
	}
}

func (r *Receiver) flags() uint32 {
	if r.inbox.Congested() {
		return flagCongested
	}
	return 0
}

func (r *Receiver) activate(l *link) {
	if !l.isActive {
		l.isActive, l.misses = true, 0
		r.active = append(r.active, l)
	}
	r.inbox.WakeReader()
}

func (r *Receiver) deactivate(l *link) {
	if !l.isActive {
		return
	}
	last := len(r.active) - 1
	i := last
	if r.turn < last && r.active[r.turn] == l {
		i = r.turn
	} else if r.active[last] != l {
		i = slices.Index(r.active, l)
	}
	r.active[i], r.active[last] = r.active[last], nil
	r.active, l.isActive = r.active[:last], false
}

func (r *Receiver) remove(l *link) {
	if l.mem == nil {
		return
	}
	r.deactivate(l)
	delete(r.links, l.from)
	l.grace.Stop()
	l.partial.Discard()
	shm.Unmap(l.mem)
	l.mem = nil
	l.hangUp()
}
