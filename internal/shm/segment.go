package shm

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
)

// A segment that could shrink would turn the next access into SIGBUS.
const (
	growingSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_SEAL
	seals        = growingSeals | unix.F_SEAL_GROW
)

// A Segment is new shared memory that no peer has yet.
type Segment struct {
	Mem []byte
	FD  int
}

// NewSegment maps size zeroed bytes, whose pages cost memory only once they are
// touched. The caller closes FD, or has [Segment.Offer] do it.
func NewSegment(size int) (s Segment, err error) {
	if s.FD, err = newFile(int64(size), seals); err != nil {
		return Segment{}, err
	}
	if s.Mem, err = mmap(s.FD, 0, size); err != nil {
		unix.Close(s.FD)
	}
	return s, err
}

// NewGrowingFile returns empty shared memory that can be lengthened, and never shortened.
func NewGrowingFile() (fd int, err error) { return newFile(0, growingSeals) }

func newFile(size int64, seals int) (int, error) {
	fd, err := unix.MemfdCreate("weft", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return 0, os.NewSyscallError("memfd_create", err)
	}
	hosted.Mark(fd)
	if err = Resize(fd, size); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	}
	if err != nil {
		unix.Close(fd)
	}
	return fd, err
}

// Resize sets the length of shared memory, which Linux limits as it does a file's.
func Resize(fd int, size int64) error {
	var limit unix.Rlimit // Linux's own refusal comes with SIGXFSZ, which ends a C program
	if unix.Getrlimit(unix.RLIMIT_FSIZE, &limit) == nil && uint64(size) > limit.Cur {
		return fmt.Errorf("%w: %d bytes of shared memory exceed RLIMIT_FSIZE; raise ulimit -f", unix.EFBIG, size)
	}
	return os.NewSyscallError("ftruncate", unix.Ftruncate(fd, size))
}

// Offer passes the segment to a peer that calls [Receive]. If that fails, Mem is unmapped.
func (s Segment) Offer(c *net.UnixConn) error {
	defer unix.Close(s.FD)
	err := SendFiles(c, []byte{0}, s.FD)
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
	text, files, err := ReceiveFiles(c)
	if err != nil {
		return nil, err
	}
	defer files.Close()
	if len(files) == 0 {
		return nil, &RefusedError{string(text)}
	}
	size, err := safeSize(files[0], seals)
	if err != nil {
		return nil, err
	}
	if size > int64(maxSize) {
		return nil, fmt.Errorf("the peer's shared memory has %d bytes; the limit is %d", size, maxSize)
	}
	return mmap(files[0], 0, int(size))
}

// safeSize returns the size of a file that can be mapped with no risk of
// SIGBUS. Huge pages do not qualify: they may run out at the first touch.
func safeSize(fd, need int) (int64, error) {
	var fs unix.Statfs_t
	var stat unix.Stat_t
	have, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || have&need != need || unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return 0, errors.New("the peer's shared memory is not a sealed memfd")
	}
	err = unix.Fstat(fd, &stat)
	return stat.Size, os.NewSyscallError("fstat", err)
}

// Map maps part of a file of shared memory, which may be a peer's, if that is safe to touch.
func Map(fd int, offset int64, size int) ([]byte, error) {
	have, err := safeSize(fd, growingSeals)
	if err != nil {
		return nil, err
	}
	if offset < 0 || int64(size) > have-offset {
		return nil, fmt.Errorf("the peer's shared memory has %d bytes, not %d after %d", have, size, offset)
	}
	return mmap(fd, offset, size)
}

func mmap(fd int, offset int64, size int) ([]byte, error) {
	mem, err := unix.Mmap(fd, offset, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return mem, os.NewSyscallError("mmap", err)
}

// Unmap undoes [NewSegment], [Receive] or [Map]. Nothing may touch mem afterwards.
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
