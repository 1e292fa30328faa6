package shm

import (
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/spin"
)

const (
	// One drain takes no more than this, with each record counting recordCost more.
	drainBytes = ring.MaxSize
	recordCost = 256

	// A poll looks so many more times, which is quicker than the caller coming back.
	// Looking without a pause would get in the writer's way.
	extraPeeks = 2

	// A peer that invites is starting one more copy by the kernel, which this outlasts for up to 8 MiB.
	invitationTime = 600 * time.Microsecond
)

// receiver is the receiving state of a channel, guarded by its source's lock.
type receiver struct {
	_ [64]byte // another core may be sending

	in      ring.Reader
	packet  link.Packet
	stream  stream
	resumed []link.Owner

	rung    atomic.Bool // the bell's socket is readable
	evict   atomic.Bool // waiting datagrams are to be dropped
	closing bool        // the peer has gone, and the channel ends once its ring is empty
	ended   bool
}

func (c *Channel) onBell() {
	c.rung.Store(true)
	c.source.Serve()
}

// Drain implements [link.Input].
func (c *Channel) Drain(r *link.Round) (found, buffered bool) {
	if c.evict.Load() && c.evict.Swap(false) {
		c.resume(true)
	}
	if !c.is(up) || c.ended {
		return false, false
	}
	if c.rung.Load() && c.answerBell() {
		r.Invited = invitationTime
	}
	work := c.work(r)
	if r.Load += work; c.closing {
		c.windUp()
	}
	return work > 0, false
}

func (c *Channel) answerBell() (invited bool) {
	c.rung.Store(false)
	var heard [1]byte
	if _, err := c.bell.Read(heard[:]); err != nil && !c.closing {
		c.closing = true
		c.hub.engine.Readable.Ignore(c.bell.FD())
	}
	return heard[0] == invitation && c.peerLanes != nil
}

func (c *Channel) windUp() {
	if _, ready := c.in.Peek(); ready {
		c.hub.engine.Later(c.source)
	} else {
		c.fail("its process has exited, was killed, or has closed the device")
	}
}

func (c *Channel) fail(cause string) {
	if !c.ended {
		c.ended = true
		go c.end(cause) // the hub's Close waits for that
	}
}

// work returns a rough measure of what it did, in bytes.
func (c *Channel) work(r *link.Round) (bytes int) {
	if c.stream.leadEnds != 0 && r.Claimed() && c.stream.resting() {
		return 0
	}
	_, ready := c.in.Peek()
	for i := 0; !ready && i < extraPeeks; i++ {
		c.in.Anticipate()
		spin.Relax()
		_, ready = c.in.Peek()
	}
	if ready {
		// A caller that has some completions comes back for more, unless the source is the engine's.
		if bytes = (c.deliverSends(r) + r.N) * recordCost; r.N == 0 || !r.Claimed() {
			bytes += c.deliver(r)
		}
	}
	if c.blocked.Load() && c.resume(false) {
		bytes += link.HeavyLoad
	}
	return bytes
}

// deliver passes on the records that are there.
func (c *Channel) deliver(r *link.Round) (bytes int) {
	var owner Owner
	p, ownerIndex := &c.packet, uint32(indexMask+1)
	for size, ready := c.in.Peek(); ready; size, ready = c.in.Peek() {
		if bytes += recordCost; size != ring.Skip {
			payload, ok := decode(p, c.in.Record(size))
			if !ok {
				c.fail("its process corrupted the shared ring")
				break
			}
			if p.Dst != ownerIndex {
				if owner != nil {
					owner.Leave(r)
				}
				ownerIndex = p.Dst
				if owner = c.hub.owner(uint16(p.Dst)); owner != nil {
					owner.Enter()
				}
			}
			if p.Src, p.Dst = QPN(c.slot, p.Src), QPN(c.hub.slot, p.Dst); owner != nil {
				owner.Receive(r, c, p, payload)
			} else {
				c.TurnAway(p, link.Gone)
			}
			bytes += size
		}
		if _, madeRoom := c.in.Take(nil, size); madeRoom {
			c.wakePeer()
		}
		if r.Full() || bytes >= drainBytes {
			break
		}
	}
	if owner != nil {
		owner.Leave(r)
	}
	return bytes
}

// TurnAway answers a packet that reached no queue pair that is connected to its sender.
func (c *Channel) TurnAway(p *link.Packet, fault link.Fault) {
	if p.Op.IsRequest() && p.Flags&(link.First|link.Unreliable) == link.First {
		c.Tell(&link.Packet{Op: link.Nak, Flags: link.First, Fault: fault, Src: p.Dst, Dst: p.Src, Seq: p.Seq})
	}
}

// Watch implements [link.Input].
func (c *Channel) Watch() bool {
	if !c.is(up) || c.ended {
		return true
	}
	if !c.in.Sleep() || c.blocked.Load() && c.roomHasCome() {
		return false
	}
	c.in.SetFlags(0)
	return true
}

func (c *Channel) roomHasCome() bool {
	c.tx.Lock()
	defer c.tx.Unlock()
	return c.askForRoom()
}

// Unwatch implements [link.Input].
func (c *Channel) Unwatch() bool {
	if !c.is(up) {
		return false
	}
	c.in.Awake()
	c.in.SetFlags(flagAttended)
	return true
}
