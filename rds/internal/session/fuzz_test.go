package session

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

func FuzzInput(f *testing.F) {
	f.Add(true, uint8(3), slices.Concat(fromWeft(wire.Open, 0, nil), fromWeft(wire.Data, 0, []byte("hello")), fromWeft(wire.End, 0, nil)))
	f.Add(false, uint8(200), slices.Concat(fromLinux(1, 0, "hello"), linuxMessage(wire.Header{Sequence: 2, DstPort: 1}, nil)))
	own := newScript(f, Weft)
	own.write(0, labelLen)
	answer := own.world.ledger[0].sender.header
	answer.Kind, answer.Arg = wire.Ack, 0
	f.Add(true, uint8(15), weftFrame(answer, nil))

	f.Fuzz(func(t *testing.T, isWeft bool, step uint8, stream []byte) {
		s := newScript(t, map[bool]Dialect{true: Weft, false: Linux}[isWeft])
		s.write(0, labelLen)
		for part := range slices.Chunk(stream, 1+int(step)) {
			offer := &Offer{Inbox: s.inbox, Message: inbox.Message{Buf: readBuffer[:step]}}
			err := s.session.Input(s.world.now, part, offer)
			s.session.Withdraw()
			s.output()
			s.world.now += 10 * time.Millisecond
			if err != nil || s.session.Tick(s.world.now, s.world.now) != nil {
				break
			}
		}
		if sender := &s.world.ledger[0].sender; sender.Acked > sender.Sent || sender.Sent > sender.Accepted {
			t.Fatalf("%d acknowledged, %d sent, %d accepted", sender.Acked, sender.Sent, sender.Accepted)
		}
		if queued := s.inbox.Len().Bytes; queued > 2*len(stream) {
			t.Fatalf("%d bytes of input queued %d", len(stream), queued)
		}
		s.reconnect(Weft)
	})
}

// anyCookie stands in a fuzzer's input for the cookie of the run, which is random.
const anyCookie = 0xc00c1e00c00c1e00

func stepFrame(seq uint32, h wire.StepHeader) []byte {
	h.Cookie, h.Rest = anyCookie, h.Len
	payload := slices.Clone(filler[:wire.StepLen+h.PayloadLen()])
	h.Put(payload)
	return fromWeft(wire.Step, seq, payload)
}

// grant opens mem to the peer, and returns stream with its cookie.
func (s script) grant(mem, stream []byte) []byte {
	cookie, err := s.inbox.Regions.Register(mem, 0)
	if err := errors.Join(err, s.inbox.Regions.Grant(cookie, netip.AddrPortFrom(s.other().addr, peerPort), false)); err != nil {
		s.t.Fatal(err)
	}
	be := binary.BigEndian
	return bytes.ReplaceAll(stream, be.AppendUint64(nil, anyCookie), be.AppendUint64(nil, uint64(cookie)))
}

// fencedIn returns size bytes, and a function that reports whether those around them are untouched.
func fencedIn(size int) (inner []byte, intact func() bool) {
	all := bytes.Repeat([]byte{scribble}, guardLen+size+guardLen)
	return all[guardLen:][:size], func() bool { return isScribbled(all[:guardLen]) && isScribbled(all[guardLen+size:]) }
}

// feedInParts stops at the session's first complaint.
func (s script) feedInParts(stream []byte, size int) {
	for part := range slices.Chunk(stream, size) {
		if s.session.Input(s.world.now, part, nil) != nil {
			return
		}
		s.output()
	}
}

func FuzzSteps(f *testing.F) {
	const whole = wire.StepFirst | wire.StepLast | wire.StepGuardsAck
	for op := wire.OpWrite; op <= wire.OpCookie; op++ {
		f.Add(uint8(op), slices.Concat(
			stepFrame(0, wire.StepHeader{Op: op, Flags: whole, Len: 8, Offset: 56}), fromWeft(wire.Data, 1, []byte("ack")),
			stepFrame(2, wire.StepHeader{Op: op, Flags: whole, Len: 8, Offset: 57}), fromWeft(wire.Got, 1, nil)))
	}
	f.Fuzz(func(t *testing.T, step uint8, stream []byte) {
		s := newScript(t, Weft)
		mem, intact := fencedIn(64)
		s.feed(fromWeft(wire.Open, 0, nil))
		s.feedInParts(s.grant(mem, stream), 1+int(step))
		s.reconnect(Linux) // which ends every flow
		if !intact() || s.session.weft.keptBytes != 0 {
			t.Fatalf("the bytes around the region are intact: %v; %d bytes of answers are kept", intact(), s.session.weft.keptBytes)
		}
	})
}

