package socket

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/rds"
)

// register takes an rds_get_mr_args. As in Linux, a region can be read and written whatever its flags.
func (b *binding) register(args []byte) (rds.Cookie, error) {
	addr, size, cookieAddr := word(args, 0), word(args, 1), word(args, 2)
	if size == 0 || addr+size < addr {
		return 0, unix.EINVAL
	}
	if size > rds.MaxRegion {
		return 0, unix.EMSGSIZE
	}
	buf, err := at(addr, size)
	if err != nil {
		return 0, err
	}
	var flags rds.RegionFlags
	if word(args, 3)&flagUseOnce != 0 {
		flags = rds.UseOnce
	}
	b.usesMemory.Store(true)
	cookie, err := b.conn.Register(buf, flags)
	if out, noRoom := at(cookieAddr, sizeofCookie); err == nil && noRoom == nil {
		native.PutUint64(out, uint64(cookie))
	}
	return cookie, err
}

// getMR is RDS_GET_MR, or with a sockaddr_storage of nameLen bytes in front, RDS_GET_MR_FOR_DEST.
func (s *Socket) getMR(value []byte, nameLen int) error {
	b := s.bound.Load()
	switch {
	case len(value) != nameLen+sizeofMapArgs:
		return unix.EINVAL
	case b == nil:
		return unix.ENOTCONN
	}
	cookie, err := b.register(value[nameLen:])
	// Linux ignores the destination, so one that cannot be served is no error.
	if dst, bad := parseName(value[:nameLen], sendErrors); err == nil && bad == nil && dst.Port() > probePort {
		_ = b.hook.Grant(cookie, dst)
	}
	return err
}

func (s *Socket) freeMR(value []byte) error {
	b := s.bound.Load()
	switch {
	case len(value) != sizeofFreeArgs || b == nil:
		return unix.EINVAL
	case word(value, 0) == 0:
		return nil // it asks to flush regions that were freed lazily, and none is
	}
	err := b.conn.Release(rds.Cookie(word(value, 0)))
	if errors.Is(err, rds.ErrBadCookie) {
		return unix.EINVAL // no misuse: its one use may have freed it just now
	}
	return err
}
