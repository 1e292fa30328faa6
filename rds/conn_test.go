package rds_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weft-rdma/weft/rds"
)

func TestEverySizeArrivesWithNobodyReading(t *testing.T) {
	sizes := []int{0, 1, 55, 56, 57, 1023, 1024, 1025, 32<<10 - 1, 32 << 10, 32<<10 + 1, 64 << 10, 300_001, rds.MaxDatagram - 1, rds.MaxDatagram}
	s := stream(func(i int) int { return sizes[i] })
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.sender(t), p.receiver(t)
		for i := range sizes {
			must(t, s.send(a, b.LocalAddrPort(), i, i+1))
			if i%2 == 0 {
				must(t, a.Flush(within(t, patience)))
			}
			must(t, s.receive(b, a.LocalAddrPort(), i, i+1))
		}
	})
}

func TestStreamsBothWaysAtOnce(t *testing.T) {
	const count = 20_000
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.sender(t), p.receiver(t)
		for _, ends := range [][2]*rds.Conn{{a, b}, {b, a}} {
			from, to := ends[0], ends[1]
			defer background(t, func() error { return stream(mixed).send(from, to.LocalAddrPort(), 0, count) })()
			defer background(t, func() error { return stream(mixed).receive(to, from.LocalAddrPort(), 0, count) })()
		}
	})
}

func TestTheLargestDatagramFitsTheSmallestBuffers(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.SendBuffer, p.config.ReceiveBuffer = 1, 1
		a, b := p.sender(t), p.receiver(t)
		s := stream(func(i int) int { return i % 2 * rds.MaxDatagram })
		defer background(t, func() error { return s.send(a, b.LocalAddrPort(), 0, 20) })()
		must(t, s.receive(b, a.LocalAddrPort(), 0, 20))
	})
}

func TestASocketReachesItselfAndIPv6(t *testing.T) {
	for _, address := range []string{"127.0.0.1:0", "localhost:0", " localhost:0\r\n", "[::1]:0", "[::ffff:127.0.0.1]:0"} {
		c, err := rds.Listen(address)
		must(t, err)
		exchange(t, c, c)
		must(t, c.Close())
	}
}

func TestShortBufferTruncatesOneDatagram(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.sender(t), p.receiver(t)
		for _, size := range []int{11, 100_000} {
			must(t, sized(size).send(a, b.LocalAddrPort(), 0, 2))
			buf := make([]byte, 10)
			n, from, err := b.ReadFrom(buf)
			wantError(t, err, rds.ErrTruncated)
			if n != 10 || from != a.LocalAddr() || !bytes.Equal(buf, sized(size).datagram(0, nil)[:10]) {
				t.Fatalf("got %d bytes, %x, from %v", n, buf, from)
			}
			must(t, sized(size).receive(b, a.LocalAddrPort(), 1, 2))
		}
	})
}

func TestBatchesKeepOrderPerDestination(t *testing.T) {
	const count = 5000
	onEachPath(t, func(t *testing.T, p path) {
		a, b, c := p.sender(t), p.receiver(t), p.receiver(t)
		var batch []rds.Message
		for i := 0; i < count; i += 5 {
			for _, to := range []*rds.Conn{b, c} {
				for j := i; j < i+5; j++ {
					batch = append(batch, rds.Message{Buf: stream(mixed).datagram(j, nil), Addr: to.LocalAddrPort()})
				}
			}
		}
		defer background(t, func() error {
			if n, err := a.WriteBatch(batch); n != len(batch) || batch[n-1].N != len(batch[n-1].Buf) {
				return fmt.Errorf("wrote %d of %d: %w", n, len(batch), err)
			}
			return nil
		})()
		defer background(t, func() error { return stream(mixed).receive(c, a.LocalAddrPort(), 0, count) })()
		room := make([]rds.Message, 7)
		for i := range room {
			room[i].Buf = make([]byte, rds.MaxDatagram)
		}
		for next := 0; next < count; {
			n, err := b.ReadBatch(room)
			must(t, err)
			for _, m := range room[:n] {
				if m.Addr != a.LocalAddrPort() || !bytes.Equal(m.Buf[:m.N], stream(mixed).datagram(next, nil)) {
					t.Fatalf("datagram %d: got %d wrong bytes from %v", next, m.N, m.Addr)
				}
				next++
			}
		}
	})
}

