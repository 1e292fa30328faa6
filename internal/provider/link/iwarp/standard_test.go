package iwarp

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
)

// conversation has each standard message, as its segment and as its packet.
var conversation = []struct {
	segment string
	packet  link.Packet
	payload string
}{
	{firstSend + "aa", link.Packet{Op: link.Send}, "aa"},
	{"4145 00000000 00000000 00000002 00000000", link.Packet{Op: link.Send, Seq: 1, Flags: link.Solicited}, ""},
	{"4144 01020304 00000000 00000003 00000000 aabb", link.Packet{Op: link.Send, Seq: 2, Flags: link.Invalidates, Imm: 0x01020304}, "aabb"},
	{
		"4146 00000007 00000000 00000004 00000000 aabbcc",
		link.Packet{Op: link.Send, Seq: 3, Flags: link.Invalidates | link.Solicited, Imm: 7}, "aabbcc",
	},
	{"c140 00000009 0000000100000002 aabbccdd", link.Packet{Op: link.Write, Seq: 4, RKey: 9, Addr: 1<<32 + 2, Length: 4}, "aabbccdd"},
	{
		firstRead + "00000001 0000000000000002 00000003 00000004 0000000000000005",
		link.Packet{Op: link.Read, Seq: 5, Tag: 1, TagAddr: 2, Length: 3, RKey: 4, Addr: 5}, "",
	},
	{"c142 00000001 0000000000000002 aa", link.Packet{Op: link.ReadResponse, Tag: 1, TagAddr: 2}, "aa"},
	{
		"414a 00000000 00000001 00000002 00000000  00000000 00000001 00000002 0000000000000008" +
			"0000000000000003 0000000000000000 0000000000000000 ffffffffffffffff",
		link.Packet{Op: link.FetchAdd, Seq: 6, Tag: 1, RKey: 2, Addr: 8, Operand: 3}, "",
	},
	{
		"414a 00000000 00000001 00000003 00000000  00000002 00000001 00000002 0000000000000008" +
			"0000000000000003 ffffffffffffffff 0000000000000004 ffffffffffffffff",
		link.Packet{Op: link.CompareSwap, Seq: 7, Tag: 1, RKey: 2, Addr: 8, Operand: 3, Compare: 4}, "",
	},
	{"414b 00000000 00000003 00000001 00000000  00000001 0000000000000006", link.Packet{Op: link.AtomicResponse, Tag: 1, Operand: 6}, ""},
}

func conversationBytes() (stream []byte, ends []int) {
	for _, c := range conversation {
		stream = append(stream, fpdus(c.segment)...)
		ends = append(ends, len(stream))
	}
	return stream, ends
}

func (e *end) expectConversation(count int) {
	e.t.Helper()
	for _, c := range conversation[:count] {
		c.packet.Flags |= whole
		e.expect(c.packet, unhex(c.payload))
	}
}

func TestOnlyStandardBytesGoToAStandardPeer(t *testing.T) {
	peer, e := rawResponder(t)
	for _, c := range conversation {
		for _, op := range []link.Op{link.Ack, link.AckRequest, link.Ready, link.Disconnect} {
			e.send(link.Packet{Op: op}, nil)
			e.tell(link.Packet{Op: op})
		}
		c.packet.Flags |= link.WantsAck | link.HasAck
		c.packet.Seq += 1000
		e.send(c.packet, unhex(c.payload))
		peer.expect(fpdus(c.segment))
	}
	e.send(link.Packet{Op: link.Write, Flags: link.HasImm | link.Solicited, RKey: 9, Addr: 2, Imm: 0x01020304}, []byte{0xAA})
	peer.expect(fpdus("c140 00000009 0000000000000002 aa", "4149 00000000 00000000 00000005 00000000 01020304 00000000"))
	e.detach()
	peer.expectEOF()
}

func TestStreamMayBeSplitAtAnyByte(t *testing.T) {
	stream, _ := conversationBytes()
	peer, e := rawInitiator(t, "10", "0001 0001")
	e.started.Store(true) // the test alone drains, and goes past the source so that it is never watched
	for i := range stream {
		peer.put(stream[i : i+1])
		eventually(t, "the byte is read", func() bool {
			found, _ := (*receiver)(e.Link).Drain(&link.Round{})
			return found
		})
	}
	e.expectConversation(len(conversation))
	peer.Close()
}

