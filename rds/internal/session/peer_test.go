package session

import (
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

// These tests play the peer by hand.

func linuxMessage(h wire.Header, payload []byte) []byte {
	h.Len = len(payload)
	b := make([]byte, wire.HeaderLen, wire.HeaderLen+len(payload))
	h.Put(b)
	return append(b, payload...)
}

func weftFrame(f wire.Frame, payload []byte) []byte {
	if f.IsRecord() || f.Kind == wire.Result {
		f.Arg = len(payload)
	}
	b := make([]byte, wire.FrameLen, wire.FrameLen+len(payload))
	f.Put(b)
	return append(b, payload...)
}

// A script drives the session of one socket's process, with a peer at port 7.
type script struct {
	*socket
	t testing.TB
}

const peerPort = 7

func newScript(t testing.TB, dialect Dialect) script {
	s := script{newWorld(0, weather{outages: true}).machines[0].sockets[0], t}
	s.reconnect(dialect)
	return s
}

func (s script) reconnect(dialect Dialect) {
	s.session.Disconnected(s.world.now, errors.New("reset"))
	s.session.Connected(s.world.now, dialect, dialect)
}

func (s script) feed(messages ...[]byte) {
	s.t.Helper()
	if err := s.session.Input(s.world.now, slices.Concat(messages...), nil); err != nil {
		s.t.Fatal(err)
	}
}

func (s script) output() (stream []byte) {
	for s.session.HasOutput() {
		stream = s.process.output(stream, everything)
	}
	return stream
}

// linuxOutput returns the headers sent since the last call, without the congestion maps.
func (s script) linuxOutput() (headers []wire.Header) {
	for stream := s.output(); len(stream) > 0; {
		h, err := wire.ParseHeader(stream)
		if err != nil {
			s.t.Fatal(err)
		}
		if stream = stream[wire.HeaderLen+h.Len:]; h.Flags != wire.FlagCongestionMap {
			headers = append(headers, h)
		}
	}
	return headers
}

func (s script) wantQueue(want string) {
	s.t.Helper()
	var got strings.Builder
	for in, m := s.inbox, []inbox.Message{{Buf: readBuffer}}; !in.Empty(); {
		in.Take(m)
		got.Write(readBuffer[:m[0].N])
	}
	if got.String() != want {
		s.t.Fatalf("the socket got %q, want %q", got.String(), want)
	}
}

func fromLinux(seq uint64, flags uint8, payload string) []byte {
	return linuxMessage(wire.Header{Sequence: seq, SrcPort: peerPort, DstPort: firstPort, Flags: flags}, []byte(payload))
}

func fromWeft(kind wire.Kind, seq uint32, payload []byte) []byte {
	return weftFrame(wire.Frame{Kind: kind, SrcPort: peerPort, DstPort: firstPort, Flow: 9, Seq: seq}, payload)
}

func TestAStaleFrameFromLinuxLetsNoReplayThrough(t *testing.T) {
	const again = wire.FlagRetransmitted
	for name, test := range map[string]struct {
		stale      []byte
		afterBreak bool
	}{
		"an old datagram":                   {fromLinux(1, 0, "a"), false},
		"an old pong":                       {linuxMessage(wire.Header{Sequence: 1, DstPort: wire.ProbePort}, nil), false},
		"a bare acknowledgement":            {linuxMessage(wire.Header{}, nil), false},
		"an old pong on the new connection": {linuxMessage(wire.Header{Sequence: 1, DstPort: wire.ProbePort}, nil), true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScript(t, Linux)
			s.feed(fromLinux(1, 0, "a"), fromLinux(2, 0, "b"), fromLinux(3, 0, "c"))
			if !test.afterBreak {
				s.feed(test.stale)
			}
			s.reconnect(Linux)
			if test.afterBreak {
				s.feed(test.stale)
			}
			s.feed(fromLinux(2, again, "b"), fromLinux(3, again, "c"), fromLinux(4, again, "d"), fromLinux(6, 0, "e"))
			s.wantQueue("abcde")
		})
	}
}

func TestAStaleFrameFromWeftLetsNoReplayThrough(t *testing.T) {
	data := func(seq uint32) []byte { return fromWeft(wire.Data, seq, []byte{'a' + byte(seq)}) }
	s := newScript(t, Weft)
	s.feed(fromWeft(wire.Open, 0, nil), data(0), data(1), data(2), data(0), fromWeft(wire.Open, 0, nil), data(1))
	s.reconnect(Weft)
	s.feed(fromWeft(wire.Resume, 0, nil), data(0), data(1), data(2), data(3), data(5))
	s.wantQueue("abcd")
}

