package rig

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft-rdma/weft/verbs"
)

// AllAccess is every right that a region can have.
const AllAccess = verbs.LocalWrite | verbs.RemoteAccess | verbs.WindowBind

// guardLen bytes lie on each side of a Buffer. It keeps the region aligned for atomics.
const guardLen = 64

var (
	noise = sync.OnceValue(func() []byte {
		pool := make([]byte, 9<<20)
		_, _ = rand.NewChaCha8([32]byte{}).Read(pool) // never fails
		return pool
	})
	noiseTaken atomic.Int64
)

// Noise returns up to 8 MiB that differ from call to call. They must not be changed.
func Noise(size int) []byte { return noise()[noiseTaken.Add(4099)%(1<<20):][:size:size] }

// A Buffer is a region full of noise between guard bytes, with a model of what it
// should hold. The guards are checked when the test ends.
type Buffer struct {
	*verbs.MR
	t            *T
	whole, model []byte // both with the guards
}

// Buffer registers size bytes of the target's kind of memory, with every right.
func (h *Host) Buffer(size int) *Buffer {
	h.t.Helper()
	return h.BufferWith(size, AllAccess)
}

// BufferWith is Buffer with chosen rights.
func (h *Host) BufferWith(size int, access verbs.Access) *Buffer {
	h.t.Helper()
	return h.BufferIn(h.t.Memory(size+2*guardLen), access)
}

// BufferIn makes a Buffer of all but the edges of memory.
func (h *Host) BufferIn(memory []byte, access verbs.Access) *Buffer {
	h.t.Helper()
	b := &Buffer{t: h.t, whole: memory, model: slices.Clone(Noise(len(memory)))}
	copy(memory, b.model)
	end := len(memory) - guardLen
	h.t.Cleanup(func() {
		if !bytes.Equal(memory[:guardLen], b.model[:guardLen]) || !bytes.Equal(memory[end:], b.model[end:]) {
			h.t.Errorf("bytes outside a region of %d bytes were changed", end-guardLen)
		}
	})
	b.MR = h.Register(memory[guardLen:end], access)
	return b
}

// Memory returns zeroed memory of the target's kind.
func (t *T) Memory(size int) []byte {
	t.Helper()
	if !t.Target.Alloc {
		return make([]byte, size)
	}
	memory, err := verbs.Alloc(size)
	t.Must(err)
	t.Own(func() error { return verbs.Free(memory) })
	return memory
}

// Register makes a plain region.
func (h *Host) Register(memory []byte, access verbs.Access) *verbs.MR {
	h.t.Helper()
	mr, err := h.PD.Register(memory, access)
	h.t.Must(err)
	h.t.Own(mr.Deregister)
	return mr
}

// All names the whole region.
func (b *Buffer) All() []verbs.SGE { return b.SGL(b.Bytes()) }

// Part names size bytes from offset on. They may reach into the guards.
func (b *Buffer) Part(offset, size int) []verbs.SGE { return b.SGL(b.whole[guardLen+offset:][:size]) }

// Request returns a peer's request on the region from offset on, with the peer's buffers sgl.
func (b *Buffer) Request(op verbs.Opcode, offset int, sgl []verbs.SGE) verbs.SendWR {
	return verbs.SendWR{Op: op, SGL: sgl, RemoteAddr: b.Addr() + uint64(offset), RKey: b.RKey()}
}

// Model returns what the region should hold, for the test to read or change.
func (b *Buffer) Model() []byte { return b.model[guardLen : len(b.model)-guardLen] }

// Expect checks that data has arrived at offset, and that nothing else has changed.
func (b *Buffer) Expect(offset int, data []byte) {
	b.t.Helper()
	copy(b.Model()[offset:], data)
	b.Check()
}

// ExpectDatagram is Expect for a UD receive whose completion gave length.
func (b *Buffer) ExpectDatagram(length int, payload []byte) {
	b.t.Helper()
	b.t.Want(length == verbs.GRHLen+len(payload), "a datagram of %d bytes completed with length %d", len(payload), length)
	copy(b.Model(), b.Bytes()[:verbs.GRHLen])
	b.Expect(verbs.GRHLen, payload)
}

// Check compares the region and its guards with the model.
func (b *Buffer) Check() {
	b.t.Helper()
	if bytes.Equal(b.whole, b.model) {
		return
	}
	for i, got := range b.whole {
		b.t.Want(got == b.model[i], "byte %d of a region of %d is %#x, want %#x", i-guardLen, len(b.Model()), got, b.model[i])
	}
	b.t.Want(false, "the region changed while it was being checked")
}

const (
	mark       = "revoked!"
	markStride = 4096
)

// Mark writes a word into each page of the region. It goes backwards and is quick,
// so it gets ahead of a copy that is under way, which then destroys or carries marks.
func (b *Buffer) Mark() {
	for memory, at := b.Bytes(), len(b.Bytes())-len(mark); at >= 0; at -= markStride {
		copy(memory[at:], mark)
	}
}

// WantMarks checks that the region has all the marks, or none.
func (b *Buffer) WantMarks(all bool) {
	b.t.Helper()
	for memory, at := b.Bytes(), len(b.Bytes())-len(mark); at >= 0; at -= markStride {
		if (string(memory[at:][:len(mark)]) == mark) != all {
			b.t.Want(false, "a request reached byte %d of %d after the region was revoked", at, len(memory))
		}
	}
}
