package region

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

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
	if whole := p.mapped(post); within(offset, uint64(length), uint64(len(whole))) {
		r.Mem, r.last = whole[offset:][:length], openedRegion{&post.tag, gate, tag, gateWas, access & post.access, post.addr, whole}
		return true
	}
	if r.Mem, r.address = nil, post.address+offset; !p.process.usable.Load() {
		r.Close()
		return false
	}
	return true
}

// An openedRegion is a mapped region that may be used for as long as two words of the board stay as they were.
type openedRegion struct {
	tag, gate       *atomic.Uint64
	tagWas, gateWas uint64
	access          Access
	addr            uint64
	mem             []byte
}

// Reopen is a faster Open for the mapped region that was opened last. It returns the
// target, which is not empty, or nil.
func (r *Route) Reopen(key uint32, need Access, addr uint64, length int) []byte {
	last := &r.last
	offset := addr - last.addr
	if uint32(last.tagWas) != key || last.access&need == 0 || !within(offset, uint64(length), uint64(len(last.mem))) || !r.mark(key) {
		return nil
	}
	if last.tag.Load() != last.tagWas || last.gate.Load() != last.gateWas {
		r.Close()
		return nil
	}
	return last.mem[offset : offset+uint64(length)]
}

func (r *Route) mark(key uint32) bool {
	lanes := r.Peer.lanes
	for i := range uint(len(lanes)) {
		lane := &lanes[(uint(r.Gate)+i)%uint(len(lanes))].mark
		if old := lane.Load(); old&1 == 0 && lane.CompareAndSwap(old, uint64(key)<<32|uint64(uint32(old)+1)) {
			r.lane, r.idle = lane, uint64(uint32(old)+2)
			return true
		}
	}
	return false
}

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

// Write copies the parts into the target, which is as long as they are together,
// and its last bytes last. It reports false if the kernel refused, maybe part-way.
func (r *Route) Write(parts [][]byte) bool {
	if r.Mem == nil {
		return r.Peer.process.copy(unix.SYS_PROCESS_VM_WRITEV, parts, r.address)
	}
	dst := r.Mem
	for _, part := range parts {
		Place(dst, part)
		dst = dst[len(part):]
	}
	return true
}

// Read is the reverse of Write.
func (r *Route) Read(parts [][]byte) bool {
	if r.Mem == nil {
		return r.Peer.process.copy(unix.SYS_PROCESS_VM_READV, parts, r.address)
	}
	src := r.Mem
	for _, part := range parts {
		Place(part, src[:len(part)])
		src = src[len(part):]
	}
	return true
}
