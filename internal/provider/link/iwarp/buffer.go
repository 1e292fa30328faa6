package iwarp

import "github.com/weft-rdma/weft/internal/records"

// A buffer has one of two sizes, so that many links with a little data each take little memory.
const (
	smallBuffer = 4 << 10
	largeBuffer = 256 << 10
)

// A buffer is a queue of bytes in pooled memory. The zero value is empty, and holds none.
type buffer struct {
	chunk      *records.Chunk
	mem        []byte
	start, end int
}

func (b *buffer) len() int      { return b.end - b.start }
func (b *buffer) bytes() []byte { return b.mem[b.start:b.end] }

// room returns the memory that follows the bytes.
func (b *buffer) room() []byte { return b.mem[b.end:] }

// ensure makes room for n more bytes. The total must fit a large buffer.
func (b *buffer) ensure(n int) {
	if len(b.mem)-b.end < n {
		b.moveTo(max(sizeFor(b.len()+n), len(b.mem)))
	}
}

// trim gives back the memory that the bytes do not need.
func (b *buffer) trim() {
	if b.len() == 0 {
		b.release()
	} else if size := sizeFor(b.len()); size < len(b.mem) {
		b.moveTo(size)
	}
}

func sizeFor(n int) int {
	if n <= smallBuffer {
		return smallBuffer
	}
	return largeBuffer
}

// moveTo puts the bytes at the start of memory of the given size.
func (b *buffer) moveTo(size int) {
	if size == len(b.mem) {
		b.start, b.end = 0, copy(b.mem, b.bytes())
		return
	}
	chunk := records.NewChunk(size)
	n := copy(chunk.Bytes(), b.bytes())
	b.release()
	b.chunk, b.mem, b.end = chunk, chunk.Bytes(), n
}

// release drops the bytes.
func (b *buffer) release() {
	if b.chunk != nil {
		b.chunk.Release()
		*b = buffer{}
	}
}
