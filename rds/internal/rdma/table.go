// Package rdma is the owner's side of RDS's RDMA: a socket's regions and their
// cookies ([Table]), and the steps that a peer's flow carries out on them
// ([Responder]). Keys, bounds and direct copies are package region's.
package rdma

import (
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/region"
	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
)

// MaxRegion is the length of the largest region.
const MaxRegion = 2 << 30

// Flags are the terms of a region.
type Flags uint8

// With none, a peer may do anything.
const (
	ReadOnly Flags = 1 << iota
	WriteOnly
	UseOnce
	flagLimit
)

// Why a transfer is refused.
var (
	ErrBadCookie  = errors.New("the cookie is unknown, released, or for another peer")
	ErrOutOfRange = errors.New("the transfer reaches beyond the region")
	ErrAccess     = errors.New("the region is read-only or write-only")
	ErrMisaligned = errors.New("an atomic needs an address that is a multiple of 8")
)

// Cause explains a denial.
func Cause(d wire.Denial) error {
	return [...]error{wire.BadCookie: ErrBadCookie, wire.OutOfRange: ErrOutOfRange, wire.Forbidden: ErrAccess, wire.Misaligned: ErrMisaligned}[d]
}

var registered = inspect.RDSCounters.New("rdma_regions_registered")

// A cookie's low half is its region's key. The high half, random but for onceBit, is the
// region's address as package region sees it, so a direct copy checks all 64 bits too.
const onceBit = 1 << 63

func keyOf(cookie wire.Cookie) uint32  { return uint32(cookie) }
func baseOf(cookie wire.Cookie) uint64 { return uint64(cookie) &^ (1<<32 - 1) }

// IsUseOnce reports whether a cookie serves one transfer.
func IsUseOnce(cookie wire.Cookie) bool { return cookie&onceBit != 0 }

// An entry is a region.
type entry struct {
	region.Region
	placement region.Placement
	peer      netip.AddrPort // that its cookie was sent to
	gate      *gate          // through which that peer may copy by itself
	revoked   bool           // and waiting for such a copy to end
}

func (e *entry) cookie() wire.Cookie { return wire.Cookie(e.Addr | uint64(e.Key)) }

const keptEntries = 1024

// A Table holds one socket's regions.
type Table struct {
	releasing spin.Mutex // held by one Release or Close, for as long as it waits

	mu     spin.Mutex // held while a step touches a region; taken after any other lock
	keys   *region.Table
	count  int
	spare  []*entry
	closed bool
	sharing
}

// NewTable returns an empty table. With direct, peers on this host may copy by themselves.
func NewTable(direct bool) *Table {
	return &Table{keys: region.NewTable(), sharing: sharing{direct: direct}}
}

// Len counts the regions.
func (t *Table) Len() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.count
}

func (f Flags) access() (region.Access, error) {
	switch {
	case f >= flagLimit || f&ReadOnly != 0 && f&WriteOnly != 0:
		return 0, provider.Errorf(syscall.EINVAL, "flags %#x make no sense; use ReadOnly or WriteOnly or neither, and UseOnce", uint8(f))
	case f&ReadOnly != 0:
		return provider.RemoteRead, nil
	case f&WriteOnly != 0:
		return provider.RemoteWrite, nil
	}
	return provider.RemoteAccess, nil
}

// Register makes a region that no peer can reach yet.
func (t *Table) Register(buf []byte, flags Flags) (wire.Cookie, error) {
	access, err := flags.access()
	switch {
	case err != nil:
		return 0, err
	case len(buf) == 0:
		return 0, provider.Errorf(syscall.EINVAL, "the buffer is empty")
	case len(buf) > MaxRegion:
		return 0, provider.Errorf(syscall.EMSGSIZE, "a region of %d bytes exceeds the limit of 2 GiB; split it", len(buf))
	}
	placement := region.Hold(buf)
	if !placement.Allocated() {
		if err := region.CheckMapped(buf, flags&ReadOnly == 0); err != nil {
			return 0, err
		}
	}
	base := baseOf(wire.Cookie(rand.Uint64())) &^ onceBit
	if flags&UseOnce != 0 {
		base |= onceBit
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.newEntry()
	e.Mem, e.Addr, e.Access, e.placement = buf, base, access, placement
	if t.closed || !t.keys.Add(&e.Region) {
		placement.Release()
		if t.closed {
			return 0, net.ErrClosed
		}
		return 0, provider.Errorf(syscall.ENOSPC, "the socket already has %d regions; Release some", region.MaxKeys)
	}
	t.count++
	registered.Add(1)
	return e.cookie(), nil
}

func (t *Table) newEntry() *entry {
	if last := len(t.spare) - 1; last >= 0 {
		e := t.spare[last]
		t.spare = t.spare[:last]
		return e
	}
	e := new(entry)
	e.Owner = e
	return e
}

// find also returns an entry that is revoked. It needs mu.
func (t *Table) find(cookie wire.Cookie) *entry {
	if r := t.keys.Find(keyOf(cookie)); r != nil && r.Owner.(*entry).cookie() == cookie {
		return r.Owner.(*entry)
	}
	return nil
}

// Grant opens a region to the peer that its cookie is being sent to.
func (t *Table) Grant(cookie wire.Cookie, peer netip.AddrPort, onThisHost bool) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch e := t.find(cookie); {
	case e == nil || e.revoked:
		return ErrBadCookie
	case !e.peer.IsValid():
		if e.peer = peer; onThisHost {
			t.publish(e)
		}
	case e.peer != peer:
		return provider.Errorf(ErrBadCookie, "the cookie was sent to %v; register the buffer again for each peer", e.peer)
	}
	return nil
}

// Release ends a region, waiting for a peer that is copying by itself.
func (t *Table) Release(cookie wire.Cookie) error {
	t.releasing.Lock()
	defer t.releasing.Unlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.find(cookie)
	switch {
	case e != nil:
		return t.release(e, clock.Now()+region.Patience)
	case t.closed:
		return net.ErrClosed
	}
	return ErrBadCookie
}

// release needs mu, and unless giveUpAt has passed, releasing.
func (t *Table) release(e *entry, giveUpAt time.Duration) error {
	e.revoked = true
	if err := t.withdraw(e, giveUpAt); err != nil {
		return err
	}
	t.keys.Remove(&e.Region)
	t.count--
	e.placement.Release()
	e.Mem, e.Domain, e.peer, e.revoked = nil, 0, netip.AddrPort{}, false
	if len(t.spare) < keptEntries {
		t.spare = append(t.spare, e)
	}
	return nil
}

// Close releases every region.
func (t *Table) Close() (err error) {
	t.releasing.Lock()
	defer t.releasing.Unlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	giveUpAt := clock.Now() + region.Patience
	for r := range t.keys.All() {
		if failed := t.release(r.Owner.(*entry), giveUpAt); failed != nil {
			err = failed
		}
	}
	t.stopSharing()
	return err
}