func TestStreamMayEndAtAnyByte(t *testing.T) {
	stream, ends := conversationBytes()
	for n := range len(stream) + 1 {
		t.Run("", func(t *testing.T) {
			peer, e := rawResponder(t)
			peer.put(stream[:n])
			peer.Close()
			count, between := slices.BinarySearch(ends, n)
			if between {
				count++
			}
			if end := e.awaitBreak(); end.Orderly != (between || n == 0) {
				t.Errorf("after %d bytes the link ended with %+v", n, end)
			}
			e.expectConversation(count)
			e.expectNoMore()
		})
	}
}

func TestEndInsideAMessageOrByResetIsNotOrderly(t *testing.T) {
	const begun = "0143 00000000 00000000 00000001 00000000 aa"
	for cause, linger := range map[string]int{"middle of a message": -1, "was reset": 0} {
		peer, e := rawResponder(t)
		peer.put(fpdus(begun))
		e.expect(link.Packet{Op: link.Send, Flags: link.First}, []byte{0xAA})
		check(peer.SetLinger(linger))
		peer.Close()
		if end := e.awaitBreak(); end.Orderly || !strings.Contains(end.Cause, cause) {
			t.Errorf("the link ended with %+v, want %q", end, cause)
		}
	}
}

func TestSegmentsOfAStandardPeerAreCounted(t *testing.T) {
	peer, e := rawResponder(t)
	peer.put(fpdus(
		"8170 00000009 0000000000000010 aabb", // the reserved bits mean nothing
		"8142 00000001 0000000000000000 cc",
		"c170 00000009 0000000000000012 dd",
		"c142 00000001 0000000000000001 ee",
		"4148 00000000 00000000 00000001 00000000 01020304 05060708",
		"0173 00000000 00000000 00000002 00000000 aa",
		"4173 00000000 00000000 00000002 00000001 bb",
	))
	e.expect(link.Packet{Op: link.Write, Flags: link.First, RKey: 9, Addr: 0x10, Length: 2}, unhex("aabb"))
	e.expect(link.Packet{Op: link.ReadResponse, Flags: link.First, Tag: 1}, unhex("cc"))
	e.expect(link.Packet{Op: link.Write, Flags: link.Last, RKey: 9, Addr: 0x12, Length: 1, Offset: 2}, unhex("dd"))
	e.expect(link.Packet{Op: link.ReadResponse, Flags: link.Last, Tag: 1, TagAddr: 1}, unhex("ee"))
	e.expect(link.Packet{Op: link.Write, Flags: whole | link.HasImm, Seq: 1, Imm: 0x01020304}, nil)
	e.expect(link.Packet{Op: link.Send, Flags: link.First, Seq: 2}, unhex("aa"))
	e.expect(link.Packet{Op: link.Send, Flags: link.Last, Seq: 2, Offset: 1}, unhex("bb"))
	peer.Close()
}

func TestLargestFPDUIsTaken(t *testing.T) {
	peer, e := rawResponder(t)
	data := pattern(0xFFFF - 14)
	for seq := range uint32(10) {
		peer.put(fpdus(emptyWrite + hex.EncodeToString(data)))
		e.expect(link.Packet{Op: link.Write, Flags: whole, Seq: seq, RKey: 1, Length: uint32(len(data))}, data)
	}
	peer.Close()
}

func TestPartOfAnFPDUPinsOnlyASmallBuffer(t *testing.T) {
	peer, e := rawResponder(t)
	peer.put(append(fpdus(firstSend), 0xFF, 0xFF, 0xC1))
	e.next()
	if e.Source().Close(); e.in.buf.len() != 3 || len(e.in.buf.mem) != smallBuffer {
		t.Errorf("%d bytes wait in a buffer of %d", e.in.buf.len(), len(e.in.buf.mem))
	}
	peer.Close()
}

