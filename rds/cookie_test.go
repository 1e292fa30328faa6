package rds_test

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/rds"
)

func TestACookieArrivesWithItsOwnDatagramOnly(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.sender(t), p.receiver(t)
		cookie, err := a.Register(make([]byte, 1), 0)
		must(t, err)

		// This comes first, since the large datagrams may leave no room for a write that cannot wait.
		_, err = a.TryWriteCookie([]byte("too long"), b.LocalAddrPort(), cookie)
		must(t, err)
		if n, _, got, err := b.ReadCookie(make([]byte, 3)); n != 3 || got != cookie || !errors.Is(err, rds.ErrTruncated) {
			t.Fatalf("a truncated datagram gave %d bytes, cookie %v and %v", n, got, err)
		}

		room := []rds.Message{{Buf: make([]byte, rds.MaxDatagram)}}
		for _, size := range []int{0, 1, 32 << 10, rds.MaxDatagram} {
			for range 3 {
				if n, err := a.WriteCookie(noise[:size], b.LocalAddrPort(), cookie); n != size || err != nil {
					t.Fatalf("wrote %d of %d bytes: %v", n, size, err)
				}
			}
			_, err = a.WriteBatch([]rds.Message{{Buf: noise[:size], Addr: b.LocalAddrPort(), Cookie: cookie}})
			must(t, err)
			m := &room[0]
			check := func(how string, err error, want rds.Cookie) {
				if err != nil || m.Cookie != want || m.Addr != a.LocalAddrPort() || !bytes.Equal(m.Buf[:m.N], noise[:size]) {
					t.Fatalf("%s: got %d of %d bytes from %v with cookie %v, want %v: %v", how, m.N, size, m.Addr, m.Cookie, want, err)
				}
			}
			m.N, m.Addr, err = b.ReadFromAddrPort(m.Buf)
			check("a plain read", err, 0)
			m.N, m.Addr, m.Cookie, err = b.ReadCookie(m.Buf)
			check("ReadCookie", err, cookie)
			*m = rds.Message{Buf: m.Buf}
			_, err = b.ReadBatch(room)
			check("ReadBatch", err, cookie)
			_, err = b.ReadBatch(room)
			check("after WriteBatch, which ignores cookies", err, 0)
		}
	})
}

func TestReadOnlyAndWriteOnlyCookies(t *testing.T) {
	onEachTransport(t, func(_ *testing.T, r *rig) {
		for _, flags := range []rds.RegionFlags{0, rds.ReadOnly, rds.WriteOnly} {
			l := r.borrow(Offer{Size: 200_000, Flags: flags})
			r.check(l, append(l.everyOp(0), l.read(0, make([]byte, l.Size)), l.write(0, noisy(l.Size, 0)))...)
		}
	})
}

func TestAStaleCookieIsRefusedEvenAfterItsPlaceIsReused(t *testing.T) {
	onEachTransport(t, func(_ *testing.T, r *rig) {
		stale := r.borrow(Offer{Size: 8})
		r.check(stale, stale.everyOp(0)...)
		r.release(stale)
		r.check(stale, stale.everyOp(0)...)
		r.release(stale)
		for range 300 { // more than a key's tag can count
			l := r.borrow(Offer{Size: 8})
			r.run([]*loan{stale, l}, stale.write(0, []byte("replaced")), l.add(0, 1))
			r.release(l)
		}
	})
}

func TestAForgedCookieIsRefused(t *testing.T) {
	onEachTransport(t, func(_ *testing.T, r *rig) {
		loans := []*loan{r.borrow(Offer{Size: 8}), r.borrow(Offer{Size: 8})}
		transfers := loans[0].everyOp(0)
		for bit := range 64 {
			forged := *loans[0]
			forged.cookie ^= 1 << bit
			transfers = append(transfers, forged.everyOp(0)...)
		}
		r.run(loans, append(transfers, loans[0].everyOp(0)...)...)
	})
}

func TestTransfersOutOfRangeChangeNothing(t *testing.T) {
	const size = 6 << 20
	onEachTransport(t, func(_ *testing.T, r *rig) {
		l := r.borrow(Offer{Size: size})
		transfers := []rds.Transfer{
			l.write(1, noisy(size, 0)), l.read(1, make([]byte, size)), // all but the last byte is in range
			l.write(0, noisy(size, 0), []byte{1}), l.read(0, make([]byte, size), []byte{1}),
			l.write(1<<64-100_000, noisy(200_000, 0)), // its second half wraps into range
		}
		for _, offset := range []uint64{size - 7, size, size + 8, 1 << 31, 1 << 32, 1<<32 + 8, 1 << 63, 1<<64 - margin, 1<<64 - 8, 1<<64 - 1} {
			transfers = append(transfers, l.everyOp(offset)...)
		}
		r.check(l, transfers...)
		r.check(l, l.everyOp(size-8)...)
	})
}

