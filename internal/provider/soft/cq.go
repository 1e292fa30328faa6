package soft

import (
	"sync/atomic"
	"syscall"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/spin"
)

type arming uint8

const (
	disarmed arming = iota
	armedSolicited
	armedAll
)

type cq struct {
	object
	owner any

	// plain is 0 while the queue is empty, disarmed and in order. A poller then need
	// not lock it, and completions may bypass it.
	plain atomic.Uint64
	taken atomic.Uint64 // the position up to which all completions have left it

	mu       spin.Mutex
	ring     []provider.WC
	head     int
	count    int
	added    uint64
	armed    arming
	sleepers int
	broken   error // it has overflowed, or is closed
	finished error // why there is no point in waiting

	noticedAt, solicitedAt uint64 // what added was at the last notification, and at the last cause for one of armedSolicited

	moved []uint64 // the positions of the oldest completions, after a Purge has closed gaps among them

	wake     chan struct{} // for one sleeper, who passes it on
	notified chan struct{}
	onNotify func() // or nil; guarded by mu

	progress
}

func (d *device) NewCQ(size int, owner any) (provider.CQ, error) {
	if err := inRange("the CQ's size", size, 1, maxCQE); err != nil {
		return nil, err
	}
	c := &cq{owner: owner, ring: make([]provider.WC, size), wake: make(chan struct{}, 1), notified: make(chan struct{}, 1)}
	return c, d.open(&c.object, kindCQ)
}

// unlock publishes the state first.
func (c *cq) unlock() {
	var plain uint64
	if c.count > 0 || c.armed != disarmed || c.broken != nil {
		plain = 1
	}
	if c.plain.Load() != plain {
		spin.StoreRelease(&c.plain, plain)
	}
	if c.sleepers > 0 && (c.count > 0 || c.broken != nil || c.finished != nil) {
		spin.Signal(c.wake)
	}
	c.mu.Unlock()
}

// push adds a completion, and returns its position, which counts from 1.
func (c *cq) push(wc *provider.WC, solicited bool) (position uint64, err error) {
	c.mu.Lock()
	defer c.unlock()
	if c.count == len(c.ring) && c.broken == nil {
		c.broken = refused(syscall.EOVERFLOW, "a CQ of %d entries has overflowed; poll it sooner, or make it as large as its queues together", len(c.ring))
		c.device.events.raise(provider.EventCQOverflow, c.owner, c.broken)
		c.notify(true)
	}
	if c.broken != nil {
		return 0, c.broken
	}
	i := c.head + c.count
	if i >= len(c.ring) {
		i -= len(c.ring)
	}
	c.ring[i] = *wc
	c.count++
	c.added++
	c.notify(solicited || wc.Err != nil)
	return c.added, nil
}

func (c *cq) notify(solicited bool) {
	if solicited {
		c.solicitedAt = c.added
	}
	if c.armed == armedAll || c.armed == armedSolicited && solicited {
		c.noticedAt = c.added
		if c.armed = disarmed; c.onNotify != nil {
			c.onNotify()
		} else {
			spin.Signal(c.notified)
		}
	}
}

// take moves completions to out.
func (c *cq) take(out []provider.WC) (n int, err error) {
	c.mu.Lock()
	defer c.unlock()
	if c.count == 0 {
		return 0, c.broken
	}
	n = min(len(out), c.count)
	first := copy(out[:n], c.ring[c.head:])
	copy(out[first:n], c.ring)
	if c.head, c.count = c.head+n, c.count-n; c.count == 0 {
		c.head = 0 // so that a queue that keeps up stays in the cache
	} else if c.head >= len(c.ring) {
		c.head -= len(c.ring)
	}
	if len(c.moved) > 0 {
		c.moved = c.moved[min(n, len(c.moved)):]
	}
	spin.StoreRelease(&c.taken, c.position(0)-1)
	return n, nil
}

// position returns what push did for the completion that has i before it, or will for the next one.
func (c *cq) position(i int) uint64 {
	if i < len(c.moved) {
		return c.moved[i]
	}
	return c.added + 1 - uint64(c.count-i)
}

// finish ends waiting on an empty queue, unless the program has given it a second queue pair.
func (c *cq) finish(cause error) {
	c.device.mu.Lock()
	alone := c.users[kindQP] == 1
	c.device.mu.Unlock()
	if alone {
		c.mu.Lock()
		c.finished = cause
		c.unlock()
	}
}

func (c *cq) Arm(solicitedOnly bool) error {
	c.mu.Lock()
	err := c.arm(solicitedOnly)
	c.unlock()
	c.releaseSources()
	return err
}

// arm needs the lock.
func (c *cq) arm(solicitedOnly bool) error {
	wanted := armedAll
	if solicitedOnly {
		wanted = armedSolicited
	}
	if c.broken == nil {
		c.armed = max(c.armed, wanted)
	}
	return c.broken
}

func (c *cq) Watch(solicitedOnly bool) error {
	c.mu.Lock()
	defer c.unlock()
	err := c.arm(solicitedOnly)
	known := max(c.noticedAt, c.added-uint64(c.count))
	if c.added > known && (c.armed == armedAll || c.armed == armedSolicited && c.solicitedAt > known) {
		c.notify(true)
	}
	return err
}

func (c *cq) Rest() { c.releaseSources() }

func (c *cq) Notified() <-chan struct{} { return c.notified }

func (c *cq) OnNotify(notify func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.onNotify = notify
}

func (c *cq) Size() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.ring)
}

func (c *cq) Resize(size int) error {
	if err := inRange("the CQ's size", size, 1, maxCQE); err != nil {
		return err
	}
	ring := make([]provider.WC, size)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.broken != nil:
		return c.broken
	case size < c.count:
		return invalid("the CQ holds %d completions, which a size of %d would lose", c.count, size)
	}
	first := copy(ring[:c.count], c.ring[c.head:])
	copy(ring[first:c.count], c.ring)
	c.ring, c.head = ring, 0
	return nil
}

func (c *cq) Purge(qpn uint32) {
	c.mu.Lock()
	defer c.unlock()
	at := func(i int) *provider.WC { return &c.ring[(c.head+i)%len(c.ring)] }
	first := 0
	for first < c.count && at(first).QPN != qpn {
		first++
	}
	if first == c.count {
		return
	}
	kept := make([]uint64, 0, c.count-1)
	for i := range c.count {
		if wc := at(i); wc.QPN != qpn {
			*at(len(kept)) = *wc
			kept = append(kept, c.position(i))
		}
	}
	c.count, c.moved = len(kept), kept
	spin.StoreRelease(&c.taken, c.position(0)-1)
}

func (c *cq) Close() error {
	if err := c.beginClose(); err != nil {
		return err
	}
	c.mu.Lock()
	c.broken, c.count, c.armed = errClosed("CQ"), 0, disarmed
	close(c.notified)
	c.unlock()
	c.device.events.discard(c.owner)
	c.finishClose()
	return nil
}
