package rds_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/rds"
)

// withConnections calls f with a copy of each of this process's TCP connections between two addresses.
func withConnections(local, remote netip.Addr, f func(fd int)) {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		original, _ := strconv.Atoi(entry.Name())
		is := func(want netip.Addr, name func(int) (unix.Sockaddr, error), fd int) bool {
			addr, _ := name(fd)
			inet, ok := addr.(*unix.SockaddrInet4)
			return ok && netip.AddrFrom4(inet.Addr) == want
		}
		if !is(remote, unix.Getpeername, original) {
			continue
		}
		// The number may be reused at any moment, so only a copy can be trusted.
		if fd, err := unix.FcntlInt(uintptr(original), unix.F_DUPFD_CLOEXEC, 0); err == nil {
			if is(local, unix.Getsockname, fd) && is(remote, unix.Getpeername, fd) {
				f(fd)
			}
			unix.Close(fd)
		}
	}
}

// reset aborts the connection from local's side, as a firewall's RST would at both.
func reset(local, remote netip.Addr) (resets int) {
	withConnections(local, remote, func(fd int) {
		unspecified := unix.RawSockaddrInet4{Family: unix.AF_UNSPEC}
		_, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&unspecified)), unsafe.Sizeof(unspecified))
		if errno == 0 {
			resets++
		}
	})
	return resets
}

func TestResetsAtRandomBytesAreRepairedUnseen(t *testing.T) {
	const rounds, perRound = 60, 500
	onEachTCPPath(t, func(t *testing.T, p path) {
		a, b := p.sender(t), p.receiver(t)
		defer background(t, func() error { return stream(mixed).send(a, b.LocalAddrPort(), 0, rounds*perRound) })()
		r, resets := rand.New(rand.NewPCG(1, 2)), 0
		for round := range rounds {
			cutAt := round*perRound + r.IntN(perRound)
			must(t, stream(mixed).receive(b, a.LocalAddrPort(), round*perRound, cutAt))
			must(t, sized(8).send(b, a.LocalAddrPort(), round, round+1))
			must(t, sized(8).receive(a, b.LocalAddrPort(), round, round+1)) // so there is a connection again
			if round%2 == 0 {
				resets += reset(p.from, p.to)
			} else {
				resets += reset(p.to, p.from)
			}
			must(t, stream(mixed).receive(b, a.LocalAddrPort(), cutAt, (round+1)*perRound))
		}
		must(t, errors.Join(a.Flush(within(t, patience)), b.Flush(within(t, patience))))
		wantSilence(t, b)
		if resets < rounds {
			t.Errorf("only %d resets hit a connection", resets)
		}
	})
}

func TestBothEndsSpeakFirstAThousandTimes(t *testing.T) {
	for _, tcp := range []bool{false, true} {
		for range 1000 {
			p := path{newHost(), newHost(), rds.Config{DisableSharedMemory: tcp}}
			a, b := p.sender(t), p.receiver(t)
			other := background(t, func() error { return sized(100).send(b, a.LocalAddrPort(), 0, 3) })
			must(t, sized(100).send(a, b.LocalAddrPort(), 0, 3))
			other()
			must(t, sized(100).receive(b, a.LocalAddrPort(), 0, 3))
			must(t, sized(100).receive(a, b.LocalAddrPort(), 0, 3))
			if here, there := connection(p.from, p.to), connection(p.to, p.from); tcp && (here.Connects != 1 || here.Local != there.Remote) {
				t.Fatalf("want one connection, got %+v and %+v", here, there)
			}
			must(t, errors.Join(a.Close(), b.Close()))
		}
	}
}

func TestDatagramsWaitForTheirPortToBeBound(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a := p.sender(t)
		for port := uint16(4000); port <= 4001; port++ { // first with no node there, then with one
			dst := netip.AddrPortFrom(p.to, port)
			must(t, stream(mixed).send(a, dst, 0, 300))
			wantError(t, a.Flush(within(t, 200*time.Millisecond)), context.DeadlineExceeded)
			must(t, stream(mixed).receive(listen(t, p.config, dst), a.LocalAddrPort(), 0, 300))
		}
	})
}

