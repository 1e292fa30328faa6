package rds_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/weft-rdma/weft/rds"
)

func TestTransfersOfEverySizeAndAlignment(t *testing.T) {
	onEachTransport(t, func(_ *testing.T, r *rig) {
		for power := 1; power <= 21; power++ {
			l := r.borrow(Offer{Size: 1<<power + 1, Skew: power % 8})
			var transfers []rds.Transfer
			for size := 1<<power - 1; size <= l.Size; size++ {
				transfers = append(transfers,
					l.write(uint64(l.Size-size), noisy(size+3, size)[3:]),
					l.read(0, make([]byte, size+5)[5:]))
			}
			r.check(l, transfers...)
		}
	})
}

// A chunk may be a power of two less a header, so these try every size a little below one.
func TestTransfersThatEndNearTheEndOfAChunk(t *testing.T) {
	onTransports(t, indirectTransports, func(_ *testing.T, r *rig) {
		for power := 14; power <= 17; power++ {
			l := r.borrow(Offer{Size: 1 << power})
			var transfers []rds.Transfer
			for size := l.Size - 72; size < l.Size; size++ {
				transfers = append(transfers, l.write(1, noisy(size, size)), l.read(0, make([]byte, size)))
			}
			r.check(l, transfers...)
		}
	})
}

// The smallest ring goes round many times here, so steps start at every place near its end.
func TestLongRunsOfTransfersThroughTheSmallestBuffers(t *testing.T) {
	smallest := with(indirectTransports, func(tr *transport) { tr.config.SendBuffer, tr.config.ReceiveBuffer = 4<<10, 4<<10 })
	onTransports(t, smallest, func(_ *testing.T, r *rig) {
		d, l := newDice(1), r.borrow(Offer{Size: 1 << 20})
		transfers := make([]rds.Transfer, 15_000)
		for i := range transfers {
			data := noise[i:][:1+d.IntN(600)]
			transfers[i] = l.write(uint64(d.IntN(l.Size-len(data))), data)
			transfers[i].Silent = true
		}
		r.check(l, transfers...)
	})
}

func TestTransfersGatherAndScatterUpToMaxSegments(t *testing.T) {
	onEachTransport(t, func(_ *testing.T, r *rig) {
		d, l := newDice(1), r.borrow(Offer{Size: 300_000, Skew: 1})
		for _, count := range []int{1, 2, 3, 31, 32, 33, 64, 65, 1023, rds.MaxSegments} {
			for _, size := range []int{1, 500, l.Size} { // the small ones leave most segments empty
				r.check(l, l.write(0, d.split(noisy(size, count), count)...), l.read(0, d.split(make([]byte, size), count)...))
			}
		}
		r.check(l, l.write(7, nil, []byte("between"), nil), l.read(7, nil, make([]byte, 7), nil))
		r.check(l, l.write(0, nil), l.read(uint64(l.Size), nil, nil), l.write(uint64(l.Size+1), nil))
	})
}

func TestAGibibyteRegionAndALargeTransfer(t *testing.T) {
	regionSize, size := 1<<30, 24<<20+1
	if underRace() {
		regionSize, size = 32<<20, 10<<20+1
	}
	data := noisy(size, 0)
	onEachTransport(t, func(t *testing.T, r *rig) {
		l := r.borrow(Offer{Size: regionSize, Skew: 3, Sparse: true})
		at, back := uint64(l.Size-size), make([]byte, 1+size)
		for _, x := range []rds.Transfer{l.write(at, data[:12345], data[12345:]), l.write(0, data[:9]), l.read(at-1, back)} {
			_, err := r.complete(x)
			must(t, err)
		}
		must(t, difference("what was read back", back[1:], data))
		for at, want := range map[int][]byte{0: slices.Concat([]byte{0}, data[:9], []byte{0}), l.Size - 8: slices.Concat(data[size-9:], []byte{0})} {
			from := l.start() + at - 1
			must(t, difference("the owner's memory", ask[[]byte](t, r.owner, "Peek", Span{l.cookie, from, from + len(want)}), want))
		}
		_, err := r.complete(l.write(at+1, data[:size/2], data[size/2:]))
		wantError(t, err, rds.ErrOutOfRange)
	})
}