func TestBatchesStopAtTheFirstError(t *testing.T) {
	p := path{from: newHost(), to: newHost()}
	a, b := p.sender(t), p.receiver(t)
	to := b.LocalAddrPort()
	n, err := a.WriteBatch([]rds.Message{
		{Buf: []byte("a"), Addr: to}, {Buf: []byte("long"), Addr: to}, {Buf: []byte("c"), Addr: to},
		{Buf: noise, Addr: to}, {Buf: []byte("never"), Addr: to},
	})
	if wantError(t, err, syscall.EMSGSIZE); n != 3 {
		t.Fatalf("wrote %d, want 3", n)
	}
	must(t, a.Flush(within(t, patience)))
	room := []rds.Message{{Buf: make([]byte, 2)}, {Buf: make([]byte, 2)}, {Buf: make([]byte, 2)}}
	n, err = b.ReadBatch(room)
	if wantError(t, err, rds.ErrTruncated); n != 2 || string(room[1].Buf[:room[1].N]) != "lo" {
		t.Fatalf("read %d: %+v", n, room)
	}
	if n, err = b.ReadBatch(room); n != 1 || err != nil || string(room[0].Buf[:room[0].N]) != "c" {
		t.Fatalf("read %d: %+v, %v", n, room, err)
	}
}

func TestManyGoroutinesShareBothSockets(t *testing.T) {
	const writers, readers, each = 8, 4, 3000
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.sender(t), p.receiver(t)
		var seen sync.Map
		for w := range writers {
			defer background(t, func() error {
				return stream(func(i int) int { return max(8, mixed(i)) }).send(a, b.LocalAddrPort(), w*each, (w+1)*each)
			})()
		}
		for range readers {
			defer background(t, func() error {
				buf, last := make([]byte, rds.MaxDatagram), map[int]int{}
				for range writers * each / readers {
					n, _, err := b.ReadFromAddrPort(buf)
					if err != nil {
						return err
					}
					i := int(binary.LittleEndian.Uint64(buf))
					if _, twice := seen.LoadOrStore(i, true); twice || i < last[i/each] || !bytes.Equal(buf[:n], sized(n).datagram(i, nil)) {
						return fmt.Errorf("datagram %d is repeated, late or damaged", i)
					}
					last[i/each] = i
				}
				return nil
			})()
		}
	})
}

func TestManyPeersOnBothTransportsReachOneSocket(t *testing.T) {
	const peers, each = 40, 300
	hub := listen(t, rds.Config{ReceiveBuffer: 256 << 10}, netip.AddrPortFrom(newHost(), 0))
	for i := range peers {
		peer := path{from: newHost(), config: rds.Config{DisableSharedMemory: i%2 == 0}}.sender(t)
		defer background(t, func() error {
			return errors.Join(stream(mixed).send(peer, hub.LocalAddrPort(), 0, each), peer.Close())
		})()
	}
	next, buf := map[netip.AddrPort]int{}, make([]byte, rds.MaxDatagram)
	for range peers * each {
		n, from, err := hub.ReadFromAddrPort(buf)
		must(t, err)
		if !bytes.Equal(buf[:n], stream(mixed).datagram(next[from], nil)) {
			t.Fatalf("datagram %d from %v is wrong", next[from], from)
		}
		next[from]++
	}
}