func TestAnAtomicNeedsAnAlignedAddressNotAnAlignedOffset(t *testing.T) {
	onEachTransport(t, func(_ *testing.T, r *rig) {
		for _, skew := range []int{0, 3} {
			l := r.borrow(Offer{Size: 16, Skew: skew})
			for offset := range uint64(9) {
				r.check(l, l.everyOp(offset)...)
			}
		}
	})
}

func TestACookieServesOnlyTheSocketThatItWasSentTo(t *testing.T) {
	onEachTransport(t, func(t *testing.T, r *rig) {
		l, unsent := r.borrow(Offer{Size: 8}), Offer{Size: 8, Alloc: r.alloc}
		r.check(l, l.everyOp(0)...)
		samePort := netip.AddrPortFrom(newHost(), r.c.LocalAddrPort().Port())
		for _, other := range []*rig{r.neighbour(), r.from(samePort)} {
			own := other.borrow(Offer{Size: 8})
			other.check(own, slices.Concat(own.everyOp(0), l.everyOp(0))...)
			r.check(l, own.everyOp(0)...)
			r.wantMemory(own)
		}

		kept := newLoan(unsent, ask[rds.Cookie](t, r.owner, "Lend", unsent))
		r.check(l, kept.everyOp(0)...)
		r.wantMemory(kept)

		elsewhere := *r // another socket of the owner's address
		elsewhere.startOwner(netip.AddrPortFrom(r.owner.addr.Addr(), 0))
		elsewhere.run(nil, l.everyOp(0)...)
		r.wantMemory(l)
	})
}

func TestACookieDiesWithItsSocket(t *testing.T) {
	onEachTransport(t, func(t *testing.T, r *rig) {
		l := r.borrow(Offer{Size: 8})
		r.check(l, l.everyOp(0)...)
		must(t, errors.Join(r.flush(), r.owner.call("Close", 0, nil)))
		eventually(t, "the close is noticed", func() bool { return len(socket(r.c).Flows) == 0 })
		r.startOwner(r.owner.addr)
		r.check(r.borrow(Offer{Size: 8}), l.everyOp(0)...)
	})
}

func TestUseOnceAndInvalidateAllowOneTransfer(t *testing.T) {
	onEachTransport(t, func(_ *testing.T, r *rig) {
		for _, flags := range []rds.RegionFlags{rds.UseOnce, 0} {
			for kind := range 8 {
				l := r.borrow(Offer{Size: 1<<20 + 8, Flags: flags})
				refused := l.write(uint64(l.Size), []byte{1}) // does not use the cookie up
				first := append(l.everyOp(0), l.write(0, noisy(l.Size, 0)), l.read(0, make([]byte, l.Size)))[kind]
				first.Fence, first.Silent = false, kind%3 == 0
				refused.Invalidate, first.Invalidate = flags == 0, flags == 0
				r.check(l, slices.Concat([]rds.Transfer{refused, first}, l.everyOp(0))...)
				r.release(l)
			}
		}
	})
}

func TestAUseOnceCookieIsReleasedBeforeItsACKArrives(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, owner := p.sender(t), p.receiver(t)
		for i := range 200 {
			mem, err := rds.Alloc(8)
			must(t, err)
			cookie, err := owner.WriteRegion(nil, a.LocalAddrPort(), mem, rds.UseOnce)
			must(t, err)
			_, _, _, err = a.ReadCookie(nil)
			must(t, err)
			x := rds.Transfer{Op: []rds.Op{rds.OpWrite, rds.OpRead, rds.OpFetchAdd}[i%3], Cookie: cookie, Local: [][]byte{make([]byte, 8)}}
			must(t, a.RDMA(&x, nil, owner.LocalAddrPort()))
			must(t, sized(0).receive(owner, a.LocalAddrPort(), 0, 1))
			must(t, rds.Free(mem))
			wantError(t, owner.Release(cookie), rds.ErrBadCookie)
		}
		if left := socket(owner).Regions; left != 0 {
			t.Fatalf("%d regions are left", left)
		}
	})
}

func TestNoByteMovesAfterReleaseReturns(t *testing.T) {
	const size = 5 << 20
	onEachTransport(t, func(t *testing.T, r *rig) {
		local, poisoned := make([]byte, size), bytes.Repeat([]byte{poison}, Offer{Size: size}.total())
		for round := range 6 {
			l := r.borrow(Offer{Size: size, Blank: true})
			x := []rds.Transfer{l.write(0, local), l.read(0, local)}[round%2]
			_, err := r.complete(x)
			must(t, err)
			released := background(t, func() error {
				time.Sleep(time.Duration(round) * 300 * time.Microsecond) // to land at different points of a transfer
				return r.owner.call("ReleaseAndPoison", l.cookie, nil)
			})
			for deadline := time.Now().Add(patience); err == nil && time.Now().Before(deadline); {
				_, err = r.complete(x)
			}
			wantError(t, err, rds.ErrBadCookie)
			released()
			if at := bytes.IndexByte(local, poison); at >= 0 {
				t.Fatalf("byte %d was read after the release", at)
			}
			l.memory = poisoned
			r.wantMemory(l)
		}
		r.wantACKs()
	})
}

