package rds_test

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft-rdma/weft/rds"
)

func TestResetsInTheMiddleOfTransfersAreRepairedUnseen(t *testing.T) {
	onEachTCPPath(t, func(t *testing.T, p path) {
		r := &rig{t: t, transport: transport{config: p.config}, c: p.sender(t)}
		r.startOwner(netip.AddrPortFrom(p.to, 4000))
		d, l, resets := newDice(1), r.borrow(Offer{Size: 1 << 20}), 0
		for round := range 8 { // more would make the node pause for long before it dials again
			once := r.borrow(Offer{Size: 1 << 20, Flags: rds.UseOnce}) // a replay must not find it used up
			var transfers []rds.Transfer
			for i := range 40 {
				size := d.size(l.Size - 8)
				read := l.read(8, make([]byte, size))
				transfers = append(transfers, l.add(0, 1), []rds.Transfer{l.write(8, noisy(size, i)), read}[i%2], l.add(0, 1))
			}
			transfers[d.IntN(len(transfers))] = []rds.Transfer{once.write(0, noisy(once.Size, round)), once.read(0, make([]byte, once.Size))}[round%2]
			delay, ends := time.Duration(d.IntN(3000))*time.Microsecond, []netip.Addr{p.from, p.to}
			cut := background(t, func() error {
				time.Sleep(delay)
				resets += reset(ends[round/2%2], ends[1-round/2%2])
				return nil
			})
			r.run([]*loan{l, once}, transfers...)
			cut()
		}
		if must(t, r.flush()); resets < 4 {
			t.Errorf("only %d resets hit a connection", resets)
		}
	})
}

// outstanding queues, toward an owner that does not answer, three transfers with an ACK,
// a silent one and a datagram. It returns the Read's destination.
func (r *rig) outstanding(l *loan) []byte {
	dst := make([]byte, l.Size)
	read, silent := l.read(0, dst), l.add(0, 1)
	read.Fence, silent.Silent = false, true
	must(r.t, errors.Join(
		r.post(notifying(l.write(0, noise[:l.Size]), rds.NotifyAll, 0)),
		r.post(notifying(read, rds.NotifyFailures, 1)),
		r.post(notifying(silent, rds.NotifyAll, 2)),
		r.post(notifying(l.add(0, 1), rds.NotifyNone, 3)),
		sized(10).send(r.c, r.owner.addr, 0, 1),
	))
	return dst
}

// wantAbandoned checks the completions of what outstanding queued.
func (r *rig) wantAbandoned(status rds.Status) {
	r.t.Helper()
	for i, done := range r.completions(3) {
		wantStatus(r.t, done, uint64(i), status)
	}
	r.wantNoCompletion()
}

// wantLosses checks the error that accounts for what outstanding queued.
func wantLosses(t *testing.T, err error, status rds.Status) (inDoubt int) {
	t.Helper()
	wantStatus(t, wantTransferError(t, err), 3, status)
	report := wantReport(t, err)
	if report.InDoubt+report.NotDelivered != 4 {
		t.Fatalf("three ACKs and a datagram were lost, but: %v", report)
	}
	return report.InDoubt
}

// stalled returns a loan whose owner has been stopped.
func (r *rig) stalled(size int) *loan {
	l := r.borrow(Offer{Size: size})
	r.check(l, l.add(0, 1))
	must(r.t, r.flush())
	r.owner.stop(r.t)
	return l
}

func TestAKilledOwnerDropsWhatIsOutstandingAndItsSuccessorWorks(t *testing.T) {
	onTransports(t, apart(indirectTransports), func(t *testing.T, r *rig) {
		l := r.stalled(200_000)
		r.outstanding(l)
		wantError(t, r.c.Flush(within(t, 10*time.Millisecond)), context.DeadlineExceeded)
		r.wantNoCompletion()
		r.owner.kill()
		r.startOwner(r.owner.addr)
		r.wantAbandoned(rds.StatusDropped)
		wantLosses(t, r.flush(), rds.StatusDropped)
		next := r.borrow(Offer{Size: 8})
		r.check(next, l.add(0, 1), next.add(0, 1))
	})
}

