package shm

import (
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/region"
)

const gatePatience = time.Second

// Drain waits until no peer is copying with key, which has left the board.
func (h *Hub) Drain(key uint32) error {
	giveUpAt := clock.Now() + region.Patience
	for _, c := range h.snapshot() {
		if !c.awaitCopies(region.WithKey(key), giveUpAt) {
			return provider.Errorf(syscall.EBUSY, "a peer on %v has been in the middle of a copy for %v, and is probably stopped", c, region.Patience)
		}
	}
	return nil
}

// DrainGate waits for the peer's copy through a gate that has been closed, unless the peer is stopped.
func (c *Channel) DrainGate(gate int) {
	c.awaitCopies(region.ThroughGate(gate), clock.Now()+gatePatience)
}

// awaitCopies reports whether those that are under way have ended in time.
func (c *Channel) awaitCopies(f region.Filter, giveUpAt time.Duration) bool {
	return region.AwaitCopies(func() region.Marks { return c.marks(f) }, giveUpAt)
}

func (c *Channel) marks(f region.Filter) (marks region.Marks) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.is(up) && c.peerLanes != nil {
		marks = c.peerLanes.Marks(f)
	}
	return marks
}
