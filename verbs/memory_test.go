package verbs_test

import (
	"bytes"
	"math"
	"os"
	"regexp"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

func TestAllocGivesZeroedPages(tt *testing.T) {
	t := rig.New(tt, rig.Allocator)
	for _, size := range []int{1, 1, 4097, 4097, 3 * mib, 3 * mib} {
		memory, err := verbs.Alloc(size)
		t.Must(err)
		offset := uintptr(unsafe.Pointer(&memory[0])) % uintptr(os.Getpagesize())
		t.Want(offset == 0 && bytes.Equal(memory, make([]byte, size)), "%d bytes start %d into a page, or are not zero", size, offset)
		copy(memory, rig.Noise(size))
		t.Must(verbs.Free(memory))
	}
	t.WantError(rig.ErrOf(verbs.Alloc(-1)), syscall.EINVAL)
	t.WantText(rig.ErrOf(verbs.Alloc(math.MaxInt)))
}

func TestFreeTakesOnlyAWholeUnregisteredAllocation(tt *testing.T) {
	t := rig.New(tt, rig.Allocator)
	memory, err := verbs.Alloc(64 * kib)
	t.Must(err)
	for _, foreign := range [][]byte{nil, make([]byte, 64), memory[4*kib:]} {
		t.WantError(verbs.Free(foreign), syscall.EINVAL, "Alloc")
	}
	for _, mr := range []*verbs.MR{t.Host().Register(memory[100:200], 0), t.Host().Register(memory, rig.AllAccess)} {
		t.WantError(verbs.Free(memory), verbs.ErrBusy, "registered")
		t.Must(mr.Deregister())
	}
	t.Must(verbs.Free(memory))
	t.WantError(verbs.Free(memory), syscall.EINVAL)
}

// A peer that kept an old mapping would write into memory that is gone.
func TestAPeerFollowsAllocationsThatComeAndGo(tt *testing.T) {
	t := rig.New(tt, rig.Allocator)
	a, b := t.RC()
	src := a.Buffer(8 * kib)
	for i := range 300 {
		memory, err := verbs.Alloc(8*kib - i)
		t.Must(err)
		mr := b.Register(memory, rig.AllAccess)
		a.Do(verbs.SendWR{Op: verbs.OpWrite, SGL: src.Part(i, len(memory)), RemoteAddr: mr.Addr(), RKey: mr.RKey()})
		t.Want(bytes.Equal(memory, src.Bytes()[i:]), "Write %d went elsewhere", i)
		t.Must(mr.Deregister())
		t.Must(verbs.Free(memory))
	}
	_, mappings := resources(t)
	t.Want(mappings < 150, "%d shared mappings remain of 300 allocations", mappings)
}

func TestRegistrationLocksNothingAndLeaksNothing(t *testing.T) {
	rig.OnEach(t, []rig.Target{rig.SharedMemory, rig.Allocator}, func(t *rig.T) {
		startChild(t, func(*process) {
			t.Must(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 * kib, Max: 64 * kib}))
			a, b := t.RC()
			src, huge := a.Buffer(mib), b.Register(t.Memory(1<<30), rig.AllAccess)
			for _, offset := range []int{0, 1<<30 - mib} {
				a.Do(verbs.SendWR{Op: verbs.OpWrite, SGL: src.All(), RemoteAddr: huge.Addr() + uint64(offset), RKey: huge.RKey()})
				t.Want(bytes.Equal(huge.Bytes()[offset:][:mib], src.Bytes()), "the Write at %d went elsewhere", offset)
			}
			status, err := os.ReadFile("/proc/self/status") // root is not held to the limit
			t.Want(err == nil && regexp.MustCompile(`VmLck:\s+0 kB`).Match(status), "memory is locked (%v):\n%s", err, status)

			staysFlat(t, func() {
				for i := range 50_000 {
					mr, err := b.PD.Register(huge.Bytes()[i*4*kib:][:4*kib], rig.AllAccess)
					t.Must(err)
					t.Must(mr.Deregister())
				}
			})
		}).finishes()
	})
}