func TestAFailedFlowIsReportedOnceByWhicheverCallComesFirst(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.Timeout = 200 * time.Millisecond
		a, dst := p.sender(t), netip.AddrPortFrom(p.to, 4000)
		for _, call := range []func() error{
			func() error {
				eventually(t, "the flow has failed", func() bool { return len(socket(a).Flows) == 0 })
				_, err := a.WriteToAddrPort(nil, dst)
				return errors.Join(err, a.Flush(within(t, patience)))
			},
			func() error { return a.Flush(within(t, patience)) },
			a.Close,
		} {
			start := time.Now()
			_, err := a.WriteBatch([]rds.Message{{Addr: dst}})
			must(t, err)
			err = call()
			if report := wantReport(t, err); report.Dst != dst || report.NotDelivered != 1 || report.InDoubt != 0 {
				t.Fatalf("got %v", err)
			}
			if waited := time.Since(start); waited < p.config.Timeout || strings.Count(err.Error(), "not delivered") != 1 {
				t.Fatalf("after %v: %v", waited, err)
			}
		}
	})
}

func TestADeadDestinationHoldsUpNoOther(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.sender(t), p.receiver(t)
		for _, dead := range []netip.Addr{p.to, newHost()} {
			var err error
			for err == nil {
				_, err = a.TryWrite(noise[:rds.MaxDatagram], netip.AddrPortFrom(dead, 4000))
			}
			wantError(t, err, syscall.EAGAIN)
		}
		defer background(t, func() error { return stream(mixed).send(a, b.LocalAddrPort(), 0, 5000) })()
		must(t, stream(mixed).receive(b, a.LocalAddrPort(), 0, 5000))
	})
}

func TestSendThenCloseAtOnceDelivers(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		b := p.receiver(t)
		for round := range 30 {
			a := p.sender(t)
			must(t, stream(mixed).send(a, b.LocalAddrPort(), round*20, round*20+20))
			must(t, a.Close())
			must(t, stream(mixed).receive(b, a.LocalAddrPort(), round*20, round*20+20))
		}
	})
}

func TestShutdownReportsWhatASlowReaderLeft(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.ReceiveBuffer, p.config.SendBuffer = 32<<10, 64<<20
		a, dst := p.sender(t), netip.AddrPortFrom(p.to, 4000)
		must(t, sized(rds.MaxDatagram).send(a, dst, 0, 40))
		b := listen(t, p.config, dst)
		eventually(t, "the port is congested", func() bool { return socket(b).Congested })
		err := a.Shutdown(within(t, 50*time.Millisecond))
		wantError(t, err, context.DeadlineExceeded)
		report, arrived := wantReport(t, err), 0
		must(t, b.SetReadDeadline(time.Now().Add(time.Second)))
		for sized(rds.MaxDatagram).receive(b, a.LocalAddrPort(), arrived, arrived+1) == nil {
			arrived++
		}
		if most := 40 - report.NotDelivered; arrived > most || arrived < most-report.InDoubt {
			t.Fatalf("%d of 40 arrived, but: %v", arrived, report)
		}
	})
}

func TestAFlowNeverContinuesIntoTheNextSocket(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.ReceiveBuffer = 32 << 10
		p.config.SendBuffer = 64 << 20 // more than may be in flight, so some must be left at the sender
		a, dst := p.sender(t), netip.AddrPortFrom(p.to, 4000)
		p.receiver(t) // keeps the node and its connection up
		must(t, sized(rds.MaxDatagram).send(a, dst, 0, 40))
		b := listen(t, p.config, dst)
		must(t, sized(rds.MaxDatagram).receive(b, a.LocalAddrPort(), 0, 1))
		must(t, b.Close())
		successor := listen(t, p.config, b.LocalAddrPort())

		report := wantReport(t, a.Flush(within(t, patience)))
		if report.InDoubt != 0 || report.NotDelivered < 20 || report.NotDelivered > 39 {
			t.Fatalf("a socket that closes in good order leaves nothing in doubt, but: %v", report)
		}
		exchange(t, a, successor)
	})
}

