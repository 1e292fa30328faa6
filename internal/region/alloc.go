package region

import (
	"cmp"
	"math/bits"
	"os"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/shm"
)

// MaxAlloc is the size of the largest allocation.
const MaxAlloc = 1 << 38

const minChunk = 16 << 20

// The arena is one file of shared memory for the whole process, mapped in chunks.
// A chunk is cut into blocks of one size, a power of two, which wastes only address
// space. Freed pages go back to the system, but nothing is ever unmapped, so a late
// access by the program or a peer cannot crash it.
var arena struct {
	mu     sync.Mutex
	fd     int
	opened bool
	size   int64
	chunks []*chunk // by address
	spare  [64][]*chunk
}

type chunk struct {
	mem       []byte
	offset    int64 // in the file
	blockSize int
	free      []int       // offsets of blocks
	holds     map[int]int // for each block in use, how many regions lie in it
}

// ArenaFD returns the file that holds the allocator's memory. It stays open for good.
func ArenaFD() (int, error) {
	arena.mu.Lock()
	defer arena.mu.Unlock()
	return openArena()
}

func openArena() (fd int, err error) {
	if !arena.opened {
		arena.fd, err = shm.NewGrowingFile()
		arena.opened = err == nil
	}
	return arena.fd, err
}

// Alloc returns size zeroed bytes that start on a page.
func Alloc(size int) ([]byte, error) {
	if size <= 0 || size > MaxAlloc {
		return nil, provider.Errorf(syscall.EINVAL, "cannot allocate %d bytes; the size must be from 1 to 256 GiB", size)
	}
	class := bits.Len(uint(max(size, os.Getpagesize()) - 1))
	arena.mu.Lock()
	defer arena.mu.Unlock()
	spare := &arena.spare[class]
	if len(*spare) == 0 {
		c, err := newChunk(1 << class)
		if err != nil {
			return nil, provider.Errorf(err, "cannot allocate %d bytes: %v", size, err)
		}
		*spare = append(*spare, c)
	}
	c := (*spare)[len(*spare)-1]
	start := c.free[len(c.free)-1]
	if c.free = c.free[:len(c.free)-1]; len(c.free) == 0 {
		*spare = (*spare)[:len(*spare)-1]
	}
	c.holds[start] = 0
	return c.mem[start : start+size : start+size], nil
}

func newChunk(blockSize int) (*chunk, error) {
	fd, err := openArena()
	if err != nil {
		return nil, err
	}
	size := max(blockSize, minChunk)
	c := &chunk{offset: arena.size, blockSize: blockSize, holds: map[int]int{}}
	if err := shm.Resize(fd, arena.size+int64(size)); err != nil {
		return nil, err
	}
	arena.size += int64(size)
	if c.mem, err = mapChunk(fd, c.offset, size); err != nil {
		return nil, err
	}
	for start := size - blockSize; start >= 0; start -= blockSize {
		c.free = append(c.free, start)
	}
	arena.chunks = slices.Insert(arena.chunks, chunksUpTo(Address(c.mem)), c)
	return c, nil
}

func mapChunk(fd int, offset int64, size int) ([]byte, error) {
	mem, err := shm.Map(fd, offset, size)
	if err == nil {
		_ = unix.Madvise(mem, unix.MADV_HUGEPAGE) // takes effect only where the system allows it
	}
	return mem, err
}

// chunksUpTo counts the chunks that start at or before address.
func chunksUpTo(address uintptr) int {
	i, _ := slices.BinarySearchFunc(arena.chunks, address+1, func(c *chunk, target uintptr) int {
		return cmp.Compare(Address(c.mem), target)
	})
	return i
}

// locate finds the allocated block that holds all of buf, and buf's offset in the chunk.
func locate(buf []byte) (c *chunk, block, offset int) {
	i := chunksUpTo(Address(buf))
	if i == 0 || len(buf) == 0 {
		return nil, 0, 0
	}
	c = arena.chunks[i-1]
	offset = int(Address(buf) - Address(c.mem))
	block = offset &^ (c.blockSize - 1)
	if _, allocated := c.holds[block]; !allocated || offset+len(buf) > block+c.blockSize {
		return nil, 0, 0
	}
	return c, block, offset
}

// Free gives back what Alloc returned.
func Free(buf []byte) error {
	arena.mu.Lock()
	defer arena.mu.Unlock()
	c, block, offset := locate(buf[:cap(buf)])
	switch {
	case c == nil || offset != block:
		return provider.Errorf(syscall.EINVAL, "cannot free %p: Alloc did not return it, or it has been freed", buf)
	case c.holds[block] > 0:
		return provider.Errorf(syscall.EBUSY, "cannot free %p: it is still registered", buf)
	}
	if mem := c.mem[block:][:c.blockSize]; unix.Madvise(mem, unix.MADV_REMOVE) != nil {
		clear(buf[:cap(buf)])
	}
	delete(c.holds, block)
	if c.free = append(c.free, block); len(c.free) == 1 {
		class := bits.Len(uint(c.blockSize - 1))
		arena.spare[class] = append(arena.spare[class], c)
	}
	return nil
}

// A Placement is where memory lies in the arena. It is zero for any other memory.
type Placement struct {
	chunk         *chunk
	block, offset int
}

// Hold keeps buf from being freed until Release, if it is the allocator's.
func Hold(buf []byte) Placement {
	arena.mu.Lock()
	defer arena.mu.Unlock()
	c, block, offset := locate(buf)
	if c != nil {
		c.holds[block]++
	}
	return Placement{c, block, offset}
}

// IsFreed reports whether buf starts in memory that is the allocator's to hand out.
func IsFreed(buf []byte) bool {
	arena.mu.Lock()
	defer arena.mu.Unlock()
	i := chunksUpTo(Address(buf))
	if i == 0 || Address(buf)-Address(arena.chunks[i-1].mem) >= uintptr(len(arena.chunks[i-1].mem)) {
		return false
	}
	c, _, _ := locate(buf[:1])
	return c == nil
}

// Allocated reports whether the memory is the allocator's.
func (p Placement) Allocated() bool { return p.chunk != nil }

// Release undoes Hold.
func (p Placement) Release() {
	if p.chunk != nil {
		arena.mu.Lock()
		defer arena.mu.Unlock()
		p.chunk.holds[p.block]--
	}
}
