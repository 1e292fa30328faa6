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

// lowHost returns an address below those of newHost, so that it is the one to dial.
func lowHost() netip.Addr {
	return netip.AddrFrom4([4]byte{127, 0, byte(100 + rand.IntN(156)), byte(1 + rand.IntN(254))})
}

// dialNode connects to a node as a peer with a lower address would.
func dialNode(t *testing.T, node netip.Addr) net.Conn { return dialNodeFrom(t, lowHost(), node) }

func dialNodeFrom(t *testing.T, from, node netip.Addr) net.Conn {
	c, err := net.DialTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(from, 0)), net.TCPAddrFromAddrPort(netip.AddrPortFrom(node, rds.NodePort)))
	must(t, err)
	must(t, c.SetDeadline(time.Now().Add(patience)))
	t.Cleanup(func() { c.Close() })
	return c
}

// introduce plays Weft's handshake, going on whatever the node answers, and returns that.
func introduce(t *testing.T, c net.Conn, hello wire.Hello) wire.Rebuff {
	t.Helper()
	hello.Incarnation, hello.Connection = 1, rand.Uint64()|1
	say(t, c, greeting(wire.WeftGreeting), hello.Bytes())
	answer := make([]byte, wire.HeaderLen+wire.CongestionMapLen+wire.HelloLen)
	_, err := io.ReadFull(c, answer)
	must(t, err)
	hello, err = wire.ParseHello(answer[len(answer)-wire.HelloLen:])
	must(t, err)
	say(t, c, []byte{wire.Commit})
	return hello.Rebuff
}

// dialAsWeft returns a connection on which frames come next.
func dialAsWeft(t *testing.T, node netip.Addr) net.Conn {
	t.Helper()
	c := dialNode(t, node)
	if rebuff := introduce(t, c, wire.Hello{From: sock.AddrPort(c.LocalAddr()).Addr(), To: node}); rebuff != wire.Welcome {
		t.Fatalf("the node answered %v", rebuff)
	}
	return c
}

func say(t *testing.T, c net.Conn, parts ...[]byte) {
	t.Helper()
	_, err := c.Write(slices.Concat(parts...))
	must(t, err)
}

// firstDatagram returns the frames that open a flow and send one datagram on it.
func firstDatagram(src, dst uint16, payload []byte) []byte {
	return slices.Concat(
		frame(wire.Frame{Kind: wire.Open, SrcPort: src, DstPort: dst}),
		frame(wire.Frame{Kind: wire.Data, SrcPort: src, DstPort: dst, Arg: len(payload)}), payload)
}

func wantHangUp(t *testing.T, c net.Conn) {
	t.Helper()
	if _, err := io.Copy(io.Discard, c); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatal("the bad peer kept its connection")
	}
}