func TestAFenceKeepsTheACKAndAllAfterItAtTheSender(t *testing.T) {
	for _, fence := range []bool{false, true} {
		onTransports(t, apart(indirectTransports), func(t *testing.T, r *rig) {
			x := notifying(r.stalled(8).add(0, 1), rds.NotifyFailures, 0)
			x.Fence = fence
			must(t, errors.Join(r.post(x), sized(10).send(r.c, r.owner.addr, 0, 1)))
			err := r.c.Shutdown(within(t, 50*time.Millisecond))
			if report := wantReport(t, err); report.InDoubt+report.NotDelivered != 2 || (report.InDoubt == 0) != fence {
				t.Fatalf("with Fence %v: %v", fence, report)
			}
		})
	}
}

func TestTransfersToAnOwnerThatIsKilledMeanwhileComeToAnEnd(t *testing.T) {
	quick := with(apart(allTransports[2:]), func(tr *transport) { tr.config.Timeout = 500 * time.Millisecond })
	onTransports(t, quick, func(t *testing.T, r *rig) {
		l, local := r.borrow(Offer{Size: 6 << 20}), make([]byte, 6<<20)
		defer background(t, func() error { time.Sleep(10 * time.Millisecond); return r.owner.Process.Kill() })()
		var done rds.Completion
		var err error
		for i, deadline := 0, time.Now().Add(patience); err == nil && time.Now().Before(deadline); i++ {
			done, err = r.complete([]rds.Transfer{l.write(0, local), l.read(0, local)}[i%2])
		}
		if _, told := errors.AsType[*rds.DeliveryError](err); !told && done.Status != rds.StatusDropped {
			t.Fatalf("got %+v, %v", done, err)
		}
	})
}

func TestTransfersToAnUnboundPortAreDroppedAfterTheTimeout(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.Timeout = 300 * time.Millisecond
		r := &rig{t: t, c: p.sender(t), owner: &puppet{child: child{addr: netip.AddrPortFrom(p.to, 4000)}}}
		r.outstanding(&loan{Offer: Offer{Size: 200_000}, cookie: 1})
		if inDoubt := wantLosses(t, r.flush(), rds.StatusDropped); inDoubt != 0 {
			t.Fatalf("%d datagrams are in doubt", inDoubt)
		}
		r.wantAbandoned(rds.StatusDropped)
	})
}

func TestCancelGivesUpOnTransfersAndTheirMemory(t *testing.T) {
	onTransports(t, apart(indirectTransports), func(t *testing.T, r *rig) {
		l := r.stalled(200_000)
		dst := r.outstanding(l)
		must(t, r.c.Cancel(r.owner.addr))
		r.wantAbandoned(rds.StatusCanceled)

		must(t, r.owner.Process.Signal(syscall.SIGCONT))
		got := make([]byte, l.Size)
		_, err := r.complete(l.read(0, got))
		must(t, err)
		must(t, difference("a later Read", got[8:], ask[[]byte](t, r.owner, "Peek", Span{l.cookie, l.start() + 8, l.start() + l.Size})))
		must(t, difference("the cancelled Read's destination", dst, make([]byte, l.Size)))
		r.wantNoCompletion()
	})
}

func TestShutdownCancelsTransfers(t *testing.T) {
	onTransports(t, apart(indirectTransports), func(t *testing.T, r *rig) {
		r.outstanding(r.stalled(200_000))
		err := r.c.Shutdown(within(t, 20*time.Millisecond))
		wantError(t, err, context.DeadlineExceeded)
		wantLosses(t, err, rds.StatusCanceled)
		r.wantAbandoned(rds.StatusCanceled)
	})
}

