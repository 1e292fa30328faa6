package rds

import (
	"net"
	"net/netip"
	"syscall"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/local"
)

var (
	errCongested = explain(syscall.ENOBUFS, "the receiving port is congested")
	errSendFull  = explain(syscall.EAGAIN, "the send buffer for this destination is full")
)

// WriteTo is [Conn.WriteToAddrPort] for an [Addr], or any address with an
// AddrPort method, such as a *net.UDPAddr.
func (c *Conn) WriteTo(p []byte, addr net.Addr) (int, error) {
	dst, err := toAddrPort(addr)
	if err != nil {
		return 0, c.opError("write", dst, err)
	}
	return c.WriteToAddrPort(p, dst)
}

// WriteToAddrPort queues a copy of p, of up to [MaxDatagram] bytes, for dst. It
// waits while that port is congested or its share of the send buffer is full.
// If it returns an error, which may be a [DeliveryError] about earlier
// datagrams, p was not queued.
func (c *Conn) WriteToAddrPort(p []byte, dst netip.AddrPort) (int, error) {
	if f := c.flows.cached(dst); f != nil && len(p) <= MaxDatagram {
		raceRelease()
		f.Mu.Lock()
		accepted := c.writeGate.isOpen() && f.Transport.Put(p) == flow.Accepted
		f.Mu.Unlock()
		if accepted {
			c.waiting.noteWrite()
			return len(p), nil
		}
	}
	return c.write(p, dst, true)
}

// TryWrite is [Conn.WriteToAddrPort], except that instead of waiting it fails
// with ENOBUFS if the port is congested (see [Conn.WaitCleared]), and with
// EAGAIN if the destination's send buffer is full.
func (c *Conn) TryWrite(p []byte, dst netip.AddrPort) (int, error) { return c.write(p, dst, false) }

// WriteBatch writes each message's Buf to its Addr as [Conn.WriteToAddrPort]
// would, and is faster for runs to one destination. It returns how many were
// queued; an error belongs to the next one.
func (c *Conn) WriteBatch(messages []Message) (int, error) {
	for done := 0; done < len(messages); {
		if n := c.writeRun(messages[done:]); n > 0 {
			done += n
			continue
		}
		m := &messages[done]
		var err error
		if m.N, err = c.write(m.Buf, m.Addr, true); err != nil {
			return done, err
		}
		done++
	}
	return len(messages), nil
}

// writeRun queues the first messages that go to one known flow with no waiting.
func (c *Conn) writeRun(messages []Message) (n int) {
	f := c.flows.cached(messages[0].Addr)
	if f == nil {
		return 0
	}
	raceRelease()
	f.Mu.Lock()
	if c.writeGate.isOpen() {
		n = f.Transport.PutRun(internalMessages(messages))
	}
	f.Mu.Unlock()
	c.waiting.noteWrite()
	return n
}

// write is the general path, which the two above fall back on.
func (c *Conn) write(p []byte, dst netip.AddrPort, wait bool) (int, error) {
	err := c.send("write", len(p), unmap(dst), func(f *flow.Flow) (bool, error) {
		return c.awaitRoom(f, wait, func() flow.Verdict { return f.Transport.Put(p) })
	})
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

// send calls put, which sends a datagram of size bytes, with the lock of the
// flow to dst held. It goes on to a new flow each time that one has ended.
func (c *Conn) send(op string, size int, dst netip.AddrPort, put func(*flow.Flow) (ended bool, err error)) error {
	if size > MaxDatagram {
		return c.opError(op, dst, explain(syscall.EMSGSIZE,
			"a datagram of %d bytes exceeds the limit of %d; split it", size, MaxDatagram))
	}
	raceRelease()
	for f := c.flows.cached(dst); ; f = nil {
		var err error
		if f == nil {
			f, err = c.flowTo(dst)
		}
		ended := false
		if err == nil {
			f.Mu.Lock()
			ended, err = put(f)
			f.Mu.Unlock()
		}
		switch {
		case err != nil:
			return c.opError(op, dst, err)
		case !ended:
			c.waiting.noteWrite()
			return nil
		}
	}
}

// awaitRoom calls offer until the flow accepts it or ends.
func (c *Conn) awaitRoom(f *flow.Flow, wait bool, offer func() flow.Verdict) (ended bool, err error) {
	for solicited, waited := false, false; ; waited = true {
		if err := c.writeGate.err(); err != nil {
			return false, err
		}
		switch verdict := offer(); {
		case verdict == flow.Accepted:
			return false, nil
		case verdict == flow.Ended && waited:
			// Even if another call is told too: p must not follow a gap unawares.
			return true, c.flows.witness(f.Report())
		case verdict == flow.Ended:
			return true, nil
		case !wait && verdict == flow.Congested:
			refusedCongested.Add(1)
			f.WatchCongestion()
			return false, errCongested
		case !wait && solicited:
			refusedFull.Add(1)
			f.WatchRoom()
			return false, errSendFull
		case solicited:
			f.Transport.Park()
			solicited = false
		default:
			solicited = !f.Transport.Solicit(false) || !wait
		}
	}
}

func (c *Conn) wakeWriters() {
	for _, f := range c.flows.all() {
		wakeWaiters(f)
	}
}

func wakeWaiters(f *flow.Flow) {
	f.Mu.Lock()
	defer f.Mu.Unlock()
	f.Changed()
}

// flowTo returns the flow to dst, or the report of the last one, or a new one.
func (c *Conn) flowTo(dst netip.AddrPort) (*flow.Flow, error) {
	if f := c.flows.find(dst); f != nil {
		return f, nil
	}
	sharedMemory, err := c.route(dst.Addr())
	if err != nil {
		return nil, err
	}
	if dst.Port() <= wire.ProbePort {
		return nil, invalid("RDS reserves ports 0 and 1, so no socket has them; to ping a host, use Ping")
	}
	c.openMu.Lock()
	defer c.openMu.Unlock()
	if err := c.writeGate.err(); err != nil {
		return nil, err
	}
	if f := c.flows.find(dst); f != nil {
		return f, nil
	}
	if err := c.flows.takeReport(dst); err != nil {
		return nil, err
	}
	if c.flows.isFull() {
		return nil, explain(syscall.ENOSPC, "the socket already has %d destinations; Cancel some", maxDestinations)
	}
	params := flow.Params{
		Src: c.addr.AddrPort, Dst: dst, SendBuffer: c.config.SendBuffer, Timeout: c.config.Timeout, Owner: &c.flows, Inbox: c.inbox,
		Events: c.flows.events, DropUnbound: c.flows.dropUnbound,
	}
	var f *flow.Flow
	if sharedMemory {
		f = local.Open(params, !c.config.DisableDirectCopy, &c.running)
	} else if f, err = c.node.Open(params); err != nil {
		return nil, err
	}
	f.Mu.Lock()
	defer f.Mu.Unlock()
	c.flows.add(f)
	return f, nil
}