func TestFPDUsForAStandardPeerFitASegment(t *testing.T) {
	const mss = 1000
	l, addr := listen(t)
	engine := newEngine(t)
	peer := newRaw(t, dialWithMSS(addr, mss))
	peer.put(slices.Concat(request("40 01 0000"), fpdus(emptyWrite)))
	c := must(ReadRequest(t.Context(), must(l.AcceptTCP()), provider.SpaceTCP))
	check(c.Accept(provider.Offer{}))
	peer.take(20)
	e := newEnd(t, engine, c)
	e.Start()
	data := pattern(10_000)
	e.send(link.Packet{Op: link.Send}, data)
	for got := []byte(nil); len(got) < len(data); {
		n := int(binary.BigEndian.Uint16(peer.take(2)))
		fpdu := peer.take((n+2+3)&^3 + 2)
		offset := binary.BigEndian.Uint32(fpdu[14:])
		got = append(got, fpdu[18:n]...)
		last := len(got) == len(data)
		if size := 2 + len(fpdu); size > mss || size < mss-50 && !last || !bytes.HasPrefix(data[offset:], fpdu[18:n]) || last != (fpdu[0] == 0x41) {
			t.Fatalf("an FPDU of %d bytes starts with %x", size, fpdu[:18])
		}
	}
	peer.Close()
}

func dialWithMSS(addr netip.AddrPort, mss int) *net.TCPConn {
	dialer := net.Dialer{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { check(syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_MAXSEG, mss)) })
	}}
	return must(dialer.Dial("tcp", addr.String())).(*net.TCPConn)
}

func TestResponderWaitsForTheFirstFPDU(t *testing.T) {
	const emptyRead = firstRead + "00000007 0000000000000008 00000000 00000001 0000000000000000"
	for _, c := range []struct {
		name, limits, first string
		answer              []byte
		delivered           link.Op
	}{
		{"Write", "8001 8001", emptyWrite, nil, 0},
		{"Read", "8001 4001", emptyRead, fpdus("c142 00000007 0000000000000008"), 0},
		{"Send", "c001 0001", firstSend, nil, 0},
		{"no signal", "0001 0001", firstSend, nil, link.Send},
		{"not the signal", "8001 8001", firstSend, nil, link.Send},
		{"not empty", "8001 8001", emptyWrite + "aa", nil, link.Write},
	} {
		t.Run(c.name, func(t *testing.T) {
			peer, e := rawInitiator(t, "10", c.limits)
			e.Start()
			if _, done := e.try(&link.Packet{Op: link.Send, Flags: link.First}, nil); done {
				t.Fatal("the responder spoke first")
			}
			peer.put(fpdus(c.first, emptyWrite))
			await(t, "Resume", e.resumed)
			e.send(link.Packet{Op: link.Send}, nil)
			peer.expect(append(c.answer, fpdus(firstSend)...))
			var seq uint32
			if c.delivered != 0 {
				if got := e.next(); got.Op != c.delivered || got.Seq != 0 {
					t.Errorf("the first packet is %+v", got.Packet)
				}
				seq++
			}
			e.expect(link.Packet{Op: link.Write, Flags: whole, Seq: seq, RKey: 1}, nil)
			peer.Close()
		})
	}
}

func TestResponderThatHeardNothingClosesInSilence(t *testing.T) {
	peer, e := rawInitiator(t, "10", "0001 0001")
	e.tell(link.Packet{Op: link.Nak, Fault: link.ResponderFault})
	e.detach()
	peer.expectEOF()
}

func TestLinuxIsNudgedUntilItSpeaks(t *testing.T) {
	peer, e := rawResponderWith(t, "44")
	peer.expect(fpdus(emptyWrite, emptyWrite))
	peer.put(fpdus(firstSend))
	e.next()
	e.send(link.Packet{Op: link.Send}, nil)
	got := peer.take(len(fpdus(emptyWrite)))
	if bytes.Equal(got, fpdus(emptyWrite)) { // the last nudge, on a slow machine
		got = nil
	}
	peer.expect(fpdus(firstSend)[len(got):])
	e.nudgeAfter([]time.Duration{0})
	time.Sleep(50 * time.Millisecond)
	e.detach()
	peer.expectEOF()
}