func TestAnIdleSenderReachesTheNextSocketWithNoReport(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, dst := p.sender(t), netip.AddrPortFrom(p.to, 4000)
		for range 10 {
			b := listen(t, p.config, dst)
			exchange(t, a, b)
			must(t, b.Close())
			eventually(t, "the sender has noticed", func() bool { return len(socket(a).Flows) == 0 })
		}
		must(t, a.Close())
	})
}

func TestCancelDropsOneDestination(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a := p.sender(t)
		cancelled, kept := netip.AddrPortFrom(p.to, 4000), netip.AddrPortFrom(p.to, 4001)
		must(t, errors.Join(sized(50).send(a, cancelled, 0, 5), sized(50).send(a, kept, 0, 5)))
		must(t, a.Cancel(cancelled))
		must(t, sized(50).send(a, cancelled, 5, 6))
		must(t, sized(50).receive(listen(t, p.config, cancelled), a.LocalAddrPort(), 5, 6))
		must(t, sized(50).receive(listen(t, p.config, kept), a.LocalAddrPort(), 0, 5))
		must(t, a.Close())
	})
}

func TestCancelledDatagramsNeverOvertakeLaterOnes(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.sender(t), p.receiver(t)
		buf := make([]byte, 1)
		for round := range 100 {
			for range 50 {
				_, err := a.WriteTo([]byte{byte(round)}, b.LocalAddr())
				must(t, err)
			}
			must(t, a.Cancel(b.LocalAddrPort()))
			_, err := a.WriteTo([]byte{byte(round + 1)}, b.LocalAddr())
			for must(t, err); buf[0] != byte(round+1); {
				if _, _, err := b.ReadFrom(buf); err != nil || int(buf[0]) < round {
					t.Fatalf("round %d: read %d, %v", round, buf[0], err)
				}
			}
		}
	})
}

func TestEveryFlushThatWaitedIsToldOfTheFailure(t *testing.T) {
	p := path{from: newHost(), to: newHost(), config: rds.Config{Timeout: time.Hour}}
	a, dst := p.sender(t), netip.AddrPortFrom(p.to, 4000)
	must(t, sized(1).send(a, dst, 0, 1))
	waiting, errs := make(chan struct{}), make(chan error)
	for range 2 {
		go func() { errs <- a.Flush(&announcingContext{Context: t.Context(), waiting: waiting}) }()
		<-waiting
	}
	must(t, a.Cancel(dst))
	for range 2 {
		if report := wantReport(t, <-errs); report.NotDelivered != 1 {
			t.Fatal(report)
		}
	}
}

func TestAWriteThatWasWaitingIsToldEvenIfAFlushIs(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.SendBuffer, p.config.Timeout = 1, 2*time.Second
		a, dst := p.sender(t), netip.AddrPortFrom(p.to, 4000)
		must(t, sized(1).send(a, dst, 0, 1))
		waiting, flushed := make(chan struct{}), make(chan error)
		go func() { flushed <- a.Flush(&announcingContext{Context: t.Context(), waiting: waiting}) }()
		<-waiting
		_, err := a.WriteToAddrPort(nil, dst)
		if ofWrite, ofFlush := wantReport(t, err), wantReport(t, <-flushed); ofWrite.Error() != ofFlush.Error() {
			t.Fatalf("the write got %v, and the flush %v", ofWrite, ofFlush)
		}
		must(t, a.Close())
	})
}

func TestCloseDoesNotWaitForWhatASocketSentToItself(t *testing.T) {
	c := listen(t, rds.Config{Timeout: time.Hour}, netip.AddrPortFrom(newHost(), 0))
	must(t, sized(1).send(c, c.LocalAddrPort(), 0, 1))
	must(t, c.Shutdown(within(t, patience)))
}

// An announcingContext says when somebody first waits on it.
type announcingContext struct {
	context.Context
	waiting chan<- struct{}
	once    sync.Once
}

func (c *announcingContext) Done() <-chan struct{} {
	c.once.Do(func() { c.waiting <- struct{}{} })
	return c.Context.Done()
}
