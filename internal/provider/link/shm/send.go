package shm

import (
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/spin"
)

const (
	// Datagrams wait this long for a peer that takes nothing, and are then dropped.
	datagramPatience = 250 * time.Millisecond

	// A ring that has touched more than keptBytes gives its pages back once it is quiet.
	keptBytes = 32 << 10
	tidyEvery = 500 * time.Millisecond

	// A peer that provokes more refusals than this without reading them gets no more.
	maxControls = 1 << 16
)

// sender is the sending state of a channel.
type sender struct {
	tx       spin.Mutex
	out      ring.Writer
	live     bool   // this batch has the ring
	dropping bool   // the reserved packet goes nowhere
	bin      []byte // and is written here

	blocked  atomic.Bool // somebody waits for room
	waiting  []link.Owner
	waiters  map[link.Owner]struct{}
	controls []link.Packet // what Tell had no room for

	stall    *time.Timer
	stalling bool // the timer runs
	stalled  bool // it has run out

	tidy                 *time.Timer
	tidying              bool
	tidiedAt, releasedAt uint64
}

// Begin implements [link.Link].
func (c *Channel) Begin() {
	c.tx.Lock()
	c.live = c.is(up)
}

// Reserve implements [link.Link].
func (c *Channel) Reserve(owner link.Owner, p *link.Packet, size int) ([]byte, bool) {
	if len(c.controls) == 0 { // which nothing may overtake
		if room, ok := c.reserve(p, size); ok {
			return room, true
		}
	}
	return c.refuse(owner, p, size)
}

func (c *Channel) reserve(p *link.Packet, size int) ([]byte, bool) {
	if !c.live {
		return nil, false
	}
	flags := p.Flags | link.Last
	if size > maxPayload {
		flags, size = p.Flags, maxPayload
	}
	n := headerLen(p, size)
	record, ok := c.out.Reserve(n + size)
	if !ok {
		return nil, false
	}
	encode(record, n, p, flags)
	c.dropping = false
	return record[n:], true
}

func (c *Channel) refuse(owner link.Owner, p *link.Packet, size int) ([]byte, bool) {
	if p.Op == link.Datagram {
		if c.stalled || c.is(dead) {
			c.dropping = true
			c.wantRoom()
			return c.discard(size), true
		}
		if !c.stalling {
			c.stalling = true
			c.stall.Reset(datagramPatience)
		}
	}
	if _, known := c.waiters[owner]; !known && !c.is(dead) {
		if c.waiters == nil {
			c.waiters = map[link.Owner]struct{}{}
		}
		c.waiters[owner] = struct{}{}
		c.waiting = append(c.waiting, owner)
	}
	c.wantRoom()
	return nil, false
}

func (c *Channel) discard(size int) []byte {
	if len(c.bin) < size {
		c.bin = make([]byte, size)
	}
	return c.bin[:size]
}

// wantRoom has the reader say when it makes room. It needs tx.
func (c *Channel) wantRoom() {
	c.blocked.Store(true)
	if c.live && c.askForRoom() && !c.source.LeaveToCallers() {
		c.hub.engine.Later(c.source)
	}
}

// askForRoom reports whether there is room already. It needs tx.
func (c *Channel) askForRoom() bool {
	c.out.Ask(ring.WantSpace)
	c.wakePeer() // for its fence too
	return c.out.HasRoom(ring.MaxRecord)
}

// Commit implements [link.Link].
func (c *Channel) Commit() {
	if !c.dropping {
		c.out.Publish()
	}
}

// End implements [link.Link].
func (c *Channel) End() {
	if c.live {
		c.out.Reveal()
		c.wakePeer()
		if !c.tidying && c.out.Position()-c.releasedAt > keptBytes {
			c.tidying = true
			c.tidy.Reset(tidyEvery)
		}
	}
	c.tx.Unlock()
}

// What the doorbell's one byte says.
const (
	chime = iota
	invitation
)

// Invite asks the peer to poll for a moment, if it has a processor to spare. It is
// for a caller that may use Direct.
func (c *Channel) Invite() { c.ringBell(invitation) }

// wakePeer needs tx or the source's lock.
func (c *Channel) wakePeer() {
	if c.out.Commit() {
		c.ringBell(chime)
	}
}

// ringBell cannot fail to any effect: a full socket already holds a wake-up, and onBell sees a dead peer.
//
//go:noinline
func (c *Channel) ringBell(sound byte) { _, _ = c.pull.Send([]byte{sound}) }

// Tell implements [link.Link].
func (c *Channel) Tell(p *link.Packet) {
	c.Begin()
	defer c.End()
	if len(c.controls) == 0 && c.put(p) || c.is(dead) {
		return
	}
	if p.Op == link.Nak && len(c.controls) >= maxControls {
		return
	}
	c.controls = append(c.controls, *p)
	c.wantRoom()
}

func (c *Channel) put(p *link.Packet) bool {
	_, ok := c.reserve(p, 0)
	if ok {
		c.Commit()
	}
	return ok
}

// resume lets those who wait for room go on, if there is some. It needs the source's lock.
func (c *Channel) resume(evenIfFull bool) bool {
	c.Begin()
	hasRoom := c.live && c.out.HasRoom(ring.MaxRecord)
	if !hasRoom && !evenIfFull {
		c.End()
		return false
	}
	for len(c.controls) > 0 && c.put(&c.controls[0]) {
		c.controls = c.controls[1:]
	}
	if hasRoom && (c.stalling || c.stalled) {
		c.stalling, c.stalled = false, false
		c.stall.Stop()
	}
	owners := c.waiting
	c.waiting, c.resumed = c.resumed[:0], nil
	clear(c.waiters)
	c.blocked.Store(len(c.controls) > 0 || c.stalled)
	c.End()

	// The first fills the ring and asks again at once, so the order rotates.
	for i := range owners {
		owners[(i+1)%len(owners)].Resume()
	}
	clear(owners)
	c.resumed = owners
	return true
}

func (c *Channel) giveUpOnDatagrams() {
	c.tx.Lock()
	defer c.tx.Unlock()
	if c.stalling {
		c.stalling, c.stalled = false, true
		c.evict.Store(true)
		c.hub.engine.Later(c.source)
	}
}

func (c *Channel) tidyUp() {
	c.tx.Lock()
	defer c.tx.Unlock()
	if !c.is(up) {
		return
	}
	position := c.out.Position()
	recent := position - c.tidiedAt
	c.tidiedAt = position
	if recent >= ring.MaxSize || !c.out.Drained() {
		c.tidy.Reset(tidyEvery)
		return
	}
	c.tidying, c.releasedAt = false, position
	shm.Release(c.out.Data())
}