func TestAQuietSenderIsHeardAmongBusyOnes(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		p.config.ReceiveBuffer = 64 << 10
		busy, hub := p.sender(t), p.receiver(t)
		quiet := listen(t, rds.Config{}, netip.AddrPortFrom(newHost(), 0))
		exchange(t, quiet, hub)
		go func() { _ = sized(64).send(busy, hub.LocalAddrPort(), 0, 1<<30) }() // until it is closed
		eventually(t, "the hub is congested", func() bool { return socket(hub).Congested })
		defer background(t, func() error { return sized(1).send(quiet, hub.LocalAddrPort(), 0, 1) })()
		for from := (netip.AddrPort{}); from != quiet.LocalAddrPort(); {
			var err error
			_, from, err = hub.ReadFromAddrPort(make([]byte, 64))
			must(t, err)
		}
	})
}

func TestDeadlinesEndWaitsAndCanBeLifted(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.sender(t), p.receiver(t)
		wantSilence(t, b)

		must(t, a.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
		written := 0
		var err error
		for ; err == nil; written++ {
			err = sized(100_000).send(a, b.LocalAddrPort(), written, written+1)
		}
		if timeout, ok := errors.AsType[net.Error](err); !ok || !timeout.Timeout() {
			t.Fatalf("got %v, want a timeout", err)
		}
		must(t, b.SetReadDeadline(time.Unix(1, 0)))
		_, _, err = b.ReadFrom(nil)
		wantError(t, err, os.ErrDeadlineExceeded)

		must(t, errors.Join(a.SetDeadline(time.Time{}), b.SetDeadline(time.Time{})))
		must(t, sized(100_000).receive(b, a.LocalAddrPort(), 0, written-1))
		exchange(t, a, b)
	})
}

func TestCloseEndsEveryWait(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.sender(t), p.receiver(t)
		congest(t, a, b)
		calls := []func() error{
			func() error { _, _, err := a.ReadFrom(nil); return err },
			func() error { _, err := a.ReadBatch(make([]rds.Message, 1)); return err },
			func() error { _, err := a.WriteTo(nil, b.LocalAddr()); return err },
			func() error {
				_, err := a.WaitCleared(context.Background(), ^rds.PortGroup(b.LocalAddrPort().Port()))
				return err
			},
			func() error { _, err := a.Ping(context.Background(), newHost()); return err },
		}
		errs := make(chan error)
		for _, call := range calls {
			go func() { errs <- call() }()
		}
		time.Sleep(20 * time.Millisecond) // most will be waiting by now; the rest must fail all the same
		abort(a)
		for range calls {
			wantError(t, <-errs, net.ErrClosed)
		}
		for _, call := range append(calls, a.Close, func() error { return a.Flush(context.Background()) }) {
			wantError(t, call(), net.ErrClosed)
		}
	})
}

func TestPing(t *testing.T) {
	onEachHostedPath(t, func(t *testing.T, p path) {
		a := p.sender(t)
		_, err := a.Ping(within(t, 50*time.Millisecond), p.to)
		wantError(t, err, context.DeadlineExceeded)

		answered := background(t, func() error { _, err := a.Ping(within(t, patience), p.to); return err })
		node, err := p.config.ListenNode(p.to.String())
		must(t, err)
		defer node.Close()
		answered()
		if rtt, err := a.Ping(within(t, patience), p.from); err != nil || rtt <= 0 {
			t.Fatalf("pinging its own address: %v, %v", rtt, err)
		}
	})
}

