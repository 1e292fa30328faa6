package rds

import (
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/session"
)

// A waiting reader polls the rings this often each time it takes the lock.
const pollsPerLock = 16

// waitingReader is the state of the one reader that waits for a datagram. It
// does the transports' work itself meanwhile. Other readers queue on mu.
type waitingReader struct {
	mu     sync.Mutex
	waiter spin.Waiter
	offer  session.Offer
}

// A sourceCache keeps recent sources as interface values, so that ReadFrom need not allocate.
type sourceCache [256]atomic.Pointer[net.Addr]

func (s *sourceCache) get(from netip.AddrPort) net.Addr {
	slot := &s[cacheSlot(from)]
	if known := slot.Load(); known != nil && *known == (Addr{from}) {
		return *known
	}
	var addr net.Addr = Addr{from}
	slot.Store(&addr)
	return addr
}

// ReadFrom is [Conn.ReadFromAddrPort], with the source as an [Addr].
func (c *Conn) ReadFrom(p []byte) (int, net.Addr, error) {
	n, from, err := c.ReadFromAddrPort(p)
	if !from.IsValid() {
		return 0, nil, err
	}
	return n, c.sources.get(from), err
}

// ReadFromAddrPort waits for the next datagram, copies it into p, and returns
// its length and source. If p is too short, it is filled and the error is
// [ErrTruncated]. Any part of p may be overwritten.
func (c *Conn) ReadFromAddrPort(p []byte) (int, netip.AddrPort, error) {
	m := inbox.Message{Buf: p}
	c.inbox.Mu.Lock()
	ok := c.take(&m)
	c.inbox.Mu.Unlock()
	if !ok {
		if err := c.await(&m); err != nil {
			return 0, netip.AddrPort{}, err
		}
	}
	raceAcquire()
	if m.N > len(p) {
		return len(p), m.Addr, c.truncated(&m)
	}
	return m.N, m.Addr, nil
}

// ReadBatch waits for one datagram, takes as many more as are ready, and returns
// how many messages it filled. A truncated datagram ends the batch: it is
// counted, and the error is [ErrTruncated].
func (c *Conn) ReadBatch(messages []Message) (int, error) {
	n := c.takeBatch(messages)
	if n == 0 && len(messages) > 0 {
		first := (*inbox.Message)(&messages[0])
		if err := c.await(first); err != nil {
			return 0, err
		}
		if n = 1; first.N <= len(first.Buf) {
			n += c.takeBatch(messages[1:])
		}
	}
	raceAcquire()
	if n > 0 && messages[n-1].N > len(messages[n-1].Buf) {
		return n, c.truncated((*inbox.Message)(&messages[n-1]))
	}
	return n, nil
}

func (c *Conn) takeBatch(messages []Message) (n int) {
	c.inbox.Mu.Lock()
	for n < len(messages) && c.take((*inbox.Message)(&messages[n])) {
		if n++; messages[n-1].N > len(messages[n-1].Buf) {
			break
		}
	}
	c.inbox.Mu.Unlock()
	return n
}

// truncated cuts m.N down to what was copied.
func (c *Conn) truncated(m *inbox.Message) error {
	truncatedReads.Add(1)
	err := fmt.Errorf("%w: %d bytes from %v into a buffer of %d", ErrTruncated, m.N, m.Addr, len(m.Buf))
	m.N = len(m.Buf)
	return c.opError("read", netip.AddrPort{}, err)
}

// take fills m if a datagram is ready and may be read. It needs the inbox's lock.
// The inbox comes first, since what a ring has spilled there is older than the rest.
func (c *Conn) take(m *inbox.Message) bool {
	in := c.inbox
	if !c.readGate.isOpen() {
		return false
	}
	if !in.Empty() || !c.rings.Read(m) {
		if in.Empty() {
			return false
		}
		in.Take(m)
		c.rings.Skipped()
	}
	in.Reads++
	return true
}

// await fills m with the next datagram: by polling for a while, and then by
// parking until a transport's goroutine has one.
func (c *Conn) await(m *inbox.Message) error {
	w := &c.waiting
	w.mu.Lock()
	defer w.mu.Unlock()
	c.node.PushDeferred()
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
		if !poll() && (!worthPolling || !w.waiter.Wait(poll)) {
			c.park(&w.offer)
		}
	}
	m.N, m.Addr, w.offer.Message.Buf = w.offer.Message.N, w.offer.Message.Addr, nil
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
	if offer.Taken || !c.node.Busy() {
		return offer.Taken, ringsBusy
	}
	return c.node.Poll(offer), true
}

func (c *Conn) park(offer *session.Offer) {
	c.inbox.Mu.Lock()
	defer c.inbox.Mu.Unlock()
	if offer.Taken = c.take(&offer.Message); offer.Taken || !c.rings.Sleep() || !c.readGate.isOpen() {
		return
	}
	c.node.Park()
	c.inbox.Park()
	c.node.Unpark()
}
