package region

import (
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/shm"
)

// Gates is how many gates a board has.
const Gates = 1 << 14

// A region whose place on the board is taken is left to the slower path.
const boardKeys = 1 << 14

// TicketBits is the size of a gate's ticket.
const TicketBits = 45

// layout is a board in shared memory. Only its owner writes it, but for [Route.Spend].
type layout struct {
	identity uint64 // lets a peer check that cross-process copies reach this process
	_        [56]byte
	gates    [Gates]atomic.Uint64 // ticket, remote rights and domain
	keys     [boardKeys]posting
}

// A posting is a published region. The other fields are written before tag, and
// not again until every peer that saw tag has finished.
type posting struct {
	tag    atomic.Uint64 // the key, and above it a serial number, since a key can come again
	access Access
	domain uint16

	addr, length uint64
	address      uint64 // in the owner's process

	chunkOffset, chunkSize, offset uint64 // in the owner's arena, unless chunkSize is 0
}

func (l *layout) posting(key uint32) *posting { return &l.keys[key>>tagBits%boardKeys] }

func gateWord(ticket uint64, access Access, domain uint16) uint64 {
	return ticket<<19 | uint64(access&provider.RemoteAccess)>>1<<16 | uint64(domain)
}

func splitGate(word uint64) (ticket uint64, access Access, domain uint16) {
	return word >> 19, Access(word>>16<<1) & provider.RemoteAccess, uint16(word)
}

// A Board shows peers of the same user which memory they may copy to and from by
// themselves. It guards against mistakes, not malice: they could as well use ptrace.
//
// A peer needs a region's key and a gate, such as a queue pair, that is open to its
// ticket. It marks one of its [Lanes] with the key, checks both, and then copies.
// The owner withdraws the key and then waits for the marks to go.
type Board struct {
	segment shm.Segment
	layout  *layout

	mu     sync.Mutex
	taken  map[*posting]*Region
	serial uint32
}

// NewBoard returns an empty board.
func NewBoard(identity uint64) (*Board, error) {
	segment, err := shm.NewSegment(int(unsafe.Sizeof(layout{})))
	if err != nil {
		return nil, err
	}
	b := &Board{segment: segment, layout: (*layout)(unsafe.Pointer(&segment.Mem[0])), taken: map[*posting]*Region{}}
	b.layout.identity = identity
	return b, nil
}

// Share returns what a peer passes to [NewPeer].
func (b *Board) Share() (fd int, address uint64) { return b.segment.FD, uint64(Address(b.segment.Mem)) }

// Close frees the board. Nothing may be published, and no gate open.
func (b *Board) Close() {
	unix.Close(b.segment.FD)
	shm.Unmap(b.segment.Mem)
}

// OpenGate lets the holder of a ticket, which is not 0, use the regions of a domain.
func (b *Board) OpenGate(gate int, ticket uint64, access Access, domain uint16) {
	b.layout.gates[gate].Store(gateWord(ticket, access, domain))
}

// CloseGate undoes OpenGate. Copies that have begun go on, and their lanes show them.
func (b *Board) CloseGate(gate int) { b.layout.gates[gate].Swap(0) }

// Publish shows a region, if there is room.
func (b *Board) Publish(r *Region, place Placement) {
	b.mu.Lock()
	defer b.mu.Unlock()
	p := b.layout.posting(r.Key)
	if b.taken[p] != nil {
		return
	}
	b.taken[p] = r
	p.access, p.domain = r.Access, r.Domain
	p.addr, p.length, p.address = r.Addr, uint64(len(r.Mem)), uint64(Address(r.Mem))
	if p.chunkSize = 0; place.chunk != nil {
		p.chunkOffset, p.chunkSize, p.offset = uint64(place.chunk.offset), uint64(len(place.chunk.mem)), uint64(place.offset)
	}
	b.serial++
	p.tag.Store(uint64(b.serial)<<32 | uint64(r.Key))
}

// Withdraw hides a region, and then calls drain, which waits for the lanes that
// are marked with its key. If that fails, Withdraw may be repeated.
func (b *Board) Withdraw(r *Region, drain func(key uint32) error) error {
	p := b.layout.posting(r.Key)
	b.mu.Lock()
	published := b.taken[p] == r
	b.mu.Unlock()
	if !published {
		return nil
	}
	p.tag.Swap(0) // a swap, for its fence: see package ring
	if err := drain(r.Key); err != nil {
		return err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.taken, p)
	return nil
}

// MayShareWith reports whether a board would give a user nothing that it could not open under /proc.
func MayShareWith(uid uint32) bool {
	dumpable, _ := unix.PrctlRetInt(unix.PR_GET_DUMPABLE, 0, 0, 0, 0)
	return int(uid) == os.Geteuid() && dumpable == 1
}