func TestADeadlineInTheMiddleOfAWriteSendsNoACKAndSparesTheFlow(t *testing.T) {
	small := with(apart(indirectTransports), func(tr *transport) { tr.config.SendBuffer = 256 << 10 })
	onTransports(t, small, func(t *testing.T, r *rig) {
		l := r.stalled(8 << 20)
		must(t, r.c.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
		wantError(t, r.post(notifying(l.write(0, noisy(l.Size, 0)), rds.NotifyAll, 7)), os.ErrDeadlineExceeded)
		wantError(t, r.post(l.add(0, 1)), os.ErrDeadlineExceeded)
		must(t, errors.Join(r.c.SetWriteDeadline(time.Now().Add(patience)), r.owner.Process.Signal(syscall.SIGCONT), r.flush()))
		r.wantNoCompletion() // RDMA has told of it
		r.check(l, l.write(0, noisy(l.Size, 1)))
	})
}

func TestCancelInTheMiddleOfAWriteFailsItAndDoesNotRestartIt(t *testing.T) {
	small := with(apart(indirectTransports), func(tr *transport) { tr.config.SendBuffer = 256 << 10 })
	onTransports(t, small, func(t *testing.T, r *rig) {
		l, posted := r.stalled(8<<20), make(chan error, 1)
		before := socket(r.c).Flows[0].Accepted
		go func() { posted <- r.post(notifying(l.write(0, make([]byte, l.Size)), rds.NotifyAll, 7)) }()
		eventually(t, "the Write has begun", func() bool { return socket(r.c).Flows[0].Accepted > before })
		must(t, errors.Join(r.c.Cancel(r.owner.addr), r.owner.Process.Signal(syscall.SIGCONT)))
		if err := <-posted; err == nil || !strings.Contains(err.Error(), "cancelled") {
			t.Fatalf("RDMA returned %v", err)
		}
		r.wantACKs()
		r.wantNoCompletion()
	})
}

func TestDontWaitFailsWhenTheSendBufferIsFull(t *testing.T) {
	small := with(apart(indirectTransports), func(tr *transport) { tr.config.SendBuffer = 256 << 10 })
	onTransports(t, small, func(t *testing.T, r *rig) {
		l := r.stalled(100_000)
		var accepted []uint64
		for token := uint64(0); ; token++ {
			x := notifying(l.write(0, noisy(l.Size, int(token))), rds.NotifyAll, token)
			x.DontWait = true
			if err := r.post(x); err != nil || token == 100 {
				wantError(t, err, syscall.EAGAIN)
				break
			}
			predict([]*loan{l}, x)
			accepted = append(accepted, token)
		}
		must(t, errors.Join(r.owner.Process.Signal(syscall.SIGCONT), r.flush()))
		r.completions(len(accepted))
		r.wantNoCompletion()
		r.wantACKs(accepted...)
		r.wantMemory(l)
	})
}

func TestACongestedPortRefusesTransfersOrMakesThemWait(t *testing.T) {
	small := with(allTransports, func(tr *transport) { tr.config.ReceiveBuffer = 64 << 10 })
	onTransports(t, small, func(t *testing.T, r *rig) {
		l, accepted := r.borrow(Offer{Size: 8, Blank: true}), 0
		x := l.add(0, 1)
		x.DontWait = true
		next := func() error { return r.c.RDMA(&x, sized(congestSize).datagram(accepted, nil), r.owner.addr) }
		eventually(t, "ACKs congest the port", func() bool {
			err := next()
			if err == nil {
				accepted++
			}
			return errors.Is(err, syscall.ENOBUFS)
		})
		cookie, err := r.c.Register(make([]byte, 1), 0)
		must(t, err)
		_, err = r.c.TryWriteCookie(nil, r.owner.addr, cookie)
		wantError(t, err, syscall.ENOBUFS)

		x.DontWait = false
		waited := background(t, next)
		must(t, r.owner.call("Receive", Run{r.c.LocalAddrPort(), congestSize, accepted + 1}, nil))
		waited()
		if cleared, err := r.c.WaitCleared(within(t, patience), rds.AllPortGroups); cleared != rds.PortGroup(r.owner.addr.Port()) {
			t.Fatalf("got mask %#x, %v", cleared, err)
		}
		if done, err := r.complete(x); err != nil || done.Old != uint64(accepted+1) {
			t.Fatalf("%d additions were accepted, and the counter is %d: %v", accepted+1, done.Old, err)
		}
	})
}

// This is also what shows that the other tests of these transports do copy directly.
func TestADirectCopyNeedsNothingOfTheOwner(t *testing.T) {
	onTransports(t, directTransports[2:], func(t *testing.T, r *rig) {
		l, back := r.stalled(1<<20), make([]byte, 1<<20)
		for _, x := range []rds.Transfer{l.write(0, noise[:l.Size]), l.read(0, back)} {
			_, err := r.complete(x)
			must(t, err)
		}
		must(t, difference("what was read back", back, noise[:l.Size]))
	})
}

func TestAKilledBorrowerLeavesTheOwnerItsMemory(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		owner := p.sender(t)
		mem, err := rds.Alloc(8 + 2*sparSlot)
		must(t, err)
		for port := range uint16(3) {
			borrower := startPuppet(t, netip.AddrPortFrom(p.to, 4000+port), p.config)
			cookie, err := owner.WriteRegion(nil, borrower.addr, mem, 0)
			must(t, err)
			borrower.rpc.Go("Puppet.Hammer", len(mem), nil, nil)
			must(t, sized(0).receive(owner, borrower.addr, 0, 1))
			borrower.kill()
			must(t, owner.Release(cookie))
			clear(mem)
			time.Sleep(5 * time.Millisecond) // for whatever was on its way
			if bytes.Count(mem, []byte{0}) != len(mem) {
				t.Fatal("memory changed after the release")
			}
		}
		must(t, rds.Free(mem))
	})
}

