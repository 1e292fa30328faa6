package shm

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/region"
	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/sock"
)

// A segment holds a half for each direction: a ring, and the lanes of its writer.
const (
	ringBytes   = ring.ControlSize + ring.MaxSize
	halfBytes   = ringBytes + ring.ControlSize
	segmentSize = 2 * halfBytes
)

// flagAttended, on a ring, means that its reader is polling it.
const flagAttended = 1

// An Owner is a queue pair.
type Owner interface {
	link.Owner

	// ChannelUp says that a channel that was connecting when the owner attached is up.
	ChannelUp()

	// TakeSends is a run of [Channel.PeekSend] and [Channel.DropSend], in place of
	// Enter, Receive and Leave. It returns their number, which may be 0, and whether
	// the queue pair has posted nothing since the last call.
	TakeSends(r *link.Round, from *Channel) (count int, oneWay bool)
}

type phase uint32

const (
	connecting phase = iota
	up
	dead
)

// A Channel joins two opened devices, and carries the packets of all their queue
// pairs. So a queue pair costs no memory, descriptor or polling of its own.
type Channel struct {
	hub    *Hub
	slot   int
	phase  atomic.Uint32
	source *link.Source

	withinProcess bool // set under the hub's lock, by the end that dials

	// Set before the phase is up.
	pid       int
	mem       []byte
	bell      sock.Socket // the peer's chimes arrive here, and its end shows here
	pull      sock.Socket // ours go there; the same socket, unless the device talks to itself
	direct    *region.Peer
	peerLanes *region.Lanes // if the peer may copy directly

	sender
	receiver

	mu       sync.Mutex // taken after an owner's lock
	attached map[link.Owner]Owner
	cause    string // why it is dead
	diedAt   time.Duration
	ready    chan struct{} // closed once it is up
	gone     chan struct{} // closed once end has finished
}

func (h *Hub) newChannel(slot int) *Channel {
	c := &Channel{hub: h, slot: slot, attached: map[link.Owner]Owner{}, ready: make(chan struct{}), gone: make(chan struct{})}
	c.source = h.engine.NewSource(c, false)
	c.tidy = clock.StoppedTimer(c.tidyUp)
	c.stall = clock.StoppedTimer(c.giveUpOnDatagrams)
	return c
}

func (c *Channel) is(p phase) bool { return phase(c.phase.Load()) == p }

// install brings the channel up on mem, of which this end writes half number ours.
func (c *Channel) install(mem []byte, ours, theirs int) (ourLanes, theirLanes *region.Lanes) {
	half := func(i int) ([]byte, *region.Lanes) {
		start := i * halfBytes
		return mem[start:][:ringBytes], (*region.Lanes)(unsafe.Pointer(&mem[start+ringBytes]))
	}
	out, ourLanes := half(ours)
	in, theirLanes := half(theirs)
	c.mem = mem
	c.out, _ = ring.NewWriter(out) // the sizes are valid
	c.in, _ = ring.NewReader(in)
	return ourLanes, theirLanes
}

// start follows install. It needs the hub's lock.
func (c *Channel) start() {
	c.tx.Lock() // so that whoever found it down has said so by the first drain
	c.phase.Store(uint32(up))
	c.tx.Unlock()
	close(c.ready)
	if err := c.hub.engine.Readable.Watch(c.bell.FD(), c.onBell); err != nil {
		go c.end("epoll refused its socket: " + err.Error())
	}
	c.hub.engine.Later(c.source)
	c.mu.Lock()
	owners := slices.Collect(maps.Values(c.attached))
	c.mu.Unlock()
	c.hub.engine.Running.Go(func() {
		for _, owner := range owners {
			owner.ChannelUp()
		}
	})
}

// Await waits for the channel to come up.
func (c *Channel) Await(ctx context.Context) error {
	select {
	case <-c.ready:
		return nil
	case <-c.gone:
		return errors.New(c.cause)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Up reports whether both ends have finished the handshake, and the channel has not ended.
func (c *Channel) Up() bool { return c.is(up) }

// Traits implements [link.Link].
func (c *Channel) Traits() link.Traits { return link.Traits{Name: "shm", Native: true} }

// Source implements [link.Link].
func (c *Channel) Source() *link.Source { return c.source }

func (c *Channel) String() string {
	if c.is(connecting) || c.pid == 0 {
		return "this host"
	}
	return fmt.Sprintf("this host (process %d)", c.pid)
}

// Direct returns the peer's memory, if it may be copied to and from directly. It
// can be used while the caller is attached and holds its own lock.
func (c *Channel) Direct() *region.Peer {
	if !c.is(up) {
		return nil
	}
	return c.direct
}

// Attended reports whether the peer is polling, for a caller to whom Direct returned a peer.
func (c *Channel) Attended() bool { return c.out.Flags()&flagAttended != 0 }

// Drained reports whether the peer has taken every packet, for the same caller, outside a batch.
func (c *Channel) Drained() bool {
	c.tx.Lock()
	defer c.tx.Unlock()
	return c.out.Drained()
}

// attach fails if the channel is dead.
func (c *Channel) attach(owner Owner) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.is(dead) {
		return false
	}
	c.attached[owner] = owner
	return true
}

// Detach implements [link.Link].
func (c *Channel) Detach(owner link.Owner) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.attached, owner)
}

// hungUp asks the kernel, since a new device may have the slot before the old one's end has been handled.
func (c *Channel) hungUp() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.is(up) {
		return c.is(dead)
	}
	fds := []unix.PollFd{{Fd: int32(c.bell.FD()), Events: unix.POLLRDHUP}}
	ready, _ := unix.Poll(fds, 0)
	return ready > 0
}

// end closes the channel and tells its owners. The caller holds no lock.
func (c *Channel) end(cause string) {
	c.source.Close()
	c.hub.mu.Lock()
	c.tx.Lock()
	c.mu.Lock()
	was := phase(c.phase.Swap(uint32(dead)))
	attached, waiting := c.attached, c.waiting
	if c.attached, c.waiting, c.controls = nil, nil, nil; was != dead {
		c.cause, c.diedAt = cause, clock.Now()
	}
	c.mu.Unlock()
	c.tx.Unlock()
	c.hub.vacate(c, was)
	c.hub.mu.Unlock()
	if was == dead {
		<-c.gone
		return
	}
	defer c.hub.forget(c)
	c.tidy.Stop()
	c.stall.Stop()
	c.hub.engine.Log.Debug("shared-memory channel ended", "peer", c.String(), "cause", cause)
	for owner := range attached {
		owner.Broken(c, &link.Break{Status: provider.StatusRetryExceeded, Cause: cause})
	}
	for _, owner := range waiting {
		owner.Resume()
	}
	if was == up {
		c.free()
	}
}

// free follows the last Broken, after which no owner has a direct copy under way.
func (c *Channel) free() {
	c.hub.engine.Readable.Ignore(c.bell.FD())
	_ = unix.Shutdown(c.bell.FD(), unix.SHUT_RDWR) // takes effect even while a child that is being started holds a copy
	if c.bell.Close(); c.pull != c.bell {
		c.pull.Close()
	}
	if c.direct != nil {
		c.direct.Close()
	}
	shm.Unmap(c.mem)
}
