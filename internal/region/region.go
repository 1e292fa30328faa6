// Package region keeps track of memory that peers may reach: its keys, bounds and
// rights ([Table]), an allocator of memory that peers can map ([Alloc]), and the
// direct copies by which a process of the same user serves itself ([Board], [Peer]).
package region

import (
	"sync/atomic"
	"unsafe"

	"github.com/weft-rdma/weft/internal/provider"
)

// Access is a set of rights.
type Access = provider.Access

// A View is memory, and the terms on which a key opens it.
type View struct {
	Mem    []byte
	Addr   uint64 // by which peers name Mem[0]
	Access Access
	Domain uint16
}

// A Denial is why a key does not open some memory.
type Denial uint8

// The denials, after the zero value.
const (
	Allowed Denial = iota
	UnknownKey
	WrongDomain
	Forbidden
	OutOfBounds
)

// Open returns the bytes at a peer's address.
func (v *View) Open(domain uint16, need Access, addr uint64, length uint32) ([]byte, Denial) {
	return v.slice(domain, need, addr-v.Addr, length)
}

// OpenLocal is Open for an address in this process.
func (v *View) OpenLocal(domain uint16, need Access, address uintptr, length uint32) ([]byte, Denial) {
	return v.slice(domain, need, uint64(address-Address(v.Mem)), length)
}

func (v *View) slice(domain uint16, need Access, offset uint64, length uint32) ([]byte, Denial) {
	switch {
	case v.Domain != domain:
		return nil, WrongDomain
	case v.Access&need != need:
		return nil, Forbidden
	case !within(offset, uint64(length), uint64(len(v.Mem))):
		return nil, OutOfBounds
	}
	return v.Mem[offset:][:length], Allowed
}

// within does not overflow. An address below the start has wrapped to a huge offset.
func within(offset, length, size uint64) bool { return offset <= size && length <= size-offset }

// Address returns where buf starts.
func Address(buf []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(buf))) }

// A Region is an entry of a [Table]. Its fields do not change once it is there.
type Region struct {
	View
	Key uint32

	// Window is set if the entry only reserves Key's top 24 bits for something that
	// its user interprets.
	Window any

	// Owner is for the table's user to find its own record.
	Owner any

	revoked atomic.Bool
	users   atomic.Uint64
}

// Groups is how many groups of users a region tells apart.
const Groups = 64

// Use reports whether the region is still valid, and if so notes a group of users,
// modulo Groups. The caller holds a lock for as long as it touches the memory.
func (r *Region) Use(group uint8) bool {
	if bit := uint64(1) << (group % Groups); r.users.Load()&bit == 0 {
		r.users.Or(bit)
	}
	return !r.revoked.Load()
}

// Revoke makes Use fail, and returns a bit for each group that has called it. Once
// each of their locks has been free, nobody touches the memory. So a use costs no
// locked instruction.
func (r *Region) Revoke() (groups uint64) {
	r.revoked.Store(true)
	return r.users.Load()
}
