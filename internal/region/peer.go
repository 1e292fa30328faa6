package region

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/spin"
)

// A Peer is another process's [Board], and the means to copy to and from its memory.
type Peer struct {
	board   []byte
	layout  *layout
	lanes   *Lanes
	arenaFD int
	process process

	recent atomic.Pointer[mapping]
	mu     sync.RWMutex
	chunks map[uint64]*mapping
}

// A mapping is a chunk of the peer's arena. mem is nil if it cannot be mapped.
type mapping struct {
	offset uint64
	mem    []byte
}

// PeerConfig is what a process has learnt of another.
type PeerConfig struct {
	BoardFD, ArenaFD int // NewPeer keeps neither
	BoardAddress     uint64
	Identity         uint64
	Lanes            *Lanes

	PID    int // 0 if it is not visible
	Socket int // hangs up when the process ends or execs
}

// NewPeer maps a board, and finds out whether cross-process copying works.
func NewPeer(config PeerConfig) (p *Peer, err error) {
	p = &Peer{lanes: config.Lanes, chunks: map[uint64]*mapping{}}
	if p.board, err = shm.Map(config.BoardFD, 0, int(unsafe.Sizeof(layout{}))); err != nil {
		return nil, err
	}
	if p.arenaFD, err = unix.FcntlInt(uintptr(config.ArenaFD), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		shm.Unmap(p.board)
		return nil, err
	}
	hosted.Mark(p.arenaFD)
	p.layout = (*layout)(unsafe.Pointer(&p.board[0]))
	p.process.open(config)
	return p, nil
}

// Close unmaps everything. No [Target] may be in use, and none be opened later.
func (p *Peer) Close() {
	for _, m := range p.chunks {
		if m.mem != nil {
			shm.Unmap(m.mem)
		}
	}
	shm.Unmap(p.board)
	unix.Close(p.arenaFD)
	p.process.close()
}

// A Route is a way through one of the peer's gates. One goroutine uses it at a time.
type Route struct {
	Peer   *Peer
	Gate   int
	Ticket uint64

	// While a target is open:
	Mem     []byte // the target, or nil if it is not mapped
	address uint64
	lane    *atomic.Uint64
	idle    uint64

	last openedRegion
}

// Open makes length bytes at addr the route's target, if the peer allows that and
// they can be reached. It gives no reason, since the peer will when it is asked the
// slower way. The peer cannot deregister them until Close.
func (r *Route) Open(key uint32, need Access, addr uint64, length uint32) bool {
	p := r.Peer
	post := p.layout.posting(key)
	tag := post.tag.Load()
	if uint32(tag) != key || key == 0 || !r.mark(key) {
		return false
	}
	gate := &p.layout.gates[r.Gate]
	gateWas, offset := gate.Load(), addr-post.addr
	ticket, access, domain := splitGate(gateWas)
	if post.tag.Load() != tag || ticket != r.Ticket || domain != post.domain || access&post.access&need != need ||
		!within(offset, uint64(length), post.length) {
		r.Close()
		return false
	}
	last := &r.last
	last.tag, last.gate, last.tagWas, last.gateWas = &post.tag, gate, tag, gateWas
	last.access, last.addr, last.mem = access&post.access, post.addr, p.mapped(post)
	if within(offset, uint64(length), uint64(len(last.mem))) {
		r.Mem = last.mem[offset:][:length]
		return true
	}
	if r.Mem, r.address = nil, post.address+offset; !p.process.usable.Load() {
		r.Close()
		return false
	}
	return true
}

// An openedRegion is a region that may be used for as long as two words of the board stay as they were.
type openedRegion struct {
	tag, gate       *atomic.Uint64
	tagWas, gateWas uint64
	access          Access
	addr            uint64
	mem             []byte // nil unless it is mapped
}

func (o *openedRegion) isOpen() bool { return o.tag.Load() == o.tagWas && o.gate.Load() == o.gateWas }

// Reopen is a faster Open for the region that was opened last, if it is mapped. It
// returns the target, of 1 to [MaxPiece] bytes, or nil.
func (r *Route) Reopen(key uint32, need Access, addr uint64, length int) []byte {
	last := &r.last
	offset := addr - last.addr
	if uint32(last.tagWas) != key || last.access&need == 0 || length > MaxPiece || !within(offset, uint64(length), uint64(len(last.mem))) || !r.mark(key) {
		return nil
	}
	if !last.isOpen() {
		r.Close()
		return nil
	}
	return last.mem[offset : offset+uint64(length)]
}

func (r *Route) mark(key uint32) bool {
	lanes := r.Peer.lanes
	for i := range uint(len(lanes)) {
		lane := &lanes[(uint(r.Gate)+i)%uint(len(lanes))].mark
		if old := lane.Load(); old&1 == 0 && lane.CompareAndSwap(old, newMark(key, r.Gate, old+1)) {
			r.lane, r.idle = lane, (old+2)&countMask
			return true
		}
	}
	return false
}

// Spend hides the open region from every later Open, ahead of telling its owner to withdraw it.
func (r *Route) Spend() { r.last.tag.CompareAndSwap(r.last.tagWas, 0) }

// Close ends the use of the target.
func (r *Route) Close() { spin.StoreRelease(r.lane, r.idle) }

// mapped returns all of a region, or nil.
func (p *Peer) mapped(post *posting) []byte {
	if post.chunkSize == 0 {
		return nil
	}
	m := p.recent.Load()
	if m == nil || m.offset != post.chunkOffset {
		m = p.chunk(post.chunkOffset, post.chunkSize)
	}
	if offset, length := post.offset, post.length; within(offset, length, uint64(len(m.mem))) {
		return m.mem[offset:][:length]
	}
	return nil
}

func (p *Peer) chunk(offset, size uint64) *mapping {
	p.mu.RLock()
	m := p.chunks[offset]
	p.mu.RUnlock()
	if m == nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		if m = p.chunks[offset]; m == nil {
			m = &mapping{offset: offset}
			m.mem, _ = mapChunk(p.arenaFD, int64(offset), int(size)) // there are other ways to copy
			p.chunks[offset] = m
		}
	}
	p.recent.Store(m)
	return m
}

// MaxPiece is the most that is copied without a look at the board, so that an owner
// who withdraws a key or closes a gate does not wait long, nor does the garbage collector.
const MaxPiece = 4 << 20

// Copy writes the parts to the target, its last bytes last, or reads the target into them.
// It is as long as they are together. If Copy reports false, it has stopped part-way,
// because the kernel refused or the peer has changed its mind.
func (r *Route) Copy(write bool, parts [][]byte, length int) bool {
	if r.Mem == nil && length <= MaxPiece && len(parts) <= MaxParts {
		return r.Peer.process.copy(write, parts, r.address)
	}
	done := 0
	for _, part := range parts {
		for len(part) > 0 {
			piece := part[:min(len(part), MaxPiece)]
			switch {
			case !r.last.isOpen():
				return false
			case r.Mem == nil:
				if !r.Peer.process.copy(write, [][]byte{piece}, r.address+uint64(done)) {
					return false
				}
			case write:
				Place(r.Mem[done:], piece)
			default:
				Place(piece, r.Mem[done:][:len(piece)])
			}
			part, done = part[len(piece):], done+len(piece)
		}
	}
	return true
}