func TestReleaseIsBusyWhileABorrowerIsStoppedInACopy(t *testing.T) {
	t.Parallel()
	p := path{from: newHost(), to: newHost()}
	owner, borrower := p.sender(t), startPuppet(t, anyPort(p.to), p.config)
	mem, err := rds.Alloc(len(noise))
	must(t, err)
	var cookie rds.Cookie
	eventually(t, "it is stopped in a copy", func() bool {
		must(t, borrower.Process.Signal(syscall.SIGCONT))
		cookie, err = owner.WriteRegion(nil, borrower.addr, mem, 0)
		must(t, err)
		borrower.rpc.Go("Puppet.Hammer", len(mem), nil, nil)
		must(t, sized(0).receive(owner, borrower.addr, 0, 1))
		time.Sleep(10 * time.Millisecond)
		borrower.stop(t)
		err = owner.Release(cookie)
		return err != nil
	})
	wantError(t, err, syscall.EBUSY)
	wantError(t, rds.Free(mem), syscall.EBUSY)
	borrower.kill()
	must(t, errors.Join(owner.Release(cookie), rds.Free(mem)))
}

// Hammer writes through the next cookie until that fails. Only the first Write has an ACK.
func (p *puppeteer) Hammer(size int, _ *int) error {
	c, done := p.socket(), make([]rds.Completion, 1)
	_, owner, cookie, err := c.ReadCookie(nil)
	x := notifying((&loan{cookie: cookie}).write(0, noise[:size]), rds.NotifyAll, 0)
	for ; err == nil && done[0].Err == nil; x.Silent = true {
		if err = c.RDMA(&x, nil, owner); err == nil {
			_, err = c.WaitCompletions(context.Background(), done)
		}
	}
	return err
}

func TestTransfersLeaveNoDescriptorsMappingsOrGoroutines(t *testing.T) {
	use := func() {
		for _, tr := range allTransports {
			t.Run(tr.name, func(t *testing.T) {
				r := newRig(t, tr)
				l := r.borrow(Offer{Size: 200_000})
				r.check(l, append(l.everyOp(0), l.write(0, noise[:l.Size]))...)
				r.outstanding(l)
			})
		}
	}
	use() // the allocator keeps its first chunk
	mappedBefore, openBefore := resources(t)
	goroutinesBefore := runtime.NumGoroutine()
	for range 3 {
		use()
	}
	eventually(t, "mappings, descriptors and goroutines are as before", func() bool {
		mapped, open := resources(t)
		return len(mapped) <= len(mappedBefore) && open <= openBefore && runtime.NumGoroutine() <= goroutinesBefore
	})
}
