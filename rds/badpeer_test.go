package rds_test

import (
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/sock"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds"
)

func header(h wire.Header) []byte {
	b := make([]byte, wire.HeaderLen)
	h.Put(b)
	return b
}

func frame(f wire.Frame) []byte {
	b := make([]byte, wire.FrameLen)
	f.Put(b)
	return b
}

func greeting(ack uint64) []byte {
	return append(header(wire.Header{Ack: ack, Len: wire.CongestionMapLen, Flags: wire.FlagCongestionMap}), make([]byte, wire.CongestionMapLen)...)
}

// dialNode connects to a node as a peer with a lower address would.
func dialNode(t *testing.T, node netip.Addr) net.Conn {
	from := netip.AddrFrom4([4]byte{127, 0, byte(1 + rand.IntN(255)), byte(1 + rand.IntN(254))})
	c, err := net.DialTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(from, 0)), net.TCPAddrFromAddrPort(netip.AddrPortFrom(node, rds.NodePort)))
	must(t, err)
	must(t, c.SetDeadline(time.Now().Add(patience)))
	t.Cleanup(func() { c.Close() })
	return c
}

func wantHangUp(t *testing.T, c net.Conn) {
	t.Helper()
	if _, err := io.Copy(io.Discard, c); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatal("the bad peer kept its connection")
	}
}

func TestAMalformedOrStalledPeerLosesOnlyItsOwnConnection(t *testing.T) {
	weft := greeting(wire.WeftGreeting)
	for name, says := range map[string][]byte{
		"another protocol":     []byte("GET / HTTP/1.1\r\nHost: example.com\r\nAccept: */*\r\n\r\n"),
		"oversized for Linux":  append(greeting(0), header(wire.Header{Sequence: 1, Len: rds.MaxDatagram + 1, SrcPort: 7, DstPort: 4000})...),
		"oversized for Weft":   slices.Concat(weft, frame(wire.Frame{Kind: wire.Data, Arg: rds.MaxDatagram + 1})),
		"an unknown frame":     slices.Concat(weft, frame(wire.Frame{Kind: 99})),
		"stalled in the start": weft[:10],
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := path{newHost(), newHost(), rds.Config{DisableSharedMemory: true}}
			a, b := p.sender(t), listen(t, p.config, netip.AddrPortFrom(p.to, 4000))
			exchange(t, a, b)
			bad := dialNode(t, p.to)
			_, err := bad.Write(says)
			must(t, err)
			exchange(t, a, b)
			wantHangUp(t, bad)
			exchange(t, a, b)
			if good := connection(p.to, p.from); good.Connects != 1 {
				t.Errorf("the good peer's connection suffered: %+v", good)
			}
		})
	}
}

func TestAHeaderWithNoPayloadDoesNotKeepAReaderSpinning(t *testing.T) {
	echo := startChild(t, "echo", netip.AddrPortFrom(newHost(), 4000), rds.Config{})
	bad := dialNode(t, echo.addr.Addr())
	flow := wire.Frame{Kind: wire.Open, SrcPort: 7, DstPort: 4000}
	says := append(greeting(wire.WeftGreeting), frame(flow)...)
	flow.Kind = wire.Data
	says = append(says, frame(flow)...)
	flow.Seq, flow.Arg = 1, 32<<10
	_, err := bad.Write(append(says, frame(flow)...))
	must(t, err)
	before := cpuTime(t, echo.Process.Pid)
	time.Sleep(500 * time.Millisecond)
	if used := cpuTime(t, echo.Process.Pid) - before; used > 200*time.Millisecond {
		t.Errorf("waiting took %v of CPU time", used)
	}
}

func TestAPeerThatIgnoresCongestionLosesOnlyItsOwnConnection(t *testing.T) {
	const size = 256 << 10
	for name, dialect := range map[string]struct {
		start []byte
		head  func(i int) []byte
		bound int
	}{
		"weft": {
			append(greeting(wire.WeftGreeting), frame(wire.Frame{Kind: wire.Open, SrcPort: 7, DstPort: 4000})...),
			func(i int) []byte {
				return frame(wire.Frame{Kind: wire.Data, Arg: size, SrcPort: 7, DstPort: 4000, Seq: uint32(i)})
			},
			13 << 20,
		},
		"linux": {
			greeting(0),
			func(i int) []byte {
				return header(wire.Header{Sequence: uint64(i + 1), Len: size, SrcPort: 7, DstPort: 4000})
			},
			80 << 20, // its allowance, and what the kernel had acknowledged
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := path{newHost(), newHost(), rds.Config{DisableSharedMemory: true}}
			flooded := listen(t, p.config, netip.AddrPortFrom(p.to, 4000))
			bad := dialNode(t, p.to)
			_, err := bad.Write(dialect.start)
			for i := 0; err == nil && i < 2000; i++ {
				_, err = bad.Write(append(dialect.head(i), noise[:size]...))
			}
			wantHangUp(t, bad)
			if queued := socket(flooded).QueuedBytes; queued < 4<<20 || queued > dialect.bound {
				t.Errorf("the port holds %d bytes", queued)
			}
			exchange(t, p.sender(t), p.receiver(t))
		})
	}
}