func TestRDMAKeepsNeitherTheTransferNorAWritesSource(t *testing.T) {
	onEachTransport(t, func(t *testing.T, r *rig) {
		for _, size := range []int{100, 6 << 20} { // the larger exceeds the send buffer
			l, source, back, ack := r.borrow(Offer{Size: size}), noisy(size, 0), make([]byte, size), ackOf(1)
			x := l.write(0, source)
			predict([]*loan{l}, x)
			must(t, r.c.RDMA(&x, ack, r.owner.addr))
			clear(source)
			clear(ack)
			x.Op, x.Local[0], x.Silent = rds.OpRead, back, true
			must(t, r.c.RDMA(&x, nil, r.owner.addr))
			x.Local[0], x.Cookie = source, 0
			must(t, r.flush())
			must(t, difference("what was read back", back, noisy(size, 0)))
			r.wantACKs(1)
			r.wantMemory(l)
		}
	})
}

func TestAnACKNeverArrivesBeforeItsData(t *testing.T) {
	const slots, slot = 40, 200_001
	onEachTransport(t, func(t *testing.T, r *rig) {
		l := r.borrow(Offer{Size: slots * slot})
		for i := range slots {
			data, end := noisy(slot, i), l.start()+(i+1)*slot
			var tail []byte
			reading := r.owner.rpc.Go("Puppet.ReadAndPeek", Span{l.cookie, end - 100, end}, &tail, nil)
			must(t, r.post(l.write(uint64(i*slot), data)))
			must(t, (<-reading.Done).Error)
			must(t, difference("memory at the ACK", tail, data[slot-100:]))
		}
	})
}

func TestACKsOfEverySizeKeepTheirPlaceAmongDatagrams(t *testing.T) {
	const count = 12
	onEachTransport(t, func(t *testing.T, r *rig) {
		l := r.borrow(Offer{Size: 100_000})
		for _, size := range []int{0, 1, 40_000, rds.MaxDatagram} {
			received := background(t, func() error { return r.owner.call("Receive", Run{r.c.LocalAddrPort(), size, count}, nil) })
			for i := 0; i < count; i += 2 {
				x := []rds.Transfer{l.write(0, noise[:l.Size]), l.read(0, make([]byte, l.Size)), l.add(0, 1)}[i/2%3]
				x.Fence = x.Fence && i < count/2
				must(t, r.c.RDMA(&x, sized(size).datagram(i, nil), r.owner.addr))
				must(t, sized(size).send(r.c, r.owner.addr, i+1, i+2))
			}
			received()
		}
		must(t, r.flush())
	})
}

func TestAFenceLetsTheOwnerReuseItsMemoryAtTheNextDatagram(t *testing.T) {
	onEachTransport(t, func(t *testing.T, r *rig) {
		for _, silent := range []bool{false, true} {
			l, got := r.borrow(Offer{Size: 6 << 20}), make([]byte, 6<<20)
			reused := background(t, func() error { return r.owner.call("ReadAndPoison", l.cookie, nil) })
			x := l.read(0, got)
			x.Silent, x.Notify = silent, rds.NotifyAll
			must(t, r.post(x))
			if silent {
				must(t, sized(1).send(r.c, r.owner.addr, 0, 1))
			}
			reused()
			wantStatus(t, r.completions(1)[0], 0, rds.StatusSuccess)
			must(t, difference("what was read", got, l.memory[l.start():][:l.Size]))
		}
	})
}

func TestTransfersProgressWhileTheOwnerNeverReads(t *testing.T) {
	onEachTransport(t, func(t *testing.T, r *rig) {
		l := r.borrow(Offer{Size: 1 << 20})
		must(t, sized(100).send(r.c, r.owner.addr, 0, 3))
		for i := range 12 { // more than both buffers hold
			data, back := noisy(l.Size, i), make([]byte, l.Size)
			must(t, errors.Join(r.post(l.write(0, data)), r.post(l.read(0, back)), r.post(l.add(0, 1)), r.flush()))
			must(t, difference("what was read back", back, data))
		}
	})
}

func TestBothSocketsTransferAtOnce(t *testing.T) {
	onEachTransport(t, func(t *testing.T, r *rig) {
		b := startBout(localPuppet(t, netip.AddrPortFrom(r.c.LocalAddrPort().Addr(), 0), r.config), r.owner)
		for range 10 {
			b.advance(t)
		}
		b.finish(t)
	})
}

