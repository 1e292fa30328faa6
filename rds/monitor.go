package rds

import (
	"context"
	"net"
	"net/netip"
	"sync"
)

// AllPortGroups is the mask that lets [Conn.WaitCleared] report every port.
const AllPortGroups = ^uint64(0)

// PortGroup returns the bit that stands for port in a congestion mask. As in
// Linux, ports with the same remainder modulo 64 share one.
func PortGroup(port uint16) uint64 { return 1 << (port % 64) }

// WaitCleared is the congestion monitor. It waits until a port in one of the
// groups of mask clears, after [Conn.TryWrite] to it failed with ENOBUFS, and
// returns those groups. A group that clears while nobody waits for it is kept
// for the next call. The port may be congested again by then, or have closed.
func (c *Conn) WaitCleared(ctx context.Context, mask uint64) (uint64, error) {
	if mask == 0 {
		return 0, c.opError("wait", netip.AddrPort{}, invalid("the mask is empty; use rds.PortGroup or rds.AllPortGroups"))
	}
	for !c.writeGate.isClosed() {
		cleared, changed := c.flows.takeCleared(mask)
		if cleared != 0 {
			return cleared, nil
		}
		select {
		case <-changed:
		case <-c.closing.Done():
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return 0, c.opError("wait", netip.AddrPort{}, context.Cause(ctx))
		}
	}
	return 0, c.opError("wait", netip.AddrPort{}, net.ErrClosed)
}

// A monitor collects the port groups that have cleared.
type monitor struct {
	monitorMu sync.Mutex
	cleared   uint64
	changed   chan struct{} // nil while nobody waits
}

// PortCleared implements [flow.Owner].
func (t *flowTable) PortCleared(port uint16) {
	if t.events != nil {
		t.events.Cleared(port)
	}
	t.noteCleared(port)
}

func (m *monitor) noteCleared(port uint16) {
	m.monitorMu.Lock()
	defer m.monitorMu.Unlock()
	m.cleared |= PortGroup(port)
	if m.changed != nil {
		close(m.changed)
		m.changed = nil
	}
}

// takeCleared returns the cleared groups in mask, or else a channel that closes at the next change.
func (m *monitor) takeCleared(mask uint64) (uint64, <-chan struct{}) {
	m.monitorMu.Lock()
	defer m.monitorMu.Unlock()
	cleared := m.cleared & mask
	m.cleared &^= mask
	if cleared == 0 && m.changed == nil {
		m.changed = make(chan struct{})
	}
	return cleared, m.changed
}