func TestBadAddressesAndSettingsSayWhatToChange(t *testing.T) {
	c := listen(t, rds.Config{}, netip.AddrPortFrom(newHost(), 0))
	bind := func(config rds.Config, address string) error { _, err := config.Listen(address); return err }
	write := func(to string, size int) error {
		_, err := c.WriteToAddrPort(noise[:size], netip.MustParseAddrPort(to))
		return err
	}
	_, nilAddr := c.WriteTo(nil, nil)
	_, zeroAddr := c.WriteToAddrPort(nil, netip.AddrPort{})
	_, emptyMask := c.WaitCleared(context.Background(), 0)
	for _, test := range []struct {
		err   error
		errno syscall.Errno
		hint  string
	}{
		{bind(rds.Config{}, ":4000"), syscall.EINVAL, "name one address"},
		{bind(rds.Config{}, "0.0.0.0:4000"), syscall.EINVAL, "name one address"},
		{bind(rds.Config{}, "127.0.0.1"), syscall.EINVAL, "HOST:PORT"},
		{bind(rds.Config{}, "127.0.0.1:65536"), syscall.EINVAL, "0 to 65535"},
		{bind(rds.Config{}, "127.0.0.1:1"), syscall.EINVAL, "reserves port 1"},
		{bind(rds.Config{}, "[fe80::1%lo]:4000"), syscall.EINVAL, "link-local"},
		{bind(rds.Config{}, "203.0.113.77:4000"), syscall.EADDRNOTAVAIL, "not an address of this host"},
		{bind(rds.Config{}, c.LocalAddr().String()), syscall.EADDRINUSE, "rds-info"},
		{bind(rds.Config{SendBuffer: -1}, "127.0.0.1:0"), syscall.EINVAL, "SendBuffer"},
		{bind(rds.Config{ReceiveBuffer: 2 << 30}, "127.0.0.1:0"), syscall.EINVAL, "ReceiveBuffer"},
		{bind(rds.Config{Timeout: 30}, "127.0.0.1:0"), syscall.EINVAL, "Timeout is 30ns"},
		{write("127.0.0.1:4000", rds.MaxDatagram+1), syscall.EMSGSIZE, "split it"},
		{write("127.0.0.1:0", 1), syscall.EINVAL, "use Ping"},
		{write("224.0.0.1:4000", 1), syscall.EINVAL, "multicast"},
		{write("[::1]:4000", 1), syscall.EAFNOSUPPORT, "IP version"},
		{write("203.0.113.77:4000", 1), syscall.ENETUNREACH, "cannot reach other hosts"},
		{nilAddr, syscall.EINVAL, "ResolveAddr"},
		{zeroAddr, syscall.EINVAL, "missing"},
		{emptyMask, syscall.EINVAL, "AllPortGroups"},
	} {
		if !errors.Is(test.err, test.errno) || !strings.Contains(test.err.Error(), test.hint) {
			t.Errorf("got %v, want %v mentioning %q", test.err, test.errno, test.hint)
		}
	}
}

func TestEnvironmentChoosesTheTransport(t *testing.T) {
	for value, want := range map[string]string{"": "shm", "on": "shm", "off": "tcp", "OFF\r": "tcp", "0": "tcp"} {
		t.Setenv("WEFT_SHM", value)
		p := path{from: newHost(), to: newHost()}
		a := p.sender(t)
		exchange(t, a, p.receiver(t))
		if got := socket(a).Flows[0].Transport; got != want {
			t.Errorf("WEFT_SHM=%q chose %s, want %s", value, got, want)
		}
	}
	t.Setenv("WEFT_SHM", "of")
	if _, err := rds.Listen("127.0.0.1:0"); err == nil || !strings.Contains(err.Error(), "on or off") {
		t.Errorf("a misspelt WEFT_SHM gave %v", err)
	}
}

func TestNoAllocationPerDatagram(t *testing.T) {
	for _, tcp := range []bool{false, true} {
		p := path{newHost(), newHost(), rds.Config{DisableSharedMemory: tcp}}
		a, b := p.sender(t), p.receiver(t)
		to, buf := b.LocalAddr(), make([]byte, 100_000)
		for _, size := range []int{64, len(buf)} {
			// The average is rounded down, which forgives timers and the odd new buffer.
			allocations := testing.AllocsPerRun(2000, func() {
				_, writeErr := a.WriteTo(buf[:size], to)
				if _, _, err := b.ReadFrom(buf); err != nil || writeErr != nil {
					t.Fatal(err, writeErr)
				}
			})
			if allocations != 0 {
				t.Errorf("tcp=%v, %d bytes: %v allocations per datagram", tcp, size, allocations)
			}
		}
	}
}
