package rds_test

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/weft-rdma/weft/rds"
)

const congestSize = 16 << 10

// congest writes to a socket that is not reading until its port refuses, and returns how many it took.
func congest(t *testing.T, from, to *rds.Conn) (accepted int) {
	t.Helper()
	for {
		switch _, err := from.TryWrite(sized(congestSize).datagram(accepted, nil), to.LocalAddrPort()); {
		case err == nil:
			accepted++
		case errors.Is(err, syscall.EAGAIN):
			time.Sleep(time.Millisecond)
		default:
			wantError(t, err, syscall.ENOBUFS)
			return accepted
		}
	}
}

// Memory and wire bytes stay bounded, other ports flow, and the sender resumes.
func TestAPausedReaderHoldsUpOnlyItsOwnPort(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.Timeout = time.Second
		a, paused, other := p.sender(t), p.receiver(t), p.receiver(t)
		accepted := congest(t, a, paused)
		if bytes := accepted * congestSize; bytes < 4<<20-64<<10 || bytes > 14<<20 {
			t.Fatalf("the port took %d bytes, want from its receive buffer to that plus what may be in flight", bytes)
		}
		blocked := background(t, func() error { return sized(congestSize).send(a, paused.LocalAddrPort(), accepted, accepted+500) })

		defer background(t, func() error { return stream(mixed).send(a, other.LocalAddrPort(), 0, 2000) })()
		must(t, stream(mixed).receive(other, a.LocalAddrPort(), 0, 2000))

		time.Sleep(p.config.Timeout * 3 / 2) // a reader that is alive has no time limit
		if sent := connection(p.from, p.to).Sent; sent > uint64(accepted+2000) {
			t.Errorf("%d datagrams went over the wire, but only %d were accepted", sent, accepted+2000)
		}
		if queued := socket(paused).QueuedBytes; queued > accepted*(congestSize+64) {
			t.Errorf("the receiver holds %d bytes of %d datagrams", queued, accepted)
		}
		must(t, sized(congestSize).receive(paused, a.LocalAddrPort(), 0, accepted+500))
		blocked()
		must(t, a.Flush(within(t, patience)))
	})
}

func TestCongestionReachesEverySenderOfThePort(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.ReceiveBuffer = 64 << 10
		a, second, b := p.sender(t), p.sender(t), p.receiver(t)
		exchange(t, second, b)
		congest(t, a, b)
		eventually(t, "the second sender is refused", func() bool {
			_, err := second.TryWrite(nil, b.LocalAddrPort())
			return errors.Is(err, syscall.ENOBUFS)
		})
	})
}

func TestEmptyDatagramsCongestToo(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.ReceiveBuffer, p.config.SendBuffer = 4<<10, 4<<10
		a, b := p.sender(t), p.receiver(t)
		var err error
		for err == nil || errors.Is(err, syscall.EAGAIN) {
			_, err = a.TryWrite(nil, b.LocalAddrPort())
		}
		wantError(t, err, syscall.ENOBUFS)
	})
}

func TestReceiveQueueIsBoundedWhateverTheNumberOfSenders(t *testing.T) {
	const senders, each = 30, 4
	onEachPath(t, func(t *testing.T, p path) {
		b := p.receiver(t)
		for range senders {
			a := p.sender(t)
			defer background(t, func() error {
				return errors.Join(sized(rds.MaxDatagram).send(a, b.LocalAddrPort(), 0, each), a.Close())
			})()
		}
		eventually(t, "the port is congested", func() bool { return socket(b).Congested })
		next, buf := map[netip.AddrPort]byte{}, make([]byte, rds.MaxDatagram)
		for range senders * each {
			if queued := socket(b).QueuedBytes; queued > 14<<20 {
				t.Fatalf("the receiver holds %d bytes", queued)
			}
			_, from, err := b.ReadFromAddrPort(buf)
			if must(t, err); buf[0] != next[from] {
				t.Fatalf("got datagram %d from %v, want %d", buf[0], from, next[from])
			}
			next[from]++
		}
	})
}

func TestTheMonitorNamesTheGroupOfEveryPort(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.ReceiveBuffer, p.config.SendBuffer = 32<<10, 32<<10
		a := p.sender(t)
		for port := uint16(4096); port < 4096+64; port++ {
			b := listen(t, p.config, netip.AddrPortFrom(p.to, port))
			accepted := congest(t, a, b)
			must(t, sized(congestSize).receive(b, a.LocalAddrPort(), 0, accepted))
			cleared, err := a.WaitCleared(within(t, patience), rds.AllPortGroups)
			if must(t, err); cleared != 1<<(port-4096) {
				t.Fatalf("port %d cleared, and the mask is %#x", port, cleared)
			}
		}
	})
}

func TestTheMonitorKeepsWhatItsMaskLeavesOut(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.ReceiveBuffer = 32 << 10
		a := p.sender(t)
		drained, stuck := listen(t, p.config, netip.AddrPortFrom(p.to, 70)), listen(t, p.config, netip.AddrPortFrom(p.to, 71))
		accepted := congest(t, a, drained)
		congest(t, a, stuck)
		must(t, sized(congestSize).receive(drained, a.LocalAddrPort(), 0, accepted))
		_, err := a.WaitCleared(within(t, 100*time.Millisecond), rds.PortGroup(71))
		wantError(t, err, context.DeadlineExceeded)
		if cleared, err := a.WaitCleared(within(t, patience), rds.AllPortGroups); cleared != 1<<6 {
			t.Fatalf("got mask %#x, %v", cleared, err)
		}

		must(t, stuck.Close()) // its senders must not wait for ever
		if cleared, err := a.WaitCleared(within(t, patience), rds.PortGroup(71)); cleared != 1<<7 {
			t.Fatalf("got mask %#x, %v", cleared, err)
		}
	})
}

func TestAFullSendBufferIsEAGAIN(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.SendBuffer = 1000
		a, nobody := p.sender(t), netip.AddrPortFrom(p.to, 4000)
		for range 2 { // the last one admitted may overshoot
			_, err := a.TryWrite(noise[:900], nobody)
			must(t, err)
		}
		_, err := a.TryWrite(nil, nobody)
		wantError(t, err, syscall.EAGAIN)
		exchange(t, a, p.receiver(t))
	})
}

func TestTwoSocketsThatCongestEachOtherCanClose(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.ReceiveBuffer = 32 << 10
		a, b := p.sender(t), p.receiver(t)
		congest(t, a, b)
		congest(t, b, a)
		for _, c := range []*rds.Conn{a, b} {
			defer background(t, func() error {
				if err := c.Shutdown(within(t, patience)); errors.Is(err, context.DeadlineExceeded) {
					return err
				}
				return nil
			})()
		}
	})
}
