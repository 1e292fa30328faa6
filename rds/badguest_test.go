package rds_test

import (
	"bytes"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/rds/internal/relay"
)

const fakeGuestPort = 7

// A fakeGuest is an attached process played by hand. It does hold fakeGuestPort.
type fakeGuest struct {
	*relay.Pipe
	t       *testing.T
	conn    *net.UnixConn
	channel uint32 // to the one peer that it has asked for
	frames  []byte // all that the host has passed on
}

// callHost goes as far as the host's offer of a pipe.
func callHost(t *testing.T, host netip.Addr) *net.UnixConn {
	c, err := relay.Call(host)
	must(t, err)
	t.Cleanup(func() { c.Close() })
	must(t, c.SetDeadline(time.Now().Add(patience)))
	_, err = relay.Hear[relay.Terms](c)
	must(t, err)
	return c
}

func attachByHand(t *testing.T, p path) *fakeGuest {
	holdPort(t, netip.AddrPortFrom(p.from, fakeGuestPort))
	g := &fakeGuest{t: t, conn: callHost(t, p.from)}
	must(t, relay.Say(g.conn, relay.Request{}))
	var err error
	g.Pipe, err = relay.Accept(g.conn)
	must(t, err)
	t.Cleanup(g.Close)
	g.Send(relay.Bind, fakeGuestPort)
	g.SendValue(relay.Want, 0, p.to)
	g.await("it has a channel", func() bool { return g.channel != 0 })
	return g
}

func (g *fakeGuest) await(what string, holds func() bool) {
	eventually(g.t, what, func() bool {
		_, err := g.Receive(func(m relay.Message) error {
			switch m.Kind {
			case relay.Up:
				g.channel = m.ID
			case relay.Frames:
				g.frames = append(g.frames, m.Payload...)
			}
			return nil
		})
		must(g.t, err)
		return holds()
	})
}

// pass sends frames to the peer.
func (g *fakeGuest) pass(frames ...[]byte) { g.Send(relay.Frames, g.channel, slices.Concat(frames...)) }

// roundTrip returns once all that the guest has sent is dealt with, and all that was on its way is here.
func (g *fakeGuest) roundTrip() {
	ping := wire.Frame{Kind: wire.Ping, SrcPort: fakeGuestPort, Seq: uint32(len(g.frames))}
	g.pass(frame(ping))
	ping.Kind = wire.Pong
	g.await("its ping is answered", func() bool { return bytes.Contains(g.frames, frame(ping)) })
}

// sharedAddress starts a host and a guest on one address, which have both been in touch with a socket on another.
func sharedAddress(t *testing.T) (p path, neighbours []*puppet, far *rds.Conn) {
	p = path{newHost(), newHost(), overTCP}
	far = p.receiver(t)
	for range 2 {
		neighbours = append(neighbours, startPuppet(t, anyPort(p.from), p.config))
		neighbours[len(neighbours)-1].exchange(t, far)
	}
	return p, neighbours, far
}

func TestAnAttachedProcessCannotUseAPortThatItDoesNotHold(t *testing.T) {
	p, neighbours, far := sharedAddress(t)
	bad, farPort := attachByHand(t, p), far.LocalAddrPort().Port()
	const unbound = 8
	for _, port := range []uint16{neighbours[0].addr.Port(), neighbours[1].addr.Port(), unbound, 0} {
		for _, kind := range []relay.Kind{relay.Unbind, relay.Bind, relay.Congested} {
			bad.Send(kind, uint32(port))
			bad.Send(kind, 1<<16|uint32(port))
		}
		// This would also end the real flow. It follows frames that may pass, in case those are taken in a run.
		bad.pass(frame(wire.Frame{Kind: wire.Data, SrcPort: fakeGuestPort, DstPort: farPort}), firstDatagram(port, farPort, []byte("forged")))
	}
	bad.pass(firstDatagram(fakeGuestPort, farPort, sized(8).datagram(0, nil)))
	must(t, sized(8).receive(far, netip.AddrPortFrom(p.from, fakeGuestPort), 0, 1))

	must(t, sized(100).send(far, netip.AddrPortFrom(p.from, unbound), 0, 1))
	for _, neighbour := range neighbours {
		neighbour.exchange(t, far)
	}
	bad.roundTrip()
	for rest := bad.frames; len(rest) > 0; {
		f, err := wire.ParseFrame(rest)
		must(t, err)
		if _, to := f.Route(); to != fakeGuestPort {
			t.Fatalf("it was given %+v", f)
		}
		rest = rest[f.Len():]
	}
}