// Each owes the other more than any buffer holds, so neither may wait for the other before it answers.
func TestTwoSocketsThatReadEachOtherDoNotDeadlock(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.DisableDirectCopy, p.config.SendBuffer, p.config.ReceiveBuffer = true, 64<<10, 64<<10
		ends, source := []*rds.Conn{p.sender(t), p.receiver(t)}, noisy(12<<20, 0)
		cookies := []rds.Cookie{lend(t, ends[1], ends[0], source), lend(t, ends[0], ends[1], source)}
		for i, c := range ends {
			defer background(t, func() error {
				got := make([]byte, len(source))
				x := rds.Transfer{Op: rds.OpRead, Cookie: cookies[i], Local: [][]byte{got}}
				err := errors.Join(c.RDMA(&x, nil, ends[1-i].LocalAddrPort()), c.Flush(within(t, patience)))
				return errors.Join(err, difference("what was read", got, source))
			})()
		}
	})
}

// lend makes a region of buf, and returns its cookie as the borrower reads it.
func lend(t *testing.T, owner, borrower *rds.Conn, buf []byte) rds.Cookie {
	t.Helper()
	_, err := owner.WriteRegion(nil, borrower.LocalAddrPort(), buf, 0)
	must(t, err)
	_, _, cookie, err := borrower.ReadCookie(nil)
	must(t, err)
	return cookie
}

func TestASocketTransfersWithItself(t *testing.T) {
	for _, config := range []rds.Config{{}, {DisableDirectCopy: true}} {
		c, mem := listen(t, config, netip.AddrPortFrom(newHost(), 0)), make([]byte, 3<<20)
		data, back := noisy(len(mem), 0), make([]byte, len(mem))
		l := loan{cookie: lend(t, c, c, mem)}
		for _, x := range []rds.Transfer{l.write(0, data), l.read(0, back)} {
			must(t, c.RDMA(&x, nil, c.LocalAddrPort()))
		}
		must(t, errors.Join(c.Flush(within(t, patience)), difference("the region", mem, data), difference("what was read back", back, data)))
	}
}

func TestAtomicsMatchTheModel(t *testing.T) {
	onEachTransport(t, func(_ *testing.T, r *rig) {
		d, l := newDice(1), r.borrow(Offer{Size: 11, Skew: 5})
		var transfers []rds.Transfer
		for range 1000 {
			current := d.word()
			set, x := l.write(3, binary.NativeEndian.AppendUint64(nil, current)), d.atomic(current)
			x.Cookie, x.Offset = l.cookie, 3
			transfers = append(transfers, set, x, l.add(3, 0)) // the last shows what x left
		}
		for i := range transfers {
			transfers[i].Silent = true
		}
		r.check(l, transfers...)
	})
}

func TestMaskedAtomicsOnKnownValues(t *testing.T) {
	onEachTransport(t, func(t *testing.T, r *rig) {
		l := r.borrow(Offer{Size: 8, Blank: true})
		var old uint64
		for _, step := range []struct {
			why  string
			x    rds.Transfer
			want uint64
		}{
			{"a plain add", rds.Transfer{Op: rds.OpFetchAdd, Add: 0x1_FFFFFFFF}, 0x1_FFFFFFFF},
			{"the low half wraps alone", rds.Transfer{Op: rds.OpMaskedFetchAdd, Add: 0x1_00000002, NoCarry: 1 << 31}, 0x2_00000001},
			{"no carries make an XOR", rds.Transfer{Op: rds.OpMaskedFetchAdd, Add: 0x3_00000003, NoCarry: 1<<64 - 1}, 0x1_00000002},
			{"only masked bits count", rds.Transfer{Op: rds.OpMaskedCompareSwap, Compare: 0xF2, CompareMask: 0xF, Swap: 0xABCD, SwapMask: 0xFF00}, 0x1_0000AB02},
			{"a masked bit differs", rds.Transfer{Op: rds.OpMaskedCompareSwap, Compare: 3, CompareMask: 0xF, SwapMask: 1<<64 - 1}, 0x1_0000AB02},
			{"a plain swap", rds.Transfer{Op: rds.OpCompareSwap, Compare: 0x1_0000AB02, Swap: 7}, 7},
		} {
			step.x.Cookie = l.cookie
			done, err := r.complete(step.x)
			must(t, err)
			got := binary.NativeEndian.Uint64(ask[[]byte](t, r.owner, "Peek", Span{l.cookie, margin, margin + 8}))
			if done.Old != old || got != step.want || atomicResult(step.x, old) != step.want {
				t.Fatalf("%s: %#x became %#x, want %#x and %#x", step.why, done.Old, got, old, step.want)
			}
			old = got
		}
	})
}

