package iwarp

import (
	"slices"
	"strings"
	"testing"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
)

const someRead = firstRead + "00000001 0000000000000002 00000003 00000004 0000000000000005"

func TestBreachIsTerminated(t *testing.T) {
	const (
		begun  = "0143 00000000 00000000 00000001 00000000 aa"
		atomic = "414a 00000000 00000001 00000001 00000000"
		note   = "414f 00000000 00000004 00000000 00000000"
		ones   = "ffffffffffffffff"
		zeros  = "0000000000000000"
	)
	badCRC := fpdus(firstSend)
	badCRC[len(badCRC)-1] ^= 1
	for _, c := range []struct {
		cause     string
		native    bool
		stream    []byte
		delivered int
		terminate string // its start
	}{
		{"CRC", false, append(fpdus(emptyWrite), badCRC...), 1, "2002 0000"},
		{"DDP version", false, fpdus("c240 00000001" + zeros), 0, "1104 0000"},
		{"DDP version", false, fpdus("4043 00000000 00000000 00000001 00000000"), 0, "1206 0000"},
		{"RDMAP version", false, fpdus("4183 00000000 00000000 00000001 00000000"), 0, "0205 c000 0012 4183"},
		{"shorter", false, fpdus(""), 0, "02ff 0000"},
		{"shorter", false, fpdus("4143 00000000 00000000 00000001"), 0, "02ff 0000"},
		{"opcode 12", false, fpdus("414c 00000000 00000000 00000001 00000000"), 0, "0206 c000"},
		{"opcode 15", false, fpdus(note + "02000000 00000000"), 0, "0206 c000"},
		{"wrong kind", false, fpdus("c143 00000001" + zeros), 0, "0206 0000"},
		{"wrong kind", false, fpdus("4140 00000000 00000000 00000001 00000000"), 0, "0206 c000"},
		{"queue 9", false, fpdus("4143 00000000 00000009 00000001 00000000"), 0, "1201 c000 0012 4143 00000000 00000009"},
		{"message 2", false, fpdus("4143 00000000 00000000 00000002 00000000"), 0, "1203 c000"},
		{"in place of message 2", false, fpdus(someRead, someRead), 1, "1203 c000 002e"},
		{"message 0", false, fpdus("414b 00000000 00000003 00000000 00000000 00000001" + zeros), 0, "1203"},
		{"offset 4", false, fpdus("4143 00000000 00000000 00000001 00000004"), 0, "1204 c000"},
		{"in place of 1", false, fpdus(begun, firstSend), 1, "1204"},
		{"interrupted", false, fpdus(begun, emptyWrite), 1, "0206"},
		{"wrong length", false, fpdus(someRead + "00"), 0, "02ff"},
		{"wrong length", false, fpdus("0" + someRead[1:]), 0, "02ff"},
		{"wrong length", false, fpdus("4148 00000000 00000000 00000001 00000000 01020304"), 0, "02ff"},
		{"masks", false, fpdus(atomic + "00000000 00000001 00000002" + zeros + zeros + "0000000080000000" + zeros + ones), 0, "0206"},
		{"masks", false, fpdus(atomic + "00000002 00000001 00000002" + zeros + zeros + ones + zeros + zeros), 0, "0206"},
		{"operation 1", false, fpdus(atomic + "00000001 00000001 00000002" + zeros + zeros + ones + zeros + ones), 0, "0206"},
		{"kind 99", true, fpdus(note + "63000000 00000000"), 0, "0206"},
		{"kind 1", true, fpdus(note + "01000000 00000000"), 0, "0206"},
		{"wrong length", true, fpdus(note + "02"), 0, "02ff"},
		{"interrupted", true, fpdus("c160 00000001"+zeros, emptyWrite), 1, "0206"},
	} {
		t.Run(c.cause, func(t *testing.T) {
			peer, e := rawInitiator(t, map[bool]string{false: "10", true: "14"}[c.native], "0001 0001")
			e.Start()
			peer.put(slices.Concat(c.stream, fpdus(emptyWrite)))
			if end := e.awaitBreak(); end.Orderly || end.Status != provider.StatusRetryExceeded || !strings.Contains(end.Cause, c.cause) {
				t.Errorf("the link ended with %+v", end)
			}
			n, start := int(peer.take(2)[1]), unhex(terminate+c.terminate)
			peer.expect(start)
			peer.take(n - len(start) + 4)
			peer.expectEOF()
			for range c.delivered {
				e.next()
			}
			e.expectNoMore()
		})
	}
}

