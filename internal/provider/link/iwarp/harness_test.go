package iwarp

import (
	"bytes"
	"context"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/spin"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience bounds every wait for something that must happen.
const patience = 30 * time.Second

const whole = link.First | link.Last

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func await[T any](t testing.TB, what string, c <-chan T) T {
	t.Helper()
	select {
	case value := <-c:
		return value
	case <-time.After(patience):
		t.Fatalf("timed out waiting for %s", what)
		panic("unreachable")
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func pattern(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(i + i/251)
	}
	return b
}

func newEngine(t testing.TB) *link.Engine {
	engine := must(link.NewEngine(slog.New(slog.DiscardHandler)))
	t.Cleanup(engine.Close)
	return engine
}

func listen(t testing.TB) (*net.TCPListener, netip.AddrPort) {
	l := must(Listen(netip.MustParseAddrPort("127.0.0.1:0")))
	t.Cleanup(func() { l.Close() })
	return l, sock.AddrPort(l.Addr())
}

type outcome struct {
	conn *Conn
	err  error
}

func dialLater(ctx context.Context, to netip.AddrPort, space provider.PortSpace, revision int, offer provider.Offer) <-chan outcome {
	done := make(chan outcome, 1)
	go func() {
		c, err := Dial(ctx, netip.Addr{}, to, space, revision, offer)
		done <- outcome{c, err}
	}()
	return done
}

func connPair(t testing.TB) (initiator, responder *Conn) {
	l, addr := listen(t)
	defer l.Close()
	dialled := dialLater(t.Context(), addr, provider.SpaceTCP, 2, provider.Offer{})
	responder = must(ReadRequest(t.Context(), must(l.AcceptTCP()), provider.SpaceTCP))
	check(responder.Accept(provider.Offer{}))
	result := await(t, "Dial", dialled)
	check(result.err)
	t.Cleanup(result.conn.Close)
	t.Cleanup(responder.Close)
	return result.conn, responder
}

// nativePair returns two ends that are started.
func nativePair(t testing.TB) (a, b *end) {
	engine := newEngine(t)
	initiator, responder := connPair(t)
	a, b = newEnd(t, engine, initiator), newEnd(t, engine, responder)
	a.Start()
	b.Start()
	return a, b
}

type arrival struct {
	link.Packet
	payload []byte
}

// An end is a link with an owner that records what it is told.
type end struct {
	*Link
	t testing.TB

	lock      sync.Mutex
	arrivals  []arrival
	onReceive func(r *link.Round, p *link.Packet, payload []byte) // replaces the recording
	arrived   chan struct{}
	resumed   chan struct{}
	broken    chan link.Break
}

func newEnd(t testing.TB, engine *link.Engine, c *Conn) *end {
	e := &end{t: t, arrived: make(chan struct{}, 1), resumed: make(chan struct{}, 1), broken: make(chan link.Break, 2)}
	e.Link = must(c.NewLink(engine, e, true))
	t.Cleanup(e.detach)
	return e
}

func (e *end) Enter()            { e.lock.Lock() }
func (e *end) Leave(*link.Round) { e.lock.Unlock() }
func (e *end) Acknowledge()      {}

func (e *end) Receive(r *link.Round, _ link.Link, p *link.Packet, payload []byte) {
	if e.onReceive != nil {
		e.onReceive(r, p, payload)
		return
	}
	e.arrivals = append(e.arrivals, arrival{*p, slices.Clone(payload)})
	spin.Signal(e.arrived)
}

// Resume takes the locks that a real owner would, so that a link that holds one hangs the test.
func (e *end) Resume() {
	e.locked(func() {
		e.Begin()
		e.End()
	})
	spin.Signal(e.resumed)
}

func (e *end) Broken(_ link.Link, cause *link.Break) { e.locked(func() { e.broken <- *cause }) }

func (e *end) locked(f func()) {
	e.lock.Lock()
	defer e.lock.Unlock()
	f()
}

func (e *end) detach()            { e.locked(func() { e.Detach(e) }) }
func (e *end) tell(p link.Packet) { e.locked(func() { e.Tell(&p) }) }

// push sends as much of a message as the link takes, within a batch, and advances p.
func (e *end) push(p *link.Packet, payload []byte) (rest []byte, done bool) {
	for {
		room, ok := e.Reserve(e, p, len(payload))
		if !ok {
			return payload, false
		}
		n := copy(room, payload)
		e.Commit()
		if payload = payload[n:]; len(payload) == 0 {
			return nil, true
		}
		p.Flags &^= link.First | link.HasAck
		p.Offset, p.Addr, p.TagAddr = p.Offset+uint32(n), p.Addr+uint64(n), p.TagAddr+uint64(n)
	}
}

func (e *end) try(p *link.Packet, payload []byte) (rest []byte, done bool) {
	e.lock.Lock()
	defer e.lock.Unlock()
	e.Begin()
	defer e.End()
	return e.push(p, payload)
}

// send sends a whole message, waiting for room as an owner does.
func (e *end) send(p link.Packet, payload []byte) {
	e.t.Helper()
	p.Flags |= link.First
	e.resume(p, payload)
}

func (e *end) resume(p link.Packet, payload []byte) {
	e.t.Helper()
	for done := false; !done; {
		if payload, done = e.try(&p, payload); !done {
			await(e.t, "Resume", e.resumed)
		}
	}
}

// fill sends Writes until the link has been refused room by the kernel. The last one is unfinished.
func (e *end) fill(payload []byte) (unfinished link.Packet, rest []byte) {
	for seq := uint32(0); ; seq++ {
		p := link.Packet{Op: link.Write, Flags: link.First, Seq: seq}
		for rest, done := payload, false; !done; {
			if rest, done = e.try(&p, rest); !done && e.inspect().stalled {
				return p, rest
			}
		}
	}
}

func (e *end) inspect() output {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.out
}

func (e *end) next() (a arrival) {
	e.t.Helper()
	for {
		found := false
		e.locked(func() {
			if found = len(e.arrivals) > 0; found {
				a, e.arrivals = e.arrivals[0], e.arrivals[1:]
			}
		})
		if found {
			return a
		}
		await(e.t, "a packet", e.arrived)
	}
}

func (e *end) expect(want link.Packet, payload []byte) {
	e.t.Helper()
	if got := e.next(); got.Packet != want || !bytes.Equal(got.payload, payload) {
		e.t.Fatalf("received\n%+v with %d bytes, want\n%+v with %d", got.Packet, len(got.payload), want, len(payload))
	}
}

// message joins the packets of the next message, and returns the last one's header.
func (e *end) message() (last link.Packet, payload []byte) {
	e.t.Helper()
	for first := true; last.Flags&link.Last == 0; first = false {
		a := e.next()
		if first != (a.Flags&link.First != 0) || a.Op.IsRequest() && int(a.Offset) != len(payload) {
			e.t.Fatalf("after %d bytes came %+v", len(payload), a.Packet)
		}
		last, payload = a.Packet, append(payload, a.payload...)
	}
	return last, payload
}

func (e *end) awaitBreak() link.Break {
	e.t.Helper()
	return await(e.t, "Broken", e.broken)
}

func (e *end) expectNoMore() {
	e.t.Helper()
	e.engine.Running.Wait()
	e.locked(func() {
		if len(e.arrivals) > 0 || len(e.broken) > 0 {
			e.t.Errorf("%d packets and %d breaks too many", len(e.arrivals), len(e.broken))
		}
	})
}
