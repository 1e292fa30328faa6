package region

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

var pageSize = os.Getpagesize()

func mapPages(t *testing.T, count int) []byte {
	mem, err := unix.Mmap(-1, 0, count*pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(mem) })
	return mem
}

func TestCheckMappedIsExactAtTheEdgesOfABadPage(t *testing.T) {
	for name, test := range map[string]struct {
		spoil    func(page []byte) error
		readable bool
	}{
		"read-only":    {func(page []byte) error { return unix.Mprotect(page, unix.PROT_READ) }, true},
		"inaccessible": {func(page []byte) error { return unix.Mprotect(page, unix.PROT_NONE) }, false},
		"unmapped":     {func(page []byte) error { return unix.MunmapPtr(unsafe.Pointer(&page[0]), uintptr(len(page))) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			mem, start, end := mapPages(t, 5), 2*pageSize, 3*pageSize
			if err := test.spoil(mem[start:end]); err != nil {
				t.Fatal(err)
			}
			check := func(from, to int) {
				for _, write := range []bool{false, true} {
					var want error
					if from < end && to > start && (write || !test.readable) {
						want = unix.EFAULT
					}
					if err := CheckMapped(mem[from:to], write); !errors.Is(err, want) {
						t.Errorf("bytes %d to %d, write %v: got %v, want %v", from, to, write, err, want)
					}
				}
			}
			for _, length := range []int{1, 2, 3, 4, 5, pageSize - 1, pageSize, pageSize + 1, pageSize + 6} {
				for overlap := -1; overlap <= 4; overlap++ {
					check(start+overlap-length, start+overlap)
					check(end-overlap, end-overlap+length)
				}
			}
			check(1, len(mem)-1)
		})
	}
}

// It writes to each page, even just ahead of an unaligned buffer, and the program may be using those words.
func TestCheckMappedLosesNoConcurrentUpdate(t *testing.T) {
	const pages, additions = 2, 1 << 20
	mem, want := mapPages(t, pages), make([]byte, pages*pageSize)
	var done atomic.Bool
	var checking sync.WaitGroup
	started := make(chan struct{})
	checking.Go(func() {
		for close(started); !done.Load(); {
			if err := CheckMapped(mem[3:], true); err != nil {
				t.Error(err)
				return
			}
		}
	})
	<-started
	for at := 0; at < len(mem); at += pageSize {
		for range additions {
			(*atomic.Uint32)(unsafe.Pointer(&mem[at])).Add(1)
		}
		binary.NativeEndian.PutUint32(want[at:], additions)
	}
	done.Store(true)
	if checking.Wait(); !bytes.Equal(mem, want) {
		t.Errorf("the words are %x and %x, want %x and nothing else changed", mem[:4], mem[pageSize:][:4], want[:4])
	}
}
