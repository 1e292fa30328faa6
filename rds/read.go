package rds

import (
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"unsafe"

	"github.com/weft-rdma/weft/rds/internal/inbox"
)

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
func (c *Conn) ReadFromAddrPort(p []byte) (n int, from netip.AddrPort, err error) {
	n, from, _, err = c.ReadCookie(p)
	return
}

// ReadCookie is [Conn.ReadFromAddrPort], and also returns the cookie that came with the datagram, or 0.
func (c *Conn) ReadCookie(p []byte) (int, netip.AddrPort, Cookie, error) {
	m := inbox.Message{Buf: p}
	c.inbox.Mu.Lock()
	ok, reads := c.take(&m), c.inbox.Reads
	c.inbox.Mu.Unlock()
	if !ok {
		if err := c.await(&m, reads); err != nil {
			return 0, netip.AddrPort{}, 0, err
		}
	}
	raceAcquire()
	if m.Truncated() {
		return len(p), m.Addr, m.Cookie, c.truncated(&m)
	}
	return m.N, m.Addr, m.Cookie, nil
}

// ReadBatch waits for one datagram, takes as many more as are ready, and returns
// how many messages it filled. A truncated datagram ends the batch: it is
// counted, and the error is [ErrTruncated].
func (c *Conn) ReadBatch(messages []Message) (int, error) {
	batch := internalMessages(messages)
	n, reads := c.takeBatch(batch)
	if n == 0 && len(batch) > 0 {
		if err := c.await(&batch[0], reads); err != nil {
			return 0, err
		}
		if n = 1; !batch[0].Truncated() {
			more, _ := c.takeBatch(batch[1:])
			n += more
		}
	}
	raceAcquire()
	if n > 0 && batch[n-1].Truncated() {
		return n, c.truncated(&batch[n-1])
	}
	return n, nil
}

// takeBatch also returns the inbox's count of reads.
func (c *Conn) takeBatch(batch []inbox.Message) (n int, reads uint64) {
	c.inbox.Mu.Lock()
	for n < len(batch) && c.readGate.isOpen() && (n == 0 || !batch[n-1].Truncated()) {
		if c.rings.Read(&batch[n]) {
			n += 1 + c.rings.ReadRun(batch[n+1:])
		} else if queued := c.takeQueued(batch[n:]); queued > 0 {
			n += queued
		} else {
			break
		}
	}
	reads = c.inbox.Reads
	c.inbox.Mu.Unlock()
	return n, reads
}

// truncated cuts m.N down to what was copied.
func (c *Conn) truncated(m *inbox.Message) error {
	truncatedReads.Add(1)
	err := fmt.Errorf("%w: %d bytes from %v into a buffer of %d", ErrTruncated, m.N, m.Addr, len(m.Buf))
	m.N = len(m.Buf)
	return c.opError("read", netip.AddrPort{}, err)
}

// take fills m if a datagram is ready and may be read. It needs the inbox's lock.
func (c *Conn) take(m *inbox.Message) bool {
	return c.readGate.isOpen() && (c.rings.Read(m) || c.takeQueued(unsafe.Slice(m, 1)) > 0)
}

func (c *Conn) takeQueued(batch []inbox.Message) int {
	if c.inbox.Empty() {
		return 0
	}
	n := c.inbox.Take(batch)
	c.rings.Skipped()
	return n
}