func TestARepeatedStepIsNotCarriedOut(t *testing.T) {
	s, word := newScript(t, Weft), make([]byte, 2*wordLen)
	add := s.grant(word, stepFrame(0, wire.StepHeader{Op: wire.OpFetchAdd, Flags: wire.StepFirst | wire.StepLast, Len: wordLen}))
	s.feed(fromWeft(wire.Open, 0, nil), add, add)
	s.reconnect(Weft)
	s.feed(fromWeft(wire.Resume, 0, nil), add)
	if got, want := binary.NativeEndian.Uint64(word), binary.BigEndian.Uint64(add[wire.FrameLen+wire.StepLen:]); got != want {
		t.Fatalf("the word is %#x, want %#x", got, want)
	}
}

func TestFlowNumbersWrap(t *testing.T) {
	w := newWorld(0, weather{})
	a, b := w.machines[0].sockets[0], w.machines[1].sockets[0]
	a.write(0, labelLen)
	w.runSmoothly(time.Second)
	w.runSmoothly(0)

	const start = 1<<32 - 3
	sender, r := &w.ledger[0].sender, b.session.weft.receivers[firstPort][firstPort]
	sender.Accepted, sender.Sent, sender.Acked, r.placed = start, start, start, start
	for i := range 6 {
		a.session.Enqueue(sender, 1)[0] = 'a' + byte(i)
	}
	a.send(1 << 30)
	script{b, t}.feed(a.conn.unacked)
	script{b, t}.wantQueue("abcdef")
	w.pass(time.Second)
	if (script{a, t}).feed(script{b, t}.output()); sender.Acked != start+6 {
		t.Fatalf("%#x are acknowledged, want %#x", sender.Acked, start+6)
	}
}

func TestARestartedLinuxGetsThrough(t *testing.T) {
	s := newScript(t, Linux)
	s.feed(fromLinux(500, 0, "a"))
	s.reconnect(Linux)
	s.feed(fromLinux(1, 0, "b"), fromLinux(2, 0, "c")[:wire.HeaderLen])
	s.reconnect(Linux)
	s.feed(fromLinux(1, wire.FlagRetransmitted, "b"), fromLinux(2, wire.FlagRetransmitted, "c"))
	s.wantQueue("abc")
}

func TestLinuxGetsAProbeFirstAndReplaysBeforeNewNumbers(t *testing.T) {
	s := newScript(t, Linux)
	want := func(why string, headers ...wire.Header) {
		t.Helper()
		if got := s.linuxOutput(); !slices.Equal(got, headers) {
			t.Fatalf("%s: sent %+v, want %+v", why, got, headers)
		}
	}
	datagram := wire.Header{Sequence: 2, Len: labelLen, SrcPort: firstPort, DstPort: firstPort}
	s.write(0, labelLen)
	want("before the probe is answered", wire.Header{Sequence: 1, SrcPort: wire.ProbePort, Paths: 1})
	s.feed(linuxMessage(wire.Header{Sequence: 1, DstPort: wire.ProbePort, Paths: 8}, nil))
	want("after", datagram)

	s.reconnect(Linux)
	s.feed(linuxMessage(wire.Header{Sequence: 2, SrcPort: wire.ProbePort, Paths: 8}, nil))
	datagram.Flags = wire.FlagRetransmitted
	want("after a break", datagram, wire.Header{Sequence: 3, DstPort: wire.ProbePort, Paths: 1})

	if s.session.Acknowledged(wire.HeaderLen + 1) {
		t.Fatal("a datagram was released before its last byte was acknowledged")
	}
	if !s.session.Acknowledged(wire.HeaderLen) || s.world.ledger[0].sender.Outstanding() {
		t.Fatal("a datagram was kept after its last byte was acknowledged")
	}
}

func TestAFloodingLinuxPeerIsBarredWithNothingLost(t *testing.T) {
	s := newScript(t, Linux)
	payload := string(filler[:wire.MaxPayload])
	var seq uint64
	var err error
	for ; err == nil && seq < 100; seq++ {
		err = s.session.Input(0, fromLinux(seq+1, 0, payload), nil)
	}
	if in := s.inbox; !errors.Is(err, ErrFlood) || !s.session.Barred() || in.Len().Records != int(seq) {
		t.Fatalf("after %d MiB: error %v, barred %v, %d queued", seq, err, s.session.Barred(), in.Len().Records)
	}
	s.wantQueue(strings.Repeat(payload, int(seq)))
	if s.session.Barred() {
		t.Fatal("the peer is still barred after the port cleared")
	}
}