// An outcomeLog believes whatever it is told.
type outcomeLog struct {
	*account
	tokens []uint64
}

func (l *outcomeLog) Completed(_ *flow.Flow, o flow.Outcome) { l.tokens = append(l.tokens, o.Token) }

func FuzzResults(f *testing.F) {
	header := newScript(f, Weft).flowTo(0).sender.header // the same in every run
	answer := func(kind wire.Kind, arg int, seq uint32) []byte {
		frame := header
		if frame.Kind, frame.Arg, frame.Seq = kind, arg, seq; kind == wire.Result {
			return weftFrame(frame, filler[:arg])
		}
		return weftFrame(frame, nil)
	}
	f.Add(uint8(4), slices.Concat(answer(wire.Result, 8, 0), answer(wire.Result, 8, 1), answer(wire.Ack, wire.AckAnswers, 3), answer(wire.Result, 8, 3)))
	f.Add(uint8(99), slices.Concat(answer(wire.Denied, int(wire.BadCookie), 0), answer(wire.Refuse, wire.Closed, 2)))
	f.Add(uint8(99), slices.Concat(answer(wire.Ack, wire.AckRewind, 2), answer(wire.Result, 9, 3)))

	f.Fuzz(func(t *testing.T, step uint8, stream []byte) {
		s := newScript(t, Weft)
		log := &outcomeLog{account: s.flowTo(0)}
		sender := &log.sender
		sender.Owner, sender.Pace = log, flow.Pace{WritePiece: 8, ReadPiece: 8, Window: 3 * flow.AnswerCost}
		local, intact := fencedIn(16)
		for token, transfer := range []flow.Transfer{
			{Op: wire.OpRead, Len: 16, Fence: true}, {Op: wire.OpFetchAdd, Len: 8}, {Op: wire.OpWrite, Len: 16},
		} {
			transfer.Local, transfer.Notify, transfer.Token = [][]byte{local[:transfer.Len]}, flow.NotifyAll, uint64(token)
			for last := false; !last; {
				last = sender.PutStep(&transfer)
			}
		}
		s.feedInParts(answer(wire.Ack, 0, 0), wire.FrameLen)
		s.feedInParts(stream, 1+int(step))
		s.cancel(0)
		if r := sender.Report(); !intact() || !slices.Equal(log.tokens, []uint64{0, 1, 2}) || r != nil && min(r.InDoubt, r.NotDelivered) < 0 {
			t.Fatalf("the bytes around the buffer are intact: %v; outcomes %v; report %+v", intact(), log.tokens, r)
		}
	})
}

func FuzzChannelSend(f *testing.F) {
	for _, port := range []uint16{firstPort, firstPort + 1} {
		var stream []byte
		for _, kind := range []wire.Kind{wire.Open, wire.Data, wire.Ping, wire.Result, wire.Resume, wire.End} {
			frame := weftFrame(wire.Frame{Kind: kind, SrcPort: port, DstPort: port}, filler[:wire.StepLen])
			parsed, _ := wire.ParseFrame(frame)
			stream = append(stream, frame[:parsed.Len()]...)
		}
		f.Add(false, uint8(port), stream)
		f.Add(true, uint8(6), stream)
	}
	f.Fuzz(func(t *testing.T, linux bool, step uint8, stream []byte) {
		host := script{newSharedWorld(weather{linux: linux}).machines[0].sockets[1], t}
		c := host.guests[0].open()
		for part := range slices.Chunk(stream, 1+int(step)) {
			if c.Send(part) != nil {
				break
			}
		}
		if linux {
			for _, h := range host.linuxOutput() {
				if h.DstPort != wire.PingPort && !c.Owns(h.SrcPort) {
					t.Fatalf("the guest got %+v through", h)
				}
			}
		}
		for sent := host.output(); len(sent) > 0; {
			frame, err := wire.ParseFrame(sent)
			if from, _ := frame.Route(); err != nil || frame.Len() > len(sent) || !c.Owns(from) && frame != (wire.Frame{Kind: wire.AckNow}) {
				t.Fatalf("the guest got %+v through, with %d bytes to go (%v)", frame, len(sent), err)
			}
			sent = sent[frame.Len():]
		}
		host.giveWay()
		if host.session.WantsConnection() || len(host.session.senders) > 0 {
			t.Fatal("the host still has something of the guest's")
		}
	})
}
