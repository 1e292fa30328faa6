package rds

import (
	"net/netip"

	"github.com/weft-rdma/weft/internal/region"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/rdma"
)

// MaxRegion is the length of the largest region, and so of the largest transfer.
const MaxRegion = rdma.MaxRegion

// A Cookie names a region of a socket's memory. It is random and never 0, and
// serves only the one address and port to which [Conn.WriteCookie] has sent it.
type Cookie = wire.Cookie

// RegionFlags limit what a peer may do with a cookie. With none it may read,
// write and use atomics until the cookie is released.
type RegionFlags = rdma.Flags

// Atomics need a region that is neither read-only nor write-only.
const (
	ReadOnly  = rdma.ReadOnly
	WriteOnly = rdma.WriteOnly
	UseOnce   = rdma.UseOnce // released by its first transfer that succeeds, before the ACK arrives
)

// Alloc returns size zeroed bytes that start on a page, outside Go's heap. A peer
// on this host that runs as the same user maps a region of them, so that a
// transfer takes one copy and no system call. It is package verbs' allocator.
func Alloc(size int) ([]byte, error) { return region.Alloc(size) }

// Free gives back what [Alloc] returned. It fails with EBUSY while any part is registered.
func Free(buf []byte) error { return region.Free(buf) }

// Register makes a region of buf, which may be any memory, of 1 to [MaxRegion]
// bytes. No peer reaches it until its cookie is sent. Regions may overlap.
func (c *Conn) Register(buf []byte, flags RegionFlags) (Cookie, error) {
	cookie, err := c.regions.Register(buf, flags)
	return cookie, c.opError("register", netip.AddrPort{}, err)
}

// Release invalidates a cookie: once it returns nil, no peer reaches the memory,
// and a transfer that was under way fails. It fails with [ErrBadCookie] if the cookie
// has been released already, and with EBUSY if a process on this host was stopped in
// the middle of a copy, in which case call it again. Closing releases every cookie.
func (c *Conn) Release(cookie Cookie) error {
	return c.opError("release", netip.AddrPort{}, c.regions.Release(cookie))
}

// WriteCookie is [Conn.WriteToAddrPort], with a cookie of this socket's attached for
// [Conn.ReadCookie] to return. A cookie may be sent again, but only to the same
// destination. Toward Linux over TCP it fails with EOPNOTSUPP.
func (c *Conn) WriteCookie(p []byte, dst netip.AddrPort, cookie Cookie) (int, error) {
	return c.writeCookie(p, dst, cookie, true)
}

// TryWriteCookie is to [Conn.WriteCookie] as [Conn.TryWrite] is to a write.
func (c *Conn) TryWriteCookie(p []byte, dst netip.AddrPort, cookie Cookie) (int, error) {
	return c.writeCookie(p, dst, cookie, false)
}

// WriteRegion is [Conn.Register] and [Conn.WriteCookie] in one call. If it fails,
// nothing stays registered.
func (c *Conn) WriteRegion(p []byte, dst netip.AddrPort, buf []byte, flags RegionFlags) (Cookie, error) {
	cookie, err := c.Register(buf, flags)
	if err != nil {
		return 0, err
	}
	if _, err := c.WriteCookie(p, dst, cookie); err != nil {
		_ = c.regions.Release(cookie) // no peer has it, so only a Close could be in the way
		return 0, err
	}
	return cookie, nil
}

func (c *Conn) writeCookie(p []byte, dst netip.AddrPort, cookie Cookie, wait bool) (int, error) {
	dst = unmap(dst)
	err := c.send("write", len(p), dst, func(f *flow.Flow) (ended bool, err error) {
		if ended, err = c.awaitRoom(f, wait, f.Transport.Admits); ended || err != nil {
			return ended, err
		}
		if err := f.Transport.CarriesRDMA(); err != nil {
			return false, err
		}
		if err := c.regions.Grant(cookie, dst, f.IsLocal); err != nil {
			return false, err
		}
		f.PutCookie(cookie, p)
		return false, nil
	})
	if err != nil {
		return 0, err
	}
	return len(p), nil
}
