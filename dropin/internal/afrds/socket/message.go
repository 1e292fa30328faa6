package socket

import (
	"math"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/rds"
)

// This file views the program's memory. Only NULL can be told from a good pointer.

const maxIovecs = 1024

// View returns size bytes at p, which may be NULL if there are none.
func View(p unsafe.Pointer, size uint64) ([]byte, error) {
	switch {
	case size == 0:
		return nil, nil
	case size > math.MaxInt64:
		return nil, unix.EINVAL
	case p == nil || uint64(uintptr(p))+size < size:
		return nil, unix.EFAULT
	}
	return unsafe.Slice((*byte)(p), size), nil
}

// at is View for the structures of linux/rds.h, which hold addresses as integers.
func at(addr, size uint64) ([]byte, error) {
	return View(*(*unsafe.Pointer)(unsafe.Pointer(&addr)), size)
}

// A payload is a message's buffers.
type payload struct {
	parts []unix.Iovec
	size  int
}

func payloadOf(m *unix.Msghdr) (p payload, err error) {
	switch {
	case m.Iovlen > maxIovecs:
		return p, unix.EMSGSIZE
	case m.Iov == nil && m.Iovlen > 0:
		return p, unix.EFAULT
	}
	p.parts = unsafe.Slice(m.Iov, m.Iovlen)
	for _, part := range p.parts {
		if _, err := View(unsafe.Pointer(part.Base), part.Len); err != nil {
			return p, err
		}
		p.size += int(min(part.Len, math.MaxInt32))
	}
	return p, nil
}

func bytesOf(part unix.Iovec) []byte { return unsafe.Slice(part.Base, part.Len) }

// whole returns the payload in one piece, unless it is in several.
func (p payload) whole() (buf []byte, ok bool) {
	if len(p.parts) == 1 {
		return bytesOf(p.parts[0]), true
	}
	return nil, p.size == 0
}

// A scratch holds a datagram that the program has in several pieces.
type scratch struct{ buf []byte }

var scratches = sync.Pool{New: func() any { return new(scratch) }}

func newScratch(size int) *scratch {
	s := scratches.Get().(*scratch)
	if size = min(size, rds.MaxDatagram); cap(s.buf) < size {
		s.buf = make([]byte, size)
	}
	s.buf = s.buf[:size]
	return s
}

func (p payload) gather(into []byte) {
	for _, part := range p.parts {
		into = into[copy(into, bytesOf(part)):]
	}
}

func (p payload) scatter(from []byte) {
	for _, part := range p.parts {
		from = from[copy(bytesOf(part), from):]
	}
}

func nameOf(m *unix.Msghdr) ([]byte, error) {
	switch {
	case m.Name == nil:
		return nil, nil
	case m.Namelen > math.MaxInt32:
		return nil, unix.EINVAL
	}
	return unsafe.Slice(m.Name, min(m.Namelen, maxName)), nil
}

func controlOf(m *unix.Msghdr) ([]byte, error) {
	if m.Controllen > math.MaxInt32 {
		return nil, unix.ENOBUFS
	}
	return View(unsafe.Pointer(m.Control), m.Controllen)
}
