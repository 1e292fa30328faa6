package conformance

import (
	"math"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/conformance/rig"
	"github.com/weft-rdma/weft/verbs"
)

var memoryTests = []test{
	regionsCoverAnyMemory, aRegionTakesAChosenAddress, aReadOnlyMappingIsOnlyRead, overlappingRegionsHaveTheirOwnKeys,
	noRequestReachesADeregisteredRegion, aPostedReceiveDoesNotOutliveItsRegion,
}

func mapMemory(t *rig.T, fd, size, protection, flags int) []byte {
	t.Helper()
	memory, err := unix.Mmap(fd, 0, size, protection, flags)
	t.Must(err)
	t.Own(func() error { return unix.Munmap(memory) })
	return memory
}

func tempFile(t *rig.T, content []byte) *os.File {
	t.Helper()
	file, err := os.Create(filepath.Join(t.Testing().TempDir(), "mapped"))
	t.Must(err)
	t.Own(file.Close)
	t.Must(rig.ErrOf(file.Write(content)))
	return file
}

func regionsCoverAnyMemory(t *rig.T) {
	const size, writable = 4 * mib, unix.PROT_READ | unix.PROT_WRITE
	file := func(flags int) []byte {
		return mapMemory(t, int(tempFile(t, rig.Noise(size)).Fd()), size, writable, flags)
	}
	hugePages := mapMemory(t, -1, size, writable, unix.MAP_PRIVATE|unix.MAP_ANON)
	_ = unix.Madvise(hugePages, unix.MADV_HUGEPAGE) // a kernel without them gives small pages
	for name, memory := range map[string][]byte{
		"Go":           make([]byte, size),
		"private":      mapMemory(t, -1, size, writable, unix.MAP_PRIVATE|unix.MAP_ANON),
		"shared":       mapMemory(t, -1, size, writable, unix.MAP_SHARED|unix.MAP_ANON),
		"file":         file(unix.MAP_SHARED),
		"private file": file(unix.MAP_PRIVATE),
		"huge pages":   hugePages,
		"inner part":   t.Memory(size)[5*kib : size-kib],
	} {
		t.Run(name, func(t *rig.T) {
			a, b := usedPair(t)
			region := b.BufferIn(memory, rig.AllAccess)
			other := a.Buffer(len(region.Bytes()))
			a.Do(region.Request(verbs.OpRead, 0, other.All()))
			other.Expect(0, region.Model())
			a.Do(region.Request(verbs.OpWrite, 1, other.Part(0, 3*mib)))
			region.Expect(1, other.Bytes()[:3*mib])

			add := region.Request(verbs.OpFetchAdd, 8, a.Buffer(8).All())
			add.Operand = 1
			a.Do(add)
			region.Expect(8, host.AppendUint64(nil, host.Uint64(region.Model()[8:])+1))

			a.Recv(0, other.All())
			b.Do(verbs.SendWR{SGL: region.All()})
			a.Received(0)
			other.Expect(0, region.Model())
		})
	}
}

func aRegionTakesAChosenAddress(t *rig.T) {
	const size = 64 * kib
	for _, addr := range []uint64{0, 1 << 40, math.MaxUint64 - 2*size + 1} {
		a, b := usedPair(t)
		src, dst := a.Buffer(size-16), b.Buffer(size)
		mr, err := b.PD.RegisterAt(dst.Bytes(), addr, rig.AllAccess)
		t.Must(err)
		t.Own(mr.Deregister)
		t.Want(mr.Addr() == addr, "the address is %#x, want %#x", mr.Addr(), addr)
		a.Do(verbs.SendWR{Op: verbs.OpWrite, SGL: src.All(), RemoteAddr: addr + 16, RKey: mr.RKey()})
		dst.Expect(16, src.Bytes())

		b.Recv(0, []verbs.SGE{{Buf: dst.Bytes(), LKey: mr.LKey()}})
		a.Do(verbs.SendWR{SGL: src.All()})
		b.Received(0)
		dst.Expect(0, src.Bytes())

		a.Fails(verbs.SendWR{Op: verbs.OpWrite, SGL: src.Part(0, 8), RemoteAddr: dst.Addr(), RKey: mr.RKey()}, verbs.StatusRemoteAccess, saysRange)
		dst.Check()
	}
}

