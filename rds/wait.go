package rds

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/session"
)

const (
	// A waiting reader polls the rings this often each time it takes the lock.
	pollsPerLock = 16

	// So many datagrams, this close together, make a stream, which is given this lead.
	streamLength  = 64
	streamSpacing = time.Microsecond
	streamLead    = 4 * time.Microsecond
)

// waitingReader is the state of the one reader that waits for a datagram. It
// does the transports' work itself meanwhile. Other readers queue on mu.
type waitingReader struct {
	mu     sync.Mutex
	waiter spin.Waiter
	offer  session.Offer

	wrote      atomic.Bool // the socket has, since the last wait
	lastWait   time.Duration
	lastReads  uint64
	streamFrom uint64 // the count of reads when the current stream began
}

func (w *waitingReader) noteWrite() {
	if !w.wrote.Load() {
		w.wrote.Store(true)
	}
}

// letStreamGetAhead pauses a reader that has caught up with a fast one-way stream.
// On the writer's heels it would pull each cache line away while it is being
// written, which halves the rate. A socket that answers what it reads never pauses.
func (w *waitingReader) letStreamGetAhead(reads uint64) {
	if w.wrote.Load() {
		w.wrote.Store(false)
		w.streamFrom = reads
		return
	}
	now := clock.Now()
	if now-w.lastWait > time.Duration(reads-w.lastReads)*streamSpacing {
		w.streamFrom = reads
	}
	w.lastWait, w.lastReads = now, reads
	if reads-w.streamFrom >= streamLength {
		spin.Pause(streamLead)
	}
}

// await fills m with the next datagram: by polling for a while, and then by
// parking until a doorbell or a connection is ready.
func (c *Conn) await(m *inbox.Message, reads uint64) error {
	w := &c.waiting
	w.mu.Lock()
	defer w.mu.Unlock()
	c.node.PushDeferred()
	w.letStreamGetAhead(reads)
	w.offer = session.Offer{Inbox: c.inbox, Message: inbox.Message{Buf: m.Buf}}
	var worthPolling bool
	poll := func() (progress bool) {
		progress, worthPolling = c.poll(&w.offer)
		return progress
	}
	for !w.offer.Taken {
		if err := c.readGate.err(); err != nil {
			w.offer.Message.Buf = nil
			return c.opError("read", netip.AddrPort{}, err)
		}
		if !poll() && (!worthPolling || !w.waiter.WaitUnlocked(poll)) {
			c.park(&w.offer)
		}
	}
	got := &w.offer.Message
	m.N, m.Addr, m.Cookie, got.Buf = got.N, got.Addr, got.Cookie, nil
	return nil
}

// poll looks once wherever a datagram is likely to be.
func (c *Conn) poll(offer *session.Offer) (progress, worthRepeating bool) {
	c.inbox.Mu.Lock()
	offer.Taken = c.take(&offer.Message)
	ringsBusy := c.rings.Busy()
	for i := 1; ringsBusy && !offer.Taken && i < pollsPerLock; i++ {
		offer.Taken = c.take(&offer.Message)
	}
	c.inbox.Mu.Unlock()
	if offer.Taken {
		return true, true
	}
	nodeBusy := c.node.Busy()
	return nodeBusy && c.node.Poll(offer) || c.node.Poller().Glance(), ringsBusy || nodeBusy
}

func (c *Conn) park(offer *session.Offer) {
	c.inbox.Mu.Lock()
	defer c.inbox.Mu.Unlock()
	if offer.Taken = c.take(&offer.Message); offer.Taken || !c.rings.Sleep() || !c.readGate.isOpen() {
		return
	}
	c.node.ParkReader(c.inbox)
}
