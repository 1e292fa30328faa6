package relay

import (
	"net"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/sock"
)

// While a node is down and its processes cannot host it, one of them remembers its
// incarnation for the next host. Their peers would otherwise be told of a restart.

const recallTimeout = 100 * time.Millisecond

func memoryName(addr netip.Addr) string { return name(addr) + "/memory" }

// Remember tells the incarnation to whoever asks, until stop is called. It returns nil if another process does.
func Remember(addr netip.Addr, incarnation uint64) (stop func()) {
	l, err := shm.Listen(memoryName(addr))
	if err != nil {
		return nil
	}
	go sock.Serve(l.AcceptUnix, func(c *net.UnixConn) {
		_ = Say(c, incarnation) // a new connection has room
		c.Close()
	})
	return func() { l.Close() }
}

// Recall returns the incarnation that is being remembered, or 0.
func Recall(addr netip.Addr) uint64 {
	c, err := shm.Dial(memoryName(addr))
	if err != nil {
		return 0
	}
	defer c.Close()
	_ = c.SetReadDeadline(time.Now().Add(recallTimeout))
	incarnation, _ := Hear[uint64](c)
	return incarnation
}
