package region

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
)

// Up to this size every page is touched, which is quicker than asking the kernel. Beyond it,
// that would commit memory that the program may never use, so the list of mappings is read.
const touchUpTo = 4 << 20

// CheckMapped fails with EFAULT if some of buf cannot be read, or written if write is
// set, which would crash the process at a peer's first access, or if [Free] has had it.
func CheckMapped(buf []byte, write bool) error {
	if len(buf) == 0 {
		return nil
	}
	if IsFreed(buf) {
		return fmt.Errorf("the %d bytes at %p have been freed: %w", len(buf), buf, unix.EFAULT)
	}
	var ok bool
	switch {
	case len(buf) <= touchUpTo && !raceEnabled && !hosted.Active(): // neither the detector's atomics nor a C program survive a fault
		ok = touches(buf, write)
	case len(buf) <= touchUpTo && canPopulate():
		ok = populates(buf, write)
	default: // the last page is the one that may lie beyond the end of a file
		ok = listed(buf, write) && (!canPopulate() || populates(buf[len(buf)-1:], write))
	}
	switch {
	case ok:
		return nil
	case write:
		return fmt.Errorf("not all of the %d bytes at %p are mapped and writable: %w", len(buf), buf, unix.EFAULT)
	}
	return fmt.Errorf("not all of the %d bytes at %p are mapped and readable: %w", len(buf), buf, unix.EFAULT)
}

// touches reads a word of each page, or adds 0 to it, and reports whether none faults.
func touches(buf []byte, write bool) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { _ = recover() }()
	start, page := unsafe.Pointer(&buf[0]), uintptr(os.Getpagesize())
	for at := -(uintptr(start) % 4); int(at) < len(buf); at += page - (uintptr(start)+at)%page {
		if word := (*atomic.Uint32)(unsafe.Add(start, at)); write {
			word.Add(0)
		} else {
			word.Load()
		}
	}
	return true
}

// canPopulate is false before Linux 5.14.
var canPopulate = sync.OnceValue(func() bool { return populate(make([]byte, 1), unix.MADV_POPULATE_WRITE) == 0 })

func populates(buf []byte, write bool) bool {
	advice := uintptr(unix.MADV_POPULATE_READ)
	if write {
		advice = unix.MADV_POPULATE_WRITE
	}
	errno := populate(buf, advice)
	return errno != unix.EINVAL && errno != unix.EFAULT && errno != unix.ENOMEM
}

func populate(buf []byte, advice uintptr) syscall.Errno {
	start, inPage := unsafe.Pointer(&buf[0]), uintptr(os.Getpagesize()-1)
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, uintptr(start)&^inPage, uintptr(start)&inPage+uintptr(len(buf)), advice)
	return errno
}

// listed gives the benefit of the doubt where there is no /proc.
func listed(buf []byte, write bool) bool {
	maps, err := hosted.Marked(os.Open("/proc/self/maps"))
	if err != nil {
		return true
	}
	defer maps.Close()
	return covers(maps, uint64(Address(buf)), uint64(Address(buf))+uint64(len(buf)), write)
}

// covers reads lines such as "7f00-7f80 rw-p ...", which are in order of address.
func covers(maps io.Reader, from, to uint64, write bool) bool {
	rights := "r"
	if write {
		rights = "rw"
	}
	for lines := bufio.NewScanner(maps); from < to && lines.Scan(); {
		span, rest, _ := strings.Cut(lines.Text(), " ")
		first, last, _ := strings.Cut(span, "-")
		start, _ := strconv.ParseUint(first, 16, 64)
		end, _ := strconv.ParseUint(last, 16, 64)
		if end <= from {
			continue
		}
		if start > from || !strings.HasPrefix(rest, rights) {
			return false
		}
		from = end
	}
	return from >= to
}
