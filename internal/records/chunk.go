package records

import (
	"math/bits"
	"os"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A chunk of class c holds 1<<c bytes and a little more, so that a payload
// whose length is a power of two fits together with its header.
const (
	minClass = 10
	maxClass = 20
	slack    = 128
)

// MaxSize is the size of the largest record.
const MaxSize = 1<<maxClass + slack

// trimEvery is how long a free chunk is kept for reuse, at least.
const trimEvery = 500 * time.Millisecond

// A Chunk is a counted reference to pooled memory that holds whole records.
// All its holders must share one lock.
type Chunk struct {
	buf     []byte // the records so far
	records int
	holders int
	next    *Chunk
}

// NewChunk returns a chunk that holds one record of size bytes, not zeroed.
func NewChunk(size int) *Chunk {
	c := take(size)
	c.buf, c.records = c.buf[:size], 1
	return c
}

// Bytes returns the chunk's records.
func (c *Chunk) Bytes() []byte { return c.buf }

// Hold keeps the chunk's memory from being reused until a matching Release.
func (c *Chunk) Hold() *Chunk {
	c.holders++
	return c
}

// Release ends one hold. The last returns the chunk to the pool.
func (c *Chunk) Release() {
	if c.holders--; c.holders == 0 {
		pools[classOf(cap(c.buf))].put(c)
	}
}

func classOf(size int) int { return bits.Len(uint(max(size-slack, 1<<minClass) - 1)) }

func take(size int) *Chunk {
	class := classOf(size)
	c := pools[class].get()
	if c == nil {
		c = &Chunk{buf: make([]byte, 1<<class+slack)}
	}
	*c = Chunk{buf: c.buf[:0], holders: 1}
	return c
}

var pools [maxClass + 1]pool

// A pool is a stack of free chunks. A sync.Pool would keep a burst's memory
// resident for minutes, since a program that does not allocate seldom collects.
type pool struct {
	mu       sync.Mutex
	free     []*Chunk
	unused   int // the first so many have not been needed since the last trim
	trimming bool
	timer    *time.Timer
}

func (p *pool) get() *Chunk {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.free) - 1
	if last < 0 {
		return nil
	}
	c := p.free[last]
	p.free[last] = nil
	p.free, p.unused = p.free[:last], min(p.unused, last)
	return c
}

func (p *pool) put(c *Chunk) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c.next = nil
	p.free = append(p.free, c)
	if !p.trimming {
		p.trimming = true
		if p.timer == nil {
			p.timer = time.AfterFunc(trimEvery, p.trim)
		} else {
			p.timer.Reset(trimEvery)
		}
	}
}

func (p *pool) trim() {
	p.mu.Lock()
	stale := append([]*Chunk(nil), p.free[:p.unused]...)
	kept := copy(p.free, p.free[p.unused:])
	clear(p.free[kept:])
	p.free, p.unused, p.trimming = p.free[:kept], kept, kept > 0
	if p.trimming {
		p.timer.Reset(trimEvery)
	}
	p.mu.Unlock()
	for _, c := range stale {
		discardPages(c.buf[:cap(c.buf)])
	}
}

// discardPages frees the whole pages inside b now, ahead of the collector.
func discardPages(b []byte) {
	page := os.Getpagesize()
	skip := int(-uintptr(unsafe.Pointer(&b[0]))) & (page - 1)
	if whole := (len(b) - skip) &^ (page - 1); whole > 0 {
		_ = unix.Madvise(b[skip:skip+whole], unix.MADV_DONTNEED) // only an economy
	}
}
