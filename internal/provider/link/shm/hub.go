// Package shm is the link between opened devices on one host.
//
// A device holds a slot, by an abstract socket, and the slot is the top of each of
// its queue pair numbers. So a number alone says where to connect. Each pair of
// devices has one [Channel]: a ring each way, and the socket as the doorbell and
// the sign of life.
//
// The peer may be another user, and can rewrite the rings at any time. It can
// speak only for the queue pairs of its own slot.
package shm

import (
	"context"
	"errors"
	"net"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/region"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/sock"
)

// A queue pair number is a slot and an index. The lowest and the highest slot hold
// numbers that InfiniBand reserves.
const (
	FirstSlot = 1
	LastSlot  = 1<<(24-indexBits) - 2
	Indexes   = 1 << indexBits

	indexBits = 14
	indexMask = Indexes - 1
)

// After a failure to connect, datagrams to that slot are dropped for this long.
const datagramHoldOff = 100 * time.Millisecond

// The first datagram to another device of this process waits this long at most for their channel.
const ownHandshakePatience = time.Second

// QPN joins a slot and an index.
func QPN(slot int, index uint32) uint32 { return uint32(slot)<<indexBits | index }

// Split is the reverse of [QPN].
func Split(qpn uint32) (slot, index int) { return int(qpn >> indexBits), int(qpn & indexMask) }

func socketName(slot int) string { return "verbs/" + strconv.Itoa(slot) }

// Config is what a hub needs from its device.
type Config struct {
	Engine   *link.Engine
	Owner    func(index uint16) Owner // nil if there is no such queue pair
	Identity uint64                   // what the board holds, by which a peer checks its cross-process copies
	Board    *region.Board            // nil forbids direct copies, both ways
	Disabled bool                     // hold the slot, and refuse every channel
}

// A Hub holds a device's slot and its channels.
type Hub struct {
	config   Config
	engine   *link.Engine
	owner    func(index uint16) Owner
	slot     int
	listener *net.UnixListener

	bySlot [LastSlot + 1]atomic.Pointer[Channel] // changed under mu

	mu         sync.Mutex // taken after an owner's lock, and before a channel's
	channels   map[*Channel]struct{}
	handshakes map[*net.UnixConn]struct{}
	closed     bool
}

// Claim takes a slot. It fails with EADDRINUSE if another device has it.
func Claim(slot int, config Config) (*Hub, error) {
	listener, err := shm.Listen(socketName(slot))
	if err != nil {
		return nil, err
	}
	return &Hub{
		config: config, engine: config.Engine, owner: config.Owner, slot: slot, listener: listener,
		channels: map[*Channel]struct{}{}, handshakes: map[*net.UnixConn]struct{}{},
	}, nil
}

// Start lets other devices connect.
func (h *Hub) Start() {
	h.engine.Running.Go(func() { sock.Serve(h.listener.AcceptUnix, h.accepted) })
}

// Close ends every channel, and then gives up the slot.
func (h *Hub) Close() {
	h.mu.Lock()
	h.closed = true
	for c := range h.handshakes {
		c.Close()
	}
	h.mu.Unlock()
	for _, c := range h.snapshot() {
		c.end("this device was closed")
	}
	h.listener.Close()
}

func (h *Hub) snapshot() (channels []*Channel) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for c := range h.channels {
		channels = append(channels, c)
	}
	return channels
}

func (h *Hub) forget(c *Channel) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.channels, c)
	close(c.gone)
}

// vacate needs mu. A channel that never came up stays in its slot, to hold datagrams off.
func (h *Hub) vacate(c *Channel, was phase) {
	if was == up {
		h.bySlot[c.slot].CompareAndSwap(c, nil)
	}
}

// Attach is Connect, and tells owner when the channel ends.
func (h *Hub) Attach(slot int, owner Owner) (*Channel, error) {
	for {
		c, err := h.Connect(slot)
		if err != nil || c.attach(owner) {
			return c, err
		}
		if c.mem == nil { // it never came up
			return nil, errors.New(c.cause)
		}
	}
}

// Route returns the channel for datagrams to a slot, or nil if nobody is there.
// It waits only for a handshake within this process, which needs no owner's lock.
func (h *Hub) Route(slot int) *Channel {
	if slot < FirstSlot || slot > LastSlot {
		return nil
	}
	c := h.bySlot[slot].Load()
	if c == nil || c.is(dead) && c.deadFor() > datagramHoldOff {
		if c, _ = h.Connect(slot); c != nil && c.withinProcess {
			// Tests that open both ends expect a datagram to leave at once, as from an adapter.
			// Unlike another process, this one cannot be stopped, so the wait is short.
			ctx, cancel := context.WithTimeout(context.Background(), ownHandshakePatience)
			_ = c.Await(ctx) // or else the datagram waits, as it would for another process
			cancel()
		}
	}
	return c
}

func (c *Channel) deadFor() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return clock.Now() - c.diedAt
}

// Connect returns the channel to a slot, which may still be connecting. It never blocks.
func (h *Hub) Connect(slot int) (*Channel, error) {
	if slot < FirstSlot || slot > LastSlot {
		return nil, errNobody
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if c := h.bySlot[slot].Load(); c != nil && !c.hungUp() {
		return c, nil
	}
	if h.closed {
		return nil, net.ErrClosed
	}
	if slot == h.slot {
		return h.loopBack()
	}
	conn, err := shm.Dial(socketName(slot))
	if errors.Is(err, syscall.ECONNREFUSED) {
		return nil, errNobody
	} else if err != nil && !errors.Is(err, syscall.EAGAIN) {
		return nil, err
	}
	c := h.add(slot)
	if conn != nil {
		peer, err := shm.Peer(conn)
		c.withinProcess = err == nil && int(peer.Pid) == os.Getpid()
	}
	h.engine.Running.Go(func() { h.dial(c, conn) })
	return c, nil
}

var errNobody = errors.New("no process on this host answers for it; its own has exited, or has WEFT_SHM=off, which must be the same at both ends")

// add needs mu.
func (h *Hub) add(slot int) *Channel {
	c := h.newChannel(slot)
	h.channels[c] = struct{}{}
	h.bySlot[slot].Store(c)
	return c
}