func TestAMalformedOrStalledPeerLosesOnlyItsOwnConnection(t *testing.T) {
	weft := greeting(wire.WeftGreeting)
	for name, peer := range map[string]struct {
		dial func(*testing.T, netip.Addr) net.Conn
		says []byte
	}{
		"another protocol":     {dialNode, []byte("GET / HTTP/1.1\r\nHost: example.com\r\nAccept: */*\r\n\r\n")},
		"another version":      {dialNode, greeting(wire.WeftGreeting + 1)},
		"oversized for Linux":  {dialNode, append(greeting(0), header(wire.Header{Sequence: 1, Len: rds.MaxDatagram + 1, SrcPort: 7, DstPort: 4000})...)},
		"noise for a hello":    {dialNode, slices.Concat(weft, noise[:wire.HelloLen])},
		"oversized for Weft":   {dialAsWeft, frame(wire.Frame{Kind: wire.Data, Arg: rds.MaxDatagram + 1})},
		"an oversized step":    {dialAsWeft, frame(wire.Frame{Kind: wire.Step, Arg: rds.MaxDatagram + wire.StepLen + 1})},
		"an unknown frame":     {dialAsWeft, frame(wire.Frame{Kind: 99})},
		"stalled in the start": {dialNode, weft[:10]},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := path{newHost(), newHost(), rds.Config{DisableSharedMemory: true}}
			a, b := p.sender(t), listen(t, p.config, netip.AddrPortFrom(p.to, 4000))
			exchange(t, a, b)
			bad := peer.dial(t, p.to)
			say(t, bad, peer.says)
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
	say(t, dialAsWeft(t, echo.addr.Addr()), firstDatagram(7, 4000, nil), frame(wire.Frame{Kind: wire.Data, SrcPort: 7, DstPort: 4000, Seq: 1, Arg: 32 << 10}))
	before := cpuTime(t, echo.Process.Pid)
	time.Sleep(500 * time.Millisecond)
	if used := cpuTime(t, echo.Process.Pid) - before; used > 200*time.Millisecond {
		t.Errorf("waiting took %v of CPU time", used)
	}
}

func TestAPeerThatIgnoresCongestionLosesOnlyItsOwnConnection(t *testing.T) {
	const size = 256 << 10
	for name, dialect := range map[string]struct {
		dial  func(*testing.T, netip.Addr) net.Conn
		start []byte
		head  func(i int) []byte
		bound int
	}{
		"weft": {
			dialAsWeft, frame(wire.Frame{Kind: wire.Open, SrcPort: 7, DstPort: 4000}),
			func(i int) []byte {
				return frame(wire.Frame{Kind: wire.Data, Arg: size, SrcPort: 7, DstPort: 4000, Seq: uint32(i)})
			},
			13 << 20,
		},
		"linux": {
			dialNode, greeting(0),
			func(i int) []byte {
				return header(wire.Header{Sequence: uint64(i + 1), Len: size, SrcPort: 7, DstPort: 4000})
			},
			80 << 20, // its allowance, and what the kernel had acknowledged
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := path{newHost(), newHost(), rds.Config{DisableSharedMemory: true}}
			flooded := listen(t, p.config, netip.AddrPortFrom(p.to, 4000))
			bad := dialect.dial(t, p.to)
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

func TestAPeerCannotSpeakForANodeFromAPathThatItHasNotNamed(t *testing.T) {
	p := path{lowHost(), newHost(), overTCP}
	a, b := p.sender(t), p.receiver(t)
	exchange(t, a, b)
	stranger := lowHost()
	for what, test := range map[string]struct {
		hello wire.Hello
		want  wire.Rebuff
	}{
		"a connected node":              {wire.Hello{From: p.from, To: p.to}, wire.UnknownPath},
		"that, naming the path itself":  {wire.Hello{From: p.from, To: p.to, Paths: []netip.Addr{stranger}}, wire.UnknownPath},
		"a node that has never been up": {wire.Hello{From: lowHost(), To: p.to}, wire.UnknownPath},
		"the node itself":               {wire.Hello{From: p.to, To: p.to}, wire.WrongNode},
		"a caller of another node":      {wire.Hello{From: stranger, To: newHost()}, wire.WrongNode},
	} {
		bad := dialNodeFrom(t, stranger, p.to)
		if got := introduce(t, bad, test.hello); got != test.want {
			t.Errorf("%s: the node answered %v, want %v", what, got, test.want)
		}
		_, _ = bad.Write(firstDatagram(7, b.LocalAddrPort().Port(), []byte("forged"))) // it may have been reset already
		wantHangUp(t, bad)
		exchange(t, a, b)
	}
	if good := connection(p.to, p.from); good.Connects != 1 {
		t.Errorf("the good peer's connection suffered: %+v", good)
	}
}

func TestANamedPathSpeaksOnlyForTheNodeThatNamedIt(t *testing.T) {
	p := path{lowHost(), newHost(), overTCP}
	a, b, node, further := p.sender(t), p.receiver(t), lowHost(), lowHost()
	introduce(t, dialNodeFrom(t, node, p.to), wire.Hello{From: node, To: p.to, Paths: []netip.Addr{further, p.from}})
	exchange(t, a, b) // though another node has called this address its own

	if got := introduce(t, dialNodeFrom(t, further, p.to), wire.Hello{From: p.from, To: p.to}); got != wire.UnknownPath {
		t.Errorf("the node answered %v", got)
	}
	second := dialNodeFrom(t, further, p.to)
	introduce(t, second, wire.Hello{From: node, To: p.to, Paths: []netip.Addr{further}})
	say(t, second, firstDatagram(7, b.LocalAddrPort().Port(), sized(8).datagram(0, nil)))
	must(t, sized(8).receive(b, netip.AddrPortFrom(node, 7), 0, 1))
}

func TestNamingLinuxsAddressAsAPathDoesNotSilenceItsKnocks(t *testing.T) {
	node, linux := orderedHosts()
	listen(t, overTCP, anyPort(node))
	port, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(linux, rds.NodePort)))
	must(t, err)
	defer port.Close()
	namer := lowHost()
	if got := introduce(t, dialNodeFrom(t, namer, node), wire.Hello{From: namer, To: node, Paths: []netip.Addr{linux}}); got != wire.Welcome {
		t.Fatalf("the node answered %v", got)
	}
	must(t, errors.Join(dialNodeFrom(t, linux, node).Close(), port.SetDeadline(time.Now().Add(patience))))
	callBack, err := port.Accept()
	must(t, err)
	must(t, callBack.Close())
}

// The ring of answers to RDMA comes last in the memory of a local flow.
const answerRing = ring.ControlSize + ring.MaxSize

// holdPort binds a port as a socket does, with nobody behind it.
func holdPort(t *testing.T, addr netip.AddrPort) *net.UnixListener {
	l, err := shm.Listen("rds/" + addr.String())
	must(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

// callSocket connects to a socket of this host, and says hello.
func callSocket(t *testing.T, to netip.AddrPort, hello string) *net.UnixConn {
	c, err := shm.Dial("rds/" + to.String())
	must(t, err)
	t.Cleanup(func() { c.Close() })
	must(t, c.SetDeadline(time.Now().Add(patience)))
	say(t, c, []byte(hello))
	return c
}

// fakeLocalSender binds a port, says that it is called claim, and returns the ring that it is given.
func fakeLocalSender(t *testing.T, bound, claim, to netip.AddrPort) (*net.UnixConn, []byte, error) {
	holdPort(t, bound)
	c := callSocket(t, to, "rds2 "+claim.String())
	mem, err := shm.Receive(c, 2*answerRing)
	if err != nil {
		return nil, nil, err
	}
	t.Cleanup(func() { shm.Unmap(mem) })
	return c, mem[:len(mem)-answerRing], nil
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
		_, files, _ := shm.ReceiveFiles(callSocket(t, b.LocalAddrPort(), "map2 "+names[1].String()))
		if files.Close(); len(files) > 0 {
			t.Errorf("claiming %v gave the means to copy directly", names[1])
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
	go sock.Serve(holdPort(t, addr).AcceptUnix, func(c *net.UnixConn) {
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
	must(t, errors.Join(err, unix.Ftruncate(fd, ring.ControlSize+ring.MinSize+answerRing)))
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
		segment, err := shm.NewSegment(ring.ControlSize + ring.MinSize + answerRing)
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
		_ = a.RDMA(&rds.Transfer{Op: rds.OpRead, Cookie: 1, Local: [][]byte{make([]byte, 100)}, DontWait: true, Notify: rds.NotifyFailures}, nil, dst)
		exchange(t, a, b)
	}
	must(t, a.Cancel(dst))
	for a.PollCompletions(make([]rds.Completion, 100)) > 0 {
		continue
	}
	must(t, a.Close())
}