func TestGarbageFromAnAttachedProcessHarmsOnlyItself(t *testing.T) {
	for name, misbehave := range map[string]func(*fakeGuest, path){
		"an unknown message": func(g *fakeGuest, _ path) { g.Send(99, 0) },
		"a host's message":   func(g *fakeGuest, _ path) { g.Send(relay.Yield, 0) },
		"noise for a wish":   func(g *fakeGuest, _ path) { g.Send(relay.Want, 0, noise[:100]) },
		"noise for paths":    func(g *fakeGuest, _ path) { g.Send(relay.Paths, 0, noise[:100]) },
		"an unknown frame":   func(g *fakeGuest, _ path) { g.pass(frame(wire.Frame{Kind: 99, SrcPort: fakeGuestPort})) },
		"an oversized frame": func(g *fakeGuest, _ path) {
			g.pass(frame(wire.Frame{Kind: wire.Data, SrcPort: fakeGuestPort, Arg: rds.MaxDatagram + 1}))
		},
		"noise for a request": func(g *fakeGuest, p path) {
			g.conn = callHost(g.t, p.from)
			say(g.t, g.conn, noise[:100])
		},
		"a record that is no message": func(g *fakeGuest, p path) {
			g.conn = callHost(g.t, p.from)
			must(g.t, relay.Say(g.conn, relay.Request{}))
			mem, err := shm.Receive(g.conn, 2*(ring.ControlSize+ring.MaxSize))
			must(g.t, err)
			defer shm.Unmap(mem)
			w, err := ring.NewWriter(mem[len(mem)/2:])
			must(g.t, err)
			w.Put(noise)
			copy(mem[:ring.ControlSize], noise)
			shm.NewDoorbell(g.conn).Ring()
		},
	} {
		t.Run(name, func(t *testing.T) {
			p, neighbours, far := sharedAddress(t)
			bad := attachByHand(t, p)
			misbehave(bad, p)
			wantHangUp(t, bad.conn)
			wantUnharmed(t, p, neighbours, far)
		})
	}
}

func wantUnharmed(t *testing.T, p path, neighbours []*puppet, far *rds.Conn) {
	t.Helper()
	for _, neighbour := range neighbours {
		neighbour.exchange(t, far)
	}
	if c := connection(p.to, p.from); c.Connects != 1 {
		t.Errorf("the shared connection suffered: %+v", c)
	}
}

func TestAnAttachedProcessThatStopsInMidFrameWedgesNothing(t *testing.T) {
	p, neighbours, far := sharedAddress(t)
	bad := attachByHand(t, p)
	frames, sent := firstDatagram(fakeGuestPort, far.LocalAddrPort().Port(), sized(100_000).datagram(0, nil)), 0
	for _, upTo := range []int{wire.FrameLen + 3, len(frames) - 1} {
		bad.pass(frames[sent:upTo])
		sent = upTo
		wantUnharmed(t, p, neighbours, far)
	}
	bad.pass(frames[sent:])
	must(t, sized(100_000).receive(far, netip.AddrPortFrom(p.from, fakeGuestPort), 0, 1))
}

// The host does not look inside a step, so it is the peer that objects, and it can only hang up on them all.
func TestAMalformedStepFromAnAttachedProcessLosesItsNeighboursNothing(t *testing.T) {
	p, neighbours, far := sharedAddress(t)
	bad := attachByHand(t, p)
	flow := wire.Frame{Kind: wire.Open, SrcPort: fakeGuestPort, DstPort: far.LocalAddrPort().Port()}
	b := startBout(neighbours[1], localPuppet(t, anyPort(p.to), p.config))
	b.advance(t)
	open := frame(flow)
	flow.Kind, flow.Arg = wire.Step, wire.StepLen
	bad.pass(open, frame(flow), make([]byte, wire.StepLen))
	neighbours[0].exchange(t, far)
	b.advance(t)
	b.finish(t)
}