func TestNoNumberingNewFlowOrReconnectHidesAFlood(t *testing.T) {
	s := newScript(t, Weft)
	s.feed(fromWeft(wire.Open, 0, nil), fromWeft(wire.Data, 1<<30, nil))
	var err error
	for seq := uint32(0); err == nil && seq < 50; seq++ {
		err = s.session.Input(0, fromWeft(wire.Data, seq, filler[:wire.MaxPayload]), nil)
		s.output()
	}
	if !errors.Is(err, ErrFlood) {
		t.Fatalf("got %v", err)
	}
	in := s.inbox
	for in.Excess() > 2*wire.MaxPayload { // there is room, but the port is still congested
		in.Take([]inbox.Message{{}})
	}
	before := in.Len()
	s.reconnect(Weft)
	f := wire.Frame{Kind: wire.Open, SrcPort: peerPort, DstPort: firstPort, Flow: 10}
	s.feed(weftFrame(f, nil))
	f.Kind = wire.Data
	if err := s.session.Input(0, weftFrame(f, nil), nil); !errors.Is(err, ErrFlood) || in.Len() != before {
		t.Fatalf("got %v, and the queue went from %v to %v", err, before, in.Len())
	}
}

func TestAPeerThatAsksAndNeverReadsIsDropped(t *testing.T) {
	for dialect, ping := range map[Dialect]func(int) []byte{
		Weft:  func(int) []byte { return weftFrame(wire.Frame{Kind: wire.Ping}, nil) },
		Linux: func(i int) []byte { return linuxMessage(wire.Header{Sequence: uint64(i + 1), SrcPort: peerPort}, nil) },
	} {
		s := newScript(t, dialect)
		var err error
		for i := 0; err == nil && i < maxControl; i++ {
			err = s.session.Input(0, ping(i), nil)
		}
		if !errors.Is(err, errNotReading) {
			t.Errorf("%s: got %v", dialect, err)
		}
	}
}

func TestAStalledPeerIsDropped(t *testing.T) {
	for _, test := range []struct {
		dialect Dialect
		says    []byte
		after   time.Duration
		want    error
	}{
		{Weft, fromWeft(wire.Open, 0, nil)[:5], stallTimeout, errStalled},
		{Weft, fromWeft(wire.Data, 0, []byte("cut short"))[:20], stallTimeout, errStalled},
		{Linux, fromLinux(1, 0, "cut short")[:50], stallTimeout, errStalled},
		{Weft, fromWeft(wire.Open, 0, nil), time.Minute, nil},
	} {
		s := newWorld(0, weather{}).machines[0].host.session
		s.Connected(0, test.dialect, test.dialect)
		err := s.Input(0, test.says, nil)
		now := time.Duration(0)
		for err == nil && s.Due() != Never {
			now = s.Due()
			err = s.Tick(now, now)
		}
		if !errors.Is(err, test.want) || err != nil && (now < test.after || now > test.after+time.Second) {
			t.Errorf("after %d bytes: %v at %v, want %v at %v", len(test.says), err, now, test.want, test.after)
		}
	}
}

func TestAnAcknowledgementOfTheFutureIsRefused(t *testing.T) {
	s := newScript(t, Weft)
	s.write(0, labelLen)
	ack := s.world.ledger[0].sender.header
	ack.Kind, ack.Arg, ack.Seq = wire.Ack, 0, 1
	if err := s.session.Input(0, weftFrame(ack, nil), nil); err == nil || s.world.ledger[0].sender.Acked != 0 {
		t.Fatalf("got %v", err)
	}
}

// The receiver starts 10 s after the sender.
func TestRetriesBackOffUntilThePortIsBound(t *testing.T) {
	w := newWorld(0, weather{})
	a, b := w.machines[0].sockets[0], w.machines[1].sockets[0]
	b.close()
	for range 100 {
		a.write(0, 1000)
	}
	for w.now < 10*time.Second {
		w.runSmoothly(time.Millisecond)
	}
	if frames := b.conn.arrived / wire.FrameLen; frames < 30 || frames > 70 {
		t.Errorf("%d frames in 10 s, want a retry every quarter second and a heartbeat every second", frames)
	}
	b.bind(0)
	for !w.settled() {
		w.runSmoothly(time.Millisecond)
	}
	if w.audit(); w.ledger[0].passed != 100 || w.now > 10300*time.Millisecond {
		t.Errorf("%d arrived by %v", w.ledger[0].passed, w.now)
	}
}

func TestAConnectionThatAlwaysBreaksIsNoContact(t *testing.T) {
	w := newWorld(0, weather{outages: true})
	a, b := w.machines[0].sockets[0], w.machines[1].sockets[0]
	a.write(0, 100_000)
	for !w.settled() && w.now < 2*timeout {
		w.connect()
		for range 4 { // room for the flow's resumption, never for its datagram
			for _, h := range w.machines {
				h.send(10_000)
				h.carry(10_000)
				h.other().receive(10_000, nil)
			}
		}
		w.pass(200 * time.Millisecond)
		a.disconnect()
		b.disconnect()
	}
	if w.audit(); w.seen[flowFailed] != 1 || w.now < timeout {
		t.Fatalf("at %v the report is %+v", w.now, w.ledger[0].sender.Report())
	}
}