// fakeLocalSender binds a port, says that it is called claim, and returns what the receiver answers.
func fakeLocalSender(t *testing.T, bound, claim, to netip.AddrPort) (*net.UnixConn, []byte, error) {
	l, err := shm.Listen("rds/" + bound.String())
	must(t, err)
	t.Cleanup(func() { l.Close() })
	c, err := shm.Dial("rds/" + to.String())
	must(t, err)
	t.Cleanup(func() { c.Close() })
	must(t, c.SetDeadline(time.Now().Add(patience)))
	_, err = c.Write([]byte("rds1 " + claim.String()))
	must(t, err)
	mem, err := shm.Receive(c, ring.ControlSize+ring.MaxSize)
	if err == nil {
		t.Cleanup(func() { shm.Unmap(mem) })
	}
	return c, mem, err
}

func TestALocalSenderCannotTakeAnotherName(t *testing.T) {
	b, host := listen(t, rds.Config{}, netip.AddrPortFrom(newHost(), 0)), newHost()
	victim := startChild(t, "deaf", netip.AddrPortFrom(host, 4000), rds.Config{})
	foreign := netip.MustParseAddrPort("203.0.113.77:" + strings.Split(b.LocalAddr().String(), ":")[1])
	for _, names := range [][2]netip.AddrPort{{netip.AddrPortFrom(host, 4001), victim.addr}, {foreign, foreign}} {
		_, _, err := fakeLocalSender(t, names[0], names[1], b.LocalAddrPort())
		if _, refused := errors.AsType[*shm.RefusedError](err); !refused {
			t.Errorf("claiming %v: %v", names[1], err)
		}
	}
}

func TestAScribblingSenderLosesOnlyItsOwnRing(t *testing.T) {
	p := path{from: newHost(), to: newHost()}
	a, b := p.sender(t), p.receiver(t)
	for i, scribble := range []func(*ring.Writer){
		func(w *ring.Writer) { w.Put(noise) },                               // too long
		func(w *ring.Writer) { w.Put(noise[:100_000]); w.Put(noise[:100]) }, // a piece of another datagram
	} {
		name := netip.AddrPortFrom(p.from, uint16(100+i))
		c, mem, err := fakeLocalSender(t, name, name, b.LocalAddrPort())
		must(t, err)
		copy(mem[:ring.ControlSize], noise)
		w, err := ring.NewWriter(mem)
		must(t, err)
		scribble(&w)
		shm.NewDoorbell(c).Ring()
		wantSilence(t, b)
		wantHangUp(t, c)
		exchange(t, a, b)
	}
}

func TestASenderThatStopsInMidDatagramWedgesNothing(t *testing.T) {
	p := path{from: newHost(), to: newHost()}
	a, b, name := p.sender(t), p.receiver(t), netip.AddrPortFrom(p.from, 100)
	c, mem, err := fakeLocalSender(t, name, name, b.LocalAddrPort())
	must(t, err)
	w, err := ring.NewWriter(mem)
	must(t, err)
	rest := sized(40_000).datagram(0, nil)
	n, _ := w.Put(rest)
	shm.NewDoorbell(c).Ring()
	for range 100 {
		exchange(t, a, b)
	}
	w.Put(rest[n:])
	c.Close()
	must(t, sized(40_000).receive(b, name, 0, 1))
}

// fakeLocalReceiver hands the first sender to addr whatever offer does.
func fakeLocalReceiver(t *testing.T, addr netip.AddrPort, offer func(*net.UnixConn)) {
	l, err := shm.Listen("rds/" + addr.String())
	must(t, err)
	t.Cleanup(func() { l.Close() })
	go sock.Serve(l.AcceptUnix, func(c *net.UnixConn) {
		defer c.Close()
		if _, err := c.Read(make([]byte, 128)); err == nil {
			offer(c)
		}
	})
}

// Mapping a file that can shrink would let the peer kill us with SIGBUS.
func TestASenderRefusesMemoryThatIsNotSealed(t *testing.T) {
	dst := netip.AddrPortFrom(newHost(), 4000)
	fd, err := unix.MemfdCreate("unsealed", unix.MFD_CLOEXEC)
	must(t, errors.Join(err, unix.Ftruncate(fd, ring.ControlSize+ring.MinSize)))
	defer unix.Close(fd)
	fakeLocalReceiver(t, dst, func(c *net.UnixConn) { _, _, _ = c.WriteMsgUnix([]byte{0}, unix.UnixRights(fd), nil) })
	a := listen(t, rds.Config{Timeout: 50 * time.Millisecond}, netip.AddrPortFrom(newHost(), 0))
	must(t, sized(1).send(a, dst, 0, 1))
	if err := a.Close(); wantReport(t, err).NotDelivered != 1 || !strings.Contains(err.Error(), "sealed") {
		t.Fatal(err)
	}
}

func TestAScribblingReceiverHarmsOnlyItsOwnFlow(t *testing.T) {
	p := path{from: newHost(), to: newHost()}
	a, b, dst := p.sender(t), p.receiver(t), netip.AddrPortFrom(p.to, 4000)
	fakeLocalReceiver(t, dst, func(c *net.UnixConn) {
		segment, err := shm.NewSegment(ring.ControlSize + ring.MinSize)
		if err != nil || segment.Offer(c) != nil {
			return
		}
		defer shm.Unmap(segment.Mem)
		for i := range 2000 {
			binary.LittleEndian.PutUint64(segment.Mem[rand.IntN(64)*8:], rand.Uint64()&^(2<<32)) // never "closed"
			copy(segment.Mem[ring.ControlSize:], noise[i:])
			shm.NewDoorbell(c).Ring()
		}
	})
	for i := range 2000 {
		_, _ = a.TryWrite(stream(mixed).datagram(i, nil), dst) // any outcome will do but a crash or a hang
		exchange(t, a, b)
	}
	must(t, errors.Join(a.Cancel(dst), a.Close()))
}
