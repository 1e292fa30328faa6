package rds

import (
	"net/netip"

	"github.com/weft-rdma/weft/internal/rdshook"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/session"
)

func init() {
	rdshook.Attach = func(conn any, events rdshook.Events) rdshook.Conn {
		c := conn.(*Conn)
		c.flows.events, c.flows.completions.events = events, events
		c.flows.dropUnbound = true
		c.inbox.Mu.Lock()
		defer c.inbox.Mu.Unlock()
		c.inbox.SpillsLate = true
		return hooked{c}
	}
}

// Other sockets' traffic prolongs a Poll only so many times, since its caller can take no signal or timeout.
const maxPollRounds = 64

// hooked implements [rdshook.Conn].
type hooked struct{ c *Conn }

func describeRead(m *inbox.Message, d *rdshook.Datagram) {
	raceAcquire()
	d.Len, d.From, d.Cookie = m.N, m.Addr, m.Cookie
}

func (h hooked) Read(p []byte, d *rdshook.Datagram) bool {
	m := inbox.Message{Buf: p}
	h.c.inbox.Mu.Lock()
	ok := h.c.take(&m)
	h.c.inbox.Mu.Unlock()
	if ok {
		describeRead(&m, d)
	}
	return ok
}

func (h hooked) Poll(p []byte, d *rdshook.Datagram, patient bool) bool {
	c, w := h.c, &h.c.waiting
	if !w.mu.TryLock() {
		return false // another reader is doing the work
	}
	defer w.mu.Unlock()
	c.node.PushDeferred()
	if patient {
		c.inbox.Mu.Lock()
		reads := c.inbox.Reads
		c.inbox.Mu.Unlock()
		w.letStreamGetAhead(reads)
	}
	w.offer = session.Offer{Inbox: c.inbox, Message: inbox.Message{Buf: p}}
	var worthPolling bool
	poll := func() (progress bool) {
		progress, worthPolling = c.poll(&w.offer)
		return progress || h.HasCompletions()
	}
	for round := 0; round < maxPollRounds && !w.offer.Taken && !h.HasCompletions(); round++ {
		if progress := poll(); !patient || !progress && (!worthPolling || !w.waiter.WaitUnlocked(poll)) {
			break
		}
	}
	if w.offer.Message.Buf = nil; !w.offer.Taken {
		return h.Read(p, d)
	}
	describeRead(&w.offer.Message, d)
	return true
}

func (h hooked) Peek(p []byte, d *rdshook.Datagram) bool {
	in := h.c.inbox
	in.Mu.Lock()
	defer in.Mu.Unlock()
	if h.c.rings.Gather(true); in.Empty() {
		return false
	}
	m := inbox.Message{Buf: p}
	in.Peek(&m)
	describeRead(&m, d)
	return true
}

func (h hooked) Ready() bool {
	c := h.c
	c.inbox.Mu.Lock()
	defer c.inbox.Mu.Unlock()
	if c.rings.Gather(false) {
		return true
	}
	if c.inbox.Watch(c.flows.events); c.rings.Busy() {
		c.inbox.WakeReader() // no doorbell will ring for what Gather left
	}
	return false
}

func (h hooked) HasCompletions() bool { return h.c.flows.completions.ready.Load() > 0 }

func (h hooked) Rest() {
	if h.c.node.PushDeferred(); h.c.node.Busy() {
		h.c.node.GiveBack()
	}
}

// Write repeats the start of [Conn.WriteToAddrPort], which a shared function would slow.
func (h hooked) Write(p []byte, dst netip.AddrPort) bool {
	f := h.c.flows.cached(dst)
	if f == nil || len(p) > MaxDatagram {
		return false
	}
	raceRelease()
	f.Mu.Lock()
	accepted := h.c.writeGate.isOpen() && f.Transport.Put(p) == flow.Accepted
	f.Mu.Unlock()
	h.c.waiting.noteWrite()
	return accepted
}

func (h hooked) PlaceEmpty(from netip.AddrPort) {
	in := h.c.inbox
	in.Mu.Lock()
	defer in.Mu.Unlock()
	if !in.Closed() && in.Excess() <= inbox.Overshoot {
		in.Place(from, 0, nil)
	}
}

func (h hooked) Grant(cookie Cookie, dst netip.AddrPort) error {
	sharedMemory, err := h.c.route(dst.Addr())
	if err != nil {
		return err
	}
	return h.c.regions.Grant(cookie, dst, sharedMemory)
}

func (h hooked) SetBuffers(send, receive int) {
	c := h.c
	send, receive = min(send, maxBuffer), min(receive, maxBuffer)
	c.openMu.Lock()
	defer c.openMu.Unlock()
	c.config.SendBuffer, c.config.ReceiveBuffer = send, receive
	h.eachFlow(func(f *flow.Flow) {
		f.SendBuffer = send
		f.Changed()
	})
	c.inbox.Mu.Lock()
	defer c.inbox.Mu.Unlock()
	c.inbox.SetLimit(receive)
}

func (h hooked) AbandonUnreached(cause error) {
	h.eachFlow(func(f *flow.Flow) {
		if !f.Reachable {
			f.Transport.Abandon(cause)
		}
	})
}

func (h hooked) eachFlow(do func(*flow.Flow)) {
	for _, f := range h.c.flows.all() {
		f.Mu.Lock()
		do(f)
		f.Mu.Unlock()
	}
}
