package rds_test

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/sock"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds"
)

// step returns a transfer of one step, with so many bytes of payload, whatever its header says.
func step(h wire.StepHeader, cookie rds.Cookie, payload int) []byte {
	b := slices.Concat(make([]byte, wire.StepLen), noise[:payload])
	h.Cookie, h.Flags = cookie, wire.StepFirst|wire.StepLast
	h.Put(b)
	return b
}

var malformedSteps = map[string]func(rds.Cookie) []byte{
	"half a header":          func(c rds.Cookie) []byte { return step(wire.StepHeader{Op: wire.OpRead}, c, 0)[:16] },
	"no operation":           func(c rds.Cookie) []byte { return step(wire.StepHeader{}, c, 0) },
	"an unknown operation":   func(c rds.Cookie) []byte { return step(wire.StepHeader{Op: 99}, c, 0) },
	"more than it announces": func(c rds.Cookie) []byte { return step(wire.StepHeader{Op: wire.OpWrite, Len: 8, Rest: 8}, c, 100) },
	"less than it announces": func(c rds.Cookie) []byte { return step(wire.StepHeader{Op: wire.OpWrite, Len: 8, Rest: 8}, c, 7) },
	"more than its transfer": func(c rds.Cookie) []byte { return step(wire.StepHeader{Op: wire.OpWrite, Len: 100, Rest: 8}, c, 100) },
	"a Read with a payload":  func(c rds.Cookie) []byte { return step(wire.StepHeader{Op: wire.OpRead, Len: 8, Rest: 8}, c, 100) },
	"an endless Read": func(c rds.Cookie) []byte {
		return step(wire.StepHeader{Op: wire.OpRead, Len: 1<<32 - 1, Rest: 1<<32 - 1}, c, 0)
	},
	"an atomic on half a word": func(c rds.Cookie) []byte {
		return step(wire.StepHeader{Op: wire.OpFetchAdd, Len: 4, Rest: 4}, c, wire.OperandsLen)
	},
	"an atomic with no operands": func(c rds.Cookie) []byte { return step(wire.StepHeader{Op: wire.OpFetchAdd, Len: 8, Rest: 8}, c, 0) },
}

// A handPlayedFlow is a sender that a socket has accepted, and that sends whatever steps it likes.
type handPlayedFlow struct {
	net.Conn
	addr netip.AddrPort
	put  func(step []byte)
}

func handPlayTCP(t *testing.T, to netip.AddrPort) handPlayedFlow {
	c, next := dialAsWeft(t, to.Addr()), wire.Frame{Kind: wire.Open, SrcPort: 7, DstPort: to.Port()}
	say(t, c, frame(next))
	awaitFrame(t, c, wire.Ack)
	return handPlayedFlow{c, netip.AddrPortFrom(sock.AddrPort(c.LocalAddr()).Addr(), 7), func(step []byte) {
		next.Kind, next.Arg = wire.Step, len(step)
		say(t, c, frame(next), step)
		next.Seq++
	}}
}

func handPlayRing(t *testing.T, to netip.AddrPort) handPlayedFlow {
	addr := netip.AddrPortFrom(newHost(), 7)
	c, mem, err := fakeLocalSender(t, addr, addr, to)
	must(t, err)
	w, err := ring.NewWriter(mem)
	must(t, err)
	return handPlayedFlow{c, addr, func(step []byte) {
		w.PutMarked(step, nil)
		w.Ask(ring.WantDrain)
		shm.NewDoorbell(c).Ring()
	}}
}

// onEachHandPlayedFlow gives a test such a sender and its cookie for mem. Then it checks that another peer has not suffered.
func onEachHandPlayedFlow(t *testing.T, test func(t *testing.T, bad handPlayedFlow, cookie rds.Cookie, mem []byte)) {
	for name, play := range map[string]func(*testing.T, netip.AddrPort) handPlayedFlow{"tcp": handPlayTCP, "ring": handPlayRing} {
		t.Run(name, func(t *testing.T) {
			p := path{newHost(), newHost(), rds.Config{DisableSharedMemory: name == "tcp"}}
			a, owner, mem := p.sender(t), p.receiver(t), make([]byte, rds.MaxDatagram)
			exchange(t, a, owner)
			bad := play(t, owner.LocalAddrPort())
			cookie, err := owner.WriteRegion(nil, bad.addr, mem, 0)
			must(t, err)
			test(t, bad, cookie, mem)
			exchange(t, a, owner)
			if good := connection(p.to, p.from); good.Connects > 1 {
				t.Errorf("the good peer's connection suffered: %+v", good)
			}
		})
	}
}

func TestAMalformedStepCostsOnlyItsConnectionAndChangesNothing(t *testing.T) {
	for name, malformed := range malformedSteps {
		t.Run(name, func(t *testing.T) {
			onEachHandPlayedFlow(t, func(t *testing.T, bad handPlayedFlow, cookie rds.Cookie, mem []byte) {
				bad.put(step(wire.StepHeader{Op: wire.OpWrite, Len: 8, Rest: 8, Offset: 200}, cookie, 8)) // shows that the cookie is good
				bad.put(malformed(cookie))
				wantHangUp(t, bad)
				must(t, difference("the region", mem[:208], append(make([]byte, 200), noise[:8]...)))
			})
		})
	}
}