func TestAtomicsFromManyPeersOnEveryTransportAreIndivisible(t *testing.T) {
	const peers, each = 9, 500
	owner := listen(t, rds.Config{}, netip.AddrPortFrom(newHost(), 0))
	allocated, err := rds.Alloc(8)
	must(t, err)
	defer func() { abort(owner); must(t, rds.Free(allocated)) }()
	for _, counter := range [][]byte{allocated, make([]byte, 8)} {
		var seen sync.Map
		var waits []func()
		for i := range peers {
			c := path{from: newHost(), config: rds.Config{DisableDirectCopy: i%3 == 1, DisableSharedMemory: i%3 == 2}}.sender(t)
			x := rds.Transfer{Op: rds.OpFetchAdd, Cookie: lend(t, owner, c, counter), Add: 1, Silent: true, Notify: rds.NotifyAll}
			if i%2 == 0 {
				x.Op, x.NoCarry = rds.OpMaskedFetchAdd, 1<<31
			}
			waits = append(waits, background(t, func() error {
				for range each {
					if err := c.RDMA(&x, nil, owner.LocalAddrPort()); err != nil {
						return err
					}
				}
				done, err := awaitCompletions(within(t, patience), c, each)
				for _, d := range done {
					if _, twice := seen.LoadOrStore(d.Old, true); twice || d.Err != nil {
						return fmt.Errorf("failed, or saw a value that another saw: %+v", d)
					}
				}
				return err
			}))
		}
		for _, wait := range waits {
			wait()
		}
		if got := binary.NativeEndian.Uint64(counter); got != peers*each {
			t.Fatalf("the counter is %d, want %d", got, peers*each)
		}
	}
}

func TestManyGoroutinesTransferOnOneSocket(t *testing.T) {
	const workers, each, slot = 8, 20, 150_000 // a slot takes several chunks, which must not be mixed up
	onEachTransport(t, func(t *testing.T, r *rig) {
		l := r.borrow(Offer{Size: workers * slot})
		var backs [workers * each][]byte
		for w := range workers {
			defer background(t, func() error {
				for token := w * each; token < (w+1)*each; token++ {
					backs[token] = make([]byte, slot)
					write, read := l.write(uint64(w*slot), noisy(slot, token)), l.read(uint64(w*slot), backs[token])
					read.Token, read.Notify = uint64(token), rds.NotifyAll
					if err := errors.Join(r.post(write), r.post(read)); err != nil {
						return err
					}
				}
				return nil
			})()
			defer background(t, func() error {
				done, err := awaitCompletions(within(t, patience), r.c, each)
				for _, d := range done {
					if d.Err != nil || !bytes.Equal(backs[d.Token], noisy(slot, int(d.Token))) {
						return fmt.Errorf("failed, or read the wrong bytes: %+v", d)
					}
				}
				return err
			})()
		}
	})
}

func TestNoAllocationPerTransferWithAKeptCookie(t *testing.T) {
	for _, tr := range allTransports {
		r := newRig(t, tr)
		l, done, ctx := r.borrow(Offer{Size: 100_000}), make([]rds.Completion, 1), within(t, patience)
		for _, x := range []rds.Transfer{l.write(0, noise[:64]), l.write(0, noise[:l.Size]), l.read(0, make([]byte, 64)), l.read(0, make([]byte, l.Size)), l.add(0, 1)} {
			x.Silent, x.Notify = true, rds.NotifyAll
			allocations := testing.AllocsPerRun(300, func() {
				postErr := r.c.RDMA(&x, nil, r.owner.addr)
				if _, err := r.c.WaitCompletions(ctx, done); err != nil || postErr != nil || done[0].Err != nil {
					t.Fatal(postErr, err, done[0])
				}
			})
			if allocations != 0 {
				t.Errorf("%s, op %v, %d bytes: %v allocations per transfer", tr.name, x.Op, length(x.Local), allocations)
			}
		}
	}
}