func aReadOnlyMappingIsOnlyRead(t *rig.T) {
	a, b := usedPair(t)
	content := rig.Noise(64 * kib)
	memory := mapMemory(t, int(tempFile(t, content).Fd()), len(content), unix.PROT_READ, unix.MAP_SHARED)
	t.WantError(rig.ErrOf(b.PD.Register(memory, verbs.LocalWrite)), syscall.EFAULT, "writ|read-only")

	mr, dst := b.Register(memory, verbs.RemoteRead), a.Buffer(len(content))
	wr := verbs.SendWR{Op: verbs.OpRead, SGL: dst.All(), RemoteAddr: mr.Addr(), RKey: mr.RKey()}
	a.Do(wr)
	dst.Expect(0, content)
	wr.Op = verbs.OpWrite
	a.Fails(wr, verbs.StatusRemoteAccess, saysRight)
}

func overlappingRegionsHaveTheirOwnKeys(t *rig.T) {
	a, b := usedPair(t)
	src, dst := a.Buffer(100), b.Buffer(100)
	keys := map[uint32]bool{dst.RKey(): true}
	for range 100 {
		twin, err := b.PD.Register(dst.Bytes(), rig.AllAccess)
		t.Must(err)
		t.Want(twin.RKey() != dst.RKey(), "two regions have the key %#x", twin.RKey())
		keys[twin.RKey()] = true
		t.Must(twin.Deregister())
	}
	t.Want(len(keys) > 50, "100 regions in turn had only %d keys, so a stale key would often work", len(keys))
	a.Do(dst.Request(verbs.OpWrite, 0, src.All()))
	dst.Expect(0, src.Bytes())
}

// A copy that is under way is a small target, hence the rounds.
func noRequestReachesADeregisteredRegion(t *rig.T) {
	near, far := t.Host(), t.Host()
	for _, stream := range []struct {
		op           verbs.Opcode
		size, rounds int
	}{
		{verbs.OpWrite, 30 * kib, 60}, {verbs.OpWrite, mib, 6}, {verbs.OpRead, 30 * kib, 20}, {verbs.OpRead, mib, 6}, {verbs.OpFetchAdd, 8, 5},
	} {
		for range stream.rounds {
			a, b := near.End(verbs.QPConfig{}), far.End(verbs.QPConfig{})
			t.Connect(a, b)
			deregisterUnderAStream(t, a, b, stream.op, stream.size)
		}
	}
}

func deregisterUnderAStream(t *rig.T, a, b *rig.End, op verbs.Opcode, size int) {
	const depth = 16
	local, remote := a.Buffer(size), b.Buffer(size)
	wr := remote.Request(op, 0, local.All())
	wr.Operand = 1
	a.Do(wr)
	var done atomic.Int64
	t.Together(func() {
		for posted := 1; ; posted++ {
			if a.Post(wr); posted < depth {
				continue
			}
			if wc := t.Next(a.SendCQ); wc.Err != nil {
				t.WantError(wc.Err, verbs.StatusRemoteAccess)
				return
			}
			t.Must(t.Context().Err())
			done.Add(1)
		}
	}, func() {
		t.Eventually("the stream flows", func() bool { return done.Load() > 0 })
		t.Must(remote.Deregister())
		remote.Mark()
	})
	remote.WantMarks(true)
	local.WantMarks(false)
}

func aPostedReceiveDoesNotOutliveItsRegion(t *rig.T) {
	a, b := usedPair(t)
	dst := b.Buffer(100)
	b.Recv(1, dst.All())
	t.Must(dst.Deregister())
	a.Fails(verbs.SendWR{SGL: a.Buffer(100).All()}, verbs.StatusRemoteOperation)
	b.Completes(b.RecvCQ, 1, verbs.StatusLocalProtection, saysKey)
	dst.Check()
}