func TestNakBecomesATerminate(t *testing.T) {
	const invalidate = "4144 00000007 00000000 00000001 00000000"
	for _, c := range []struct {
		fault              link.Fault
		seq                uint32
		request, terminate string
	}{
		{link.NoReceive, 0, firstSend + "aa", "1202 c000 0013" + firstSend},
		{link.TooLong, 0, firstSend + "aa", "1205 c000 0013" + firstSend},
		{link.UnknownKey, 0, emptyWrite + "aa", "1100 c000 000f" + emptyWrite},
		{link.OutOfBounds, 0, emptyWrite + "aa", "1101 c000 000f" + emptyWrite},
		{link.WrongDomain, 0, emptyWrite + "aa", "1102 c000 000f" + emptyWrite},
		{link.Forbidden, 0, emptyWrite + "aa", "0102 c000 000f" + emptyWrite},
		{link.UnknownKey, 0, someRead, "0100 e000 002e" + someRead},
		{link.OutOfBounds, 0, someRead, "0101 e000 002e" + someRead},
		{link.OutOfBounds, 5, someRead, "0101 0000"},
		{link.TooManyReads, 0, someRead, "1202 c000 002e" + firstRead},
		{link.CannotInvalidate, 0, invalidate, "0109 c000 0012" + invalidate},
		{link.Malformed, 0, emptyWrite, "02ff 0000"},
		{link.ResponderFault, 0, firstSend, "0000 0000"},
	} {
		t.Run(c.fault.String(), func(t *testing.T) {
			peer, e := rawResponder(t)
			peer.put(fpdus(c.request))
			e.next()
			e.send(link.Packet{Op: link.Nak, Seq: c.seq, Fault: c.fault}, nil)
			e.tell(link.Packet{Op: link.Nak, Seq: c.seq, Fault: c.fault})
			if _, done := e.try(&link.Packet{Op: link.Send, Flags: link.First}, nil); done {
				t.Error("a packet followed the Terminate")
			}
			e.detach()
			peer.expect(fpdus(terminate + c.terminate))
			peer.expectEOF()
		})
	}
}

func TestTerminateBreaksTheLink(t *testing.T) {
	for _, c := range []struct {
		terminate, cause string
		status           provider.Status
	}{
		{"1100 c000 000e" + emptyWrite, "an invalid key (layer 1, type 1, code 0)", provider.StatusRemoteAccess},
		{"0102 0000", "access rights", provider.StatusRemoteAccess},
		{"0209 0000", "invalidated", provider.StatusRemoteAccess},
		{"1202 0000", "no receive", provider.StatusRNRRetryExceeded},
		{"2102 0300 0000" + firstSend, "no receive", provider.StatusRNRRetryExceeded}, // as Linux writes it
		{"1205 0000", "longer", provider.StatusRemoteInvalidRequest},
		{"0000 0000", "catastrophic", provider.StatusRemoteOperation},
		{"7777 0000", "unknown", provider.StatusRemoteOperation},
		{"", "no reason", provider.StatusRemoteOperation},
	} {
		t.Run(c.cause, func(t *testing.T) {
			peer, e := rawResponder(t)
			peer.put(fpdus(firstSend, terminate+c.terminate, emptyWrite))
			if end := e.awaitBreak(); end.Orderly || end.Status != c.status || !strings.Contains(end.Cause, c.cause) {
				t.Errorf("the link ended with %+v", end)
			}
			peer.expectEOF()
			e.expect(link.Packet{Op: link.Send, Flags: whole}, nil)
			e.expectNoMore()
		})
	}
}
