package shm

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// A segment that could shrink would turn the next access into SIGBUS.
const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL

// A Segment is new shared memory that no peer has yet.
type Segment struct {
	Mem []byte
	fd  int
}

// NewSegment maps size zeroed bytes, whose pages cost memory only once they are
// touched. It must be followed by [Segment.Offer].
func NewSegment(size int) (s Segment, err error) {
	if s.fd, err = unix.MemfdCreate("weft", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING); err != nil {
		return Segment{}, os.NewSyscallError("memfd_create", err)
	}
	if err = os.NewSyscallError("ftruncate", unix.Ftruncate(s.fd, int64(size))); err == nil {
		_, err = unix.FcntlInt(uintptr(s.fd), unix.F_ADD_SEALS, seals)
	}
	if err == nil {
		s.Mem, err = mapSegment(s.fd, size)
	}
	if err != nil {
		unix.Close(s.fd)
	}
	return s, err
}

// Offer passes the segment to a peer that calls [Receive]. If that fails, Mem is unmapped.
func (s Segment) Offer(c *net.UnixConn) error {
	defer unix.Close(s.fd)
	_, _, err := c.WriteMsgUnix([]byte{0}, unix.UnixRights(s.fd), nil)
	if err != nil {
		Unmap(s.Mem)
	}
	return err
}

// A RefusedError carries the reason that the peer gave to [Refuse].
type RefusedError struct{ Reason string }

func (e *RefusedError) Error() string { return fmt.Sprintf("the peer refused: %q", e.Reason) }

// Refuse tells a peer that waits in [Receive] why it gets no segment.
func Refuse(c *net.UnixConn, reason error) {
	_, _ = c.Write([]byte(reason.Error())) // a peer that has gone needs no reason
}

// Receive maps the segment that the peer offers, if it is safe to touch and
// no larger than maxSize.
func Receive(c *net.UnixConn, maxSize int) ([]byte, error) {
	text, oob := make([]byte, 256), make([]byte, unix.CmsgSpace(4))
	n, oobLen, flags, _, err := c.ReadMsgUnix(text, oob)
	if err != nil {
		return nil, err
	}
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(oob[:oobLen]); len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0]) // any other message leaves fds empty
	}
	defer func() {
		for _, fd := range fds {
			unix.Close(fd)
		}
	}()
	switch {
	case len(fds) == 0 && flags&unix.MSG_CTRUNC != 0:
		return nil, fmt.Errorf("receive shared memory: %w; raise ulimit -n", unix.EMFILE)
	case len(fds) == 0:
		return nil, &RefusedError{string(text[:n])}
	}
	size, err := safeSize(fds[0])
	if err != nil {
		return nil, err
	}
	if size > int64(maxSize) {
		return nil, fmt.Errorf("the peer's shared memory has %d bytes; the limit is %d", size, maxSize)
	}
	return mapSegment(fds[0], int(size))
}

// safeSize returns the size of a file that can be mapped with no risk of
// SIGBUS. Huge pages do not qualify: they may run out at the first touch.
func safeSize(fd int) (int64, error) {
	var fs unix.Statfs_t
	var stat unix.Stat_t
	have, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || have&seals != seals || unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return 0, errors.New("the peer's shared memory is not a sealed memfd")
	}
	err = unix.Fstat(fd, &stat)
	return stat.Size, os.NewSyscallError("fstat", err)
}

func mapSegment(fd, size int) ([]byte, error) {
	mem, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return mem, os.NewSyscallError("mmap", err)
}

// Unmap undoes [NewSegment] or [Receive]. Nothing may touch mem afterwards.
func Unmap(mem []byte) {
	if err := unix.Munmap(mem); err != nil {
		panic("shm: unmapping memory that is not mapped: " + err.Error())
	}
}

// Release gives the pages of part of a segment back to the system, for both
// processes. They read as zero afterwards.
func Release(part []byte) {
	_ = unix.Madvise(part, unix.MADV_REMOVE) // where this is forbidden, the pages just stay
}
