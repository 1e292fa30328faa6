package rdma

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/region"
)

// A gate's number is not reused while anyone knows it, so one ticket does for all.
const ticket = 1

var errNoSharing = errors.New("the socket allows no direct copies")

// abandoned keeps the memory of closed sockets that a stopped peer may yet copy to.
var abandoned struct {
	sync.Mutex
	tables []*Table
}

// sharing shows regions to peers on this host, each through a gate and in a domain of its own.
type sharing struct {
	direct   bool
	board    *region.Board // made when it is first needed
	identity uint64
	gates    map[netip.AddrPort]*gate
	idle     *gate // the last to have lost its users, which is likely to be wanted again
	free     []uint16
}

type gate struct {
	peer    netip.AddrPort
	number  uint16
	regions int
	lanes   []*region.Lanes
}

// gateFor returns nil if the peer has to use its ring.
func (t *Table) gateFor(peer netip.AddrPort) *gate {
	if g := t.idle; g != nil && g.peer == peer {
		t.idle = nil
		return g
	}
	if g := t.gates[peer]; g != nil {
		return g
	}
	if t.direct && t.board == nil && !t.closed {
		t.identity, t.gates = rand.Uint64(), map[netip.AddrPort]*gate{}
		t.board, _ = region.NewBoard(t.identity)
	}
	if t.board == nil || len(t.gates) == region.Gates {
		return nil
	}
	g := &gate{peer: peer, number: uint16(len(t.gates))}
	if last := len(t.free) - 1; last >= 0 {
		g.number, t.free = t.free[last], t.free[:last]
	}
	t.gates[peer] = g
	t.board.OpenGate(int(g.number), ticket, provider.RemoteAccess, g.number)
	return g
}

func (t *Table) dropIfUnused(g *gate) {
	if g.regions > 0 || len(g.lanes) > 0 || t.board == nil {
		return
	}
	if g, t.idle = t.idle, g; g != nil {
		t.board.CloseGate(int(g.number))
		delete(t.gates, g.peer)
		t.free = append(t.free, g.number)
	}
}

func (t *Table) publish(e *entry) {
	if e.gate = t.gateFor(e.peer); e.gate != nil {
		e.gate.regions++
		e.Domain = e.gate.number
		t.board.Publish(&e.Region, e.placement)
	}
}

// withdraw releases mu while it waits, which it does only until giveUpAt.
func (t *Table) withdraw(e *entry, giveUpAt time.Duration) error {
	g := e.gate
	if g == nil {
		return nil
	}
	err := t.board.Withdraw(&e.Region, func(key uint32) error {
		if !g.isCopying(key) || giveUpAt > 0 && t.awaitCopies(g, key, giveUpAt) {
			return nil
		}
		return provider.Errorf(syscall.EBUSY, "%v is in the middle of a copy, and is probably stopped", g.peer)
	})
	if err == nil {
		e.gate = nil
		g.regions--
		t.dropIfUnused(g)
	}
	return err
}

func (g *gate) isCopying(key uint32) bool {
	marks := g.marks(key)
	return marks.Any()
}

func (g *gate) marks(key uint32) (marks region.Marks) {
	for _, lanes := range g.lanes {
		for i, mark := range lanes.Marks(region.WithKey(key)) {
			marks[i] |= mark
		}
	}
	return marks
}

func (t *Table) awaitCopies(g *gate, key uint32, giveUpAt time.Duration) bool {
	t.mu.Unlock()
	defer t.mu.Lock()
	return region.AwaitCopies(func() region.Marks {
		t.mu.Lock()
		defer t.mu.Unlock()
		return g.marks(key)
	}, giveUpAt)
}

func (t *Table) stopSharing() {
	if t.count > 0 {
		abandoned.Lock()
		defer abandoned.Unlock()
		abandoned.tables = append(abandoned.tables, t)
	} else if t.board != nil {
		t.board.Close()
		t.board, t.gates, t.idle = nil, nil, nil
	}
}

// An Invitation is what a peer needs, beside the board, to copy by itself.
type Invitation struct{ BoardAddress, Identity, Gate, Ticket uint64 }

// Invite lets a peer on this host copy by itself, showing its copies in lanes, until it
// has gone and leave is called. send must pass the invitation on without waiting.
func (t *Table) Invite(peer netip.AddrPort, lanes *region.Lanes, send func(_ Invitation, boardFD int) error) (leave func(), err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	g := t.gateFor(peer)
	if g == nil {
		return nil, errNoSharing
	}
	fd, address := t.board.Share()
	if err := send(Invitation{address, t.identity, uint64(g.number), ticket}, fd); err != nil {
		t.dropIfUnused(g)
		return nil, err
	}
	g.lanes = append(g.lanes, lanes)
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		g.lanes = slices.DeleteFunc(g.lanes, func(l *region.Lanes) bool { return l == lanes })
		t.dropIfUnused(g)
	}, nil
}