func TestOverlappingRegionsAreReleasedApart(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, owner := p.sender(t), p.receiver(t)
		mem, err := rds.Alloc(12)
		must(t, err)
		first, second := loan{cookie: lend(t, owner, a, mem[:8])}, loan{cookie: lend(t, owner, a, mem[4:])}
		must(t, owner.Release(first.cookie))
		wantError(t, rds.Free(mem), syscall.EBUSY)
		for _, x := range []rds.Transfer{second.write(0, []byte("second")), first.write(0, []byte("first"))} {
			must(t, a.RDMA(&x, nil, owner.LocalAddrPort()))
		}
		wantError(t, a.Flush(within(t, patience)), rds.ErrBadCookie)
		must(t, difference("the memory", mem, []byte("\x00\x00\x00\x00second\x00\x00")))
		must(t, errors.Join(owner.Release(second.cookie), rds.Free(mem)))
	})
}

func TestARegionMustBeMappedAsItsFlagsNeedAndWithinTheLimit(t *testing.T) {
	c := path{from: newHost()}.sender(t)
	mem, err := unix.Mmap(-1, 0, rds.MaxRegion+1, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	must(t, err)
	defer func() { abort(c); must(t, unix.Munmap(mem)) }()
	_, err = c.Register(mem, rds.ReadOnly)
	wantError(t, err, syscall.EMSGSIZE)
	_, err = c.Register(mem[:100], 0) // a peer's Write would crash this process
	wantError(t, err, syscall.EFAULT)
	_, err = c.Register(mem[1:], rds.ReadOnly)
	must(t, err)
}

func TestMisusedRegionsAndCookiesAreRefusedAtOnce(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		owner, a, other, buf := p.sender(t), p.receiver(t), p.receiver(t), make([]byte, 8)
		register := func(buf []byte, flags rds.RegionFlags) error { _, err := owner.Register(buf, flags); return err }
		send := func(from, to *rds.Conn, cookie rds.Cookie) error {
			_, err := from.WriteCookie(nil, to.LocalAddrPort(), cookie)
			return err
		}
		sent, released := lend(t, owner, a, buf), lend(t, owner, a, buf)
		must(t, owner.Release(released))
		_, tooLong := owner.WriteRegion(noise, a.LocalAddrPort(), buf, 0)
		for what, test := range map[string]struct{ got, want error }{
			"an empty region":             {register(nil, 0), syscall.EINVAL},
			"read-only and write-only":    {register(buf, rds.ReadOnly|rds.WriteOnly), syscall.EINVAL},
			"an unknown flag":             {register(buf, 1<<7), syscall.EINVAL},
			"too long a datagram":         {tooLong, syscall.EMSGSIZE},
			"sending no cookie":           {send(owner, a, 0), rds.ErrBadCookie},
			"sending a released cookie":   {send(owner, a, released), rds.ErrBadCookie},
			"sending to a second socket":  {send(owner, other, sent), rds.ErrBadCookie},
			"passing on another's cookie": {send(a, other, sent), rds.ErrBadCookie},
			"releasing no cookie":         {owner.Release(0), rds.ErrBadCookie},
			"releasing a forged cookie":   {owner.Release(sent ^ 1<<63), rds.ErrBadCookie},
			"releasing another's cookie":  {a.Release(sent), rds.ErrBadCookie},
		} {
			if !errors.Is(test.got, test.want) {
				t.Errorf("%s: got %v, want %v", what, test.got, test.want)
			}
		}
		if got := socket(owner).Regions; got != 1 {
			t.Errorf("%d regions are registered, want 1", got)
		}
		exchange(t, owner, a)
		exchange(t, owner, other)

		must(t, owner.Close())
		wantError(t, register(buf, 0), net.ErrClosed)
		wantError(t, send(owner, a, sent), net.ErrClosed)
	})
}

func TestFreedMemoryCannotBeLent(t *testing.T) {
	c := listen(t, rds.Config{}, anyPort(newHost()))
	buf, err := rds.Alloc(3 << 20)
	must(t, err)
	must(t, rds.Free(buf))
	_, err = c.Register(buf[100:200], 0)
	wantError(t, err, syscall.EFAULT)
}