func TestAPeerThatNeverTakesWhatItReadsCostsLittleMemory(t *testing.T) {
	const reads, size = 2000, 25_000
	onEachHandPlayedFlow(t, func(t *testing.T, bad handPlayedFlow, cookie rds.Cookie, _ []byte) {
		served := func() uint64 { return describeSelf().Counters["rdma_steps_served"] }
		before := served()
		for range reads {
			bad.put(step(wire.StepHeader{Op: wire.OpRead, Len: size, Rest: size}, cookie, 0))
		}
		if _, isTCP := bad.Conn.(*net.TCPConn); isTCP {
			say(t, bad, frame(wire.Frame{Kind: wire.Ping, SrcPort: 7}))
			awaitFrame(t, bad, wire.Pong)
		} else {
			wantHangUp(t, bad)
		}
		if kept := (served() - before) * size; kept == 0 || kept > 9<<20 {
			t.Errorf("the owner keeps %d bytes of answers", kept)
		}
	})
}

func TestRDMATowardLinuxIsRefusedAndDatagramsAreNot(t *testing.T) {
	for _, attached := range []bool{false, true} {
		p := path{newHost(), newHost(), overTCP}
		if attached {
			p.hostElsewhere(t)
		}
		a, linux := p.sender(t), dialNode(t, p.from)
		dst := netip.AddrPortFrom(sock.AddrPort(linux.LocalAddr()).Addr(), 7)
		probeAnswer := wire.Header{Sequence: 1, SrcPort: wire.PingPort, DstPort: wire.ProbePort, Paths: 1}
		say(t, linux, greeting(0), header(probeAnswer))
		must(t, errors.Join(sized(8).send(a, dst, 0, 1), a.Flush(within(t, patience))))
		wantError(t, a.RDMA(&rds.Transfer{Op: rds.OpFetchAdd, Cookie: 1, Notify: rds.NotifyAll}, nil, dst), syscall.EOPNOTSUPP)
		_, err := a.WriteRegion(nil, dst, make([]byte, 8), 0)
		wantError(t, err, syscall.EOPNOTSUPP)
		must(t, errors.Join(sized(8).send(a, dst, 1, 2), a.Close()))
	}
}

// awaitFrame skips frames of other kinds.
func awaitFrame(t *testing.T, c net.Conn, kind wire.Kind) wire.Frame {
	t.Helper()
	for b := make([]byte, wire.FrameLen); ; {
		_, err := io.ReadFull(c, b)
		must(t, err)
		f, err := wire.ParseFrame(b)
		must(t, err)
		_, err = io.CopyN(io.Discard, c, int64(f.Len()-wire.FrameLen))
		if must(t, err); f.Kind == kind {
			return f
		}
	}
}

func TestAnOwnerThatAnswersWronglyReachesNoMemoryAndFakesNoSuccess(t *testing.T) {
	for name, wrong := range map[string]wire.Frame{
		"too long a result":    {Kind: wire.Result, Arg: 16},
		"too short a result":   {Kind: wire.Result, Arg: 4},
		"a result for nothing": {Kind: wire.Result, Arg: 8, Seq: 5},
		"an unknown denial":    {Kind: wire.Denied, Arg: 99},
		"no result":            {Kind: wire.Ack, Seq: 1},
	} {
		t.Run(name, func(t *testing.T) {
			for _, op := range []rds.Op{rds.OpRead, rds.OpFetchAdd} {
				p := path{newHost(), newHost(), overTCP}
				a, local := p.sender(t), make([]byte, 16)
				bad := dialAsWeft(t, p.from)
				dst := netip.AddrPortFrom(sock.AddrPort(bad.LocalAddr()).Addr(), 7)
				must(t, a.RDMA(&rds.Transfer{Op: op, Cookie: 1, Local: [][]byte{local[:8]}, Silent: true, Notify: rds.NotifyAll}, nil, dst))
				answer := awaitFrame(t, bad, wire.Open)
				answer.Kind = wire.Ack
				say(t, bad, frame(answer))
				awaitFrame(t, bad, wire.Step)
				answer.Kind, answer.Arg, answer.Seq = wrong.Kind, wrong.Arg, wrong.Seq
				say(t, bad, frame(answer), noise[:answer.Len()-wire.FrameLen])
				if wrong.Kind != wire.Ack {
					wantHangUp(t, bad)
					must(t, a.Cancel(dst))
				}
				done, err := awaitCompletions(within(t, patience), a, 1)
				if must(t, err); done[0].Status == rds.StatusSuccess {
					t.Errorf("got %+v", done[0])
				}
				must(t, difference("local memory", local, make([]byte, 16)))
				exchange(t, a, p.receiver(t))
			}
		})
	}
}
