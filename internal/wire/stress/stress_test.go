package stress

import (
	"bytes"
	"encoding/hex"
	"errors"
	"net/netip"
	"strings"
	"testing"
)

func unhex(tb testing.TB, fields string) []byte {
	tb.Helper()
	b, err := hex.DecodeString(strings.Join(strings.Fields(fields), ""))
	if err != nil {
		tb.Fatal(err)
	}
	return b
}

func zeros(n int) string { return strings.Repeat("00", n) }

const (
	hexAddrs6  = "20010db8000000000000000000000001 20010db8000000000000000000000002"
	hexVersion = "322e332e30 0000000000000000000000"
)

// hexBody spells out the short options around the given pair of IPv4 addresses.
func hexBody(addrs string) string {
	return "00000004 00000400 00000060 00000000" + addrs + "0fa0 0002 0000000a" +
		"01 00 00 01 00 00 01 00 00 01 00 00 00 01 00" + "00000001 00000000 00000000"
}

func exampleOptions(passive, active string) Options {
	return Options{
		Depth: 4, RequestSize: 1024, AckSize: 96, Port: 4000, Tasks: 2, Seconds: 10,
		Passive: netip.MustParseAddr(passive), Active: netip.MustParseAddr(active),
		SummaryOnly: true, Verify: true, CongestionMonitor: true, OneWay: true, RDMA: DefaultRDMAOptions(),
	}
}

// checkCodec compares both directions of a codec with known bytes, and cuts them at every length.
func checkCodec[M interface {
	comparable
	Append([]byte) []byte
}](t *testing.T, message M, wire []byte, parse func([]byte) (M, error)) {
	t.Helper()
	if got := message.Append(nil); !bytes.Equal(got, wire) {
		t.Errorf("%+v encodes as\n%x, want\n%x", message, got, wire)
	}
	if got, err := parse(wire); got != message || err != nil {
		t.Errorf("parsed %+v, %v; want %+v", got, err, message)
	}
	for n := range wire {
		if _, err := parse(wire[:n]); !errors.Is(err, ErrTruncated) {
			t.Errorf("cut to %d bytes: %v, want ErrTruncated", n, err)
		}
	}
}

func TestOptionsLayout(t *testing.T) {
	checkCodec(t, exampleOptions("192.0.2.1", "192.0.2.2"), unhex(t, hexBody("c0000201 c0000202")),
		func(b []byte) (Options, error) { return ParseOptions(b, IPv4) })
	checkCodec(t, exampleOptions("2001:db8::1", "2001:db8::2"),
		unhex(t, hexVersion+hexBody(zeros(8))+"00 00"+hexAddrs6+zeros(5)),
		func(b []byte) (Options, error) { return ParseOptions(b, IPv6) })
}

func TestLongIPv4OptionsCarryTOSAndAsync(t *testing.T) {
	want := exampleOptions("192.0.2.1", "192.0.2.2")
	want.TOS, want.Async = 3, true
	got, err := ParseOptions(unhex(t, hexVersion+hexBody("c0000201 c0000202")+"03 01"), IPv4)
	if got != want || err != nil {
		t.Errorf("parsed %+v, %v; want %+v", got, err, want)
	}
}

func TestRDMAOptionsLayout(t *testing.T) {
	for switches, rdma := range map[string]RDMAOptions{
		"01 00 00 00 00 00 01 00": {UseOnce: true},
		"00 01 00 00 00 00 01 00": {GetMR: true},
		"00 00 01 00 00 00 01 00": {Fence: true},
		"00 00 00 01 00 00 01 01": {CacheMRs: true, Mode: ReadsOnly},
		"00 00 00 00 01 00 01 02": {KeyOMeter: true, Mode: WritesOnly},
	} {
		o := exampleOptions("192.0.2.1", "192.0.2.2")
		rdma.Size, rdma.Segments, rdma.Alignment = 0x10000, 3, 7
		o.RDMA = rdma
		checkCodec(t, o, unhex(t, "00000004 00000400 00000060 00010000 c0000201 c0000202 0fa0 0002 0000000a"+
			"01 00 00 01 00 00 01"+switches+"00000003 00000007 00000000"),
			func(b []byte) (Options, error) { return ParseOptions(b, IPv4) })
	}
}

func TestRDMAHeaderLayout(t *testing.T) {
	h := Header{
		From: netip.MustParseAddrPort("192.0.2.1:4001"), To: netip.MustParseAddrPort("192.0.2.2:4002"), Op: OpRequest,
		RDMA: RDMA{Op: RDMAWrite, Seed: 0x1112131415161718, Cookie: 0x2122232425262728, Size: 0x10000, Segments: 3},
	}
	checkCodec(t, h, unhex(t, "00000000 c0000201 c0000202 0fa1 0fa2 0000 01 02"+zeros(16)+
		"1112131415161718 2122232425262728 00010000 00000003"+zeros(3)), func(b []byte) (Header, error) {
		parsed, _, err := ParseHeader(b, IPv4)
		return parsed, err
	})
}

func TestIsFilledSeesAnyChange(t *testing.T) {
	const seed = 0x0102030405060708
	for n := 1; n < 40; n++ {
		b := make([]byte, n)
		if Fill(b, seed); !IsFilled(b, seed) || IsFilled(b, seed+1) {
			t.Errorf("%x does not belong to its seed alone", b)
		}
		for i := range b {
			if b[i] ^= 1; IsFilled(b, seed) {
				t.Errorf("a flipped bit in byte %d of %d passed", i, n)
			}
			b[i] ^= 1
		}
		if n > 8 && IsFilled(b[8:], seed) {
			t.Errorf("%d bytes passed at the wrong offset", n)
		}
	}
}

func TestHeaderLayout(t *testing.T) {
	for _, tc := range []struct{ from, to, wire string }{
		{"192.0.2.1:4001", "192.0.2.2:4002", "01020304 c0000201 c0000202 0fa1 0fa2 0506 02" + zeros(44)},
		{"[2001:db8::1]:4001", "[2001:db8::2]:4002", "01020304" + zeros(8) + "0fa1 0fa2 0506 02" + zeros(45) + hexAddrs6},
	} {
		blank := Header{From: netip.MustParseAddrPort(tc.from), To: netip.MustParseAddrPort(tc.to)}
		h := blank
		h.Seq, h.Index, h.Op = 0x01020304, 0x0506, OpAck
		checkCodec(t, h, unhex(t, tc.wire), func(b []byte) (Header, error) {
			parsed, _, err := ParseHeader(b, FamilyOf(h.From.Addr()))
			return parsed, err
		})
		stamped := blank.Append(nil)
		if Restamp(stamped, h.Seq, h.Index, h.Op); !bytes.Equal(stamped, h.Append(nil)) {
			t.Errorf("Restamp gave %x", stamped)
		}
	}
}

func TestNoticeLayout(t *testing.T) {
	checkCodec(t, Notice{Kind: Failed, Text: "no"}, unhex(t, "04 0002 6e6f"), func(b []byte) (Notice, error) {
		n, _, err := ParseNotice(b)
		return n, err
	})
	for _, bad := range []string{"00 0000", "06 0000", "04 0401"} {
		if _, _, err := ParseNotice(unhex(t, bad)); err == nil || errors.Is(err, ErrTruncated) {
			t.Errorf("%s: %v, want it refused as malformed", bad, err)
		}
	}
	long := Notice{Kind: Failed, Text: strings.Repeat("x", 70000)}
	if n, _, err := ParseNotice(long.Append(nil)); err != nil || len(n.Text) != maxNoticeText {
		t.Errorf("a long text came back as %d bytes, %v", len(n.Text), err)
	}
}

func TestPatternFollowsItsRecurrence(t *testing.T) {
	k := uint32(11)
	for i, got := range Pattern(70000) {
		if i > 0 {
			k = 41*(k+3) + uint32(i/256)
		}
		if got != byte(k) {
			t.Fatalf("byte %d is %d, want %d", i, got, byte(k))
		}
	}
}

func FuzzOptions(f *testing.F) {
	f.Add(exampleOptions("192.0.2.1", "192.0.2.2").Append(nil))
	f.Add(exampleOptions("2001:db8::1", "2001:db8::2").Append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, family := range []Family{IPv4, IPv6} {
			o, err := ParseOptions(b, family)
			if err != nil {
				continue
			}
			if family == IPv4 { // keep to what the short form can say
				o.TOS, o.Async, o.Depth = 0, false, o.Depth%(1<<24)
			}
			if again, err := ParseOptions(o.Append(nil), family); again != o || err != nil {
				t.Fatalf("%+v came back as %+v, %v", o, again, err)
			}
		}
	})
}

func FuzzHeader(f *testing.F) {
	f.Add(Pattern(headerLen6))
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, family := range []Family{IPv4, IPv6} {
			h, _, err := ParseHeader(b, family)
			if err != nil {
				continue
			}
			if again, _, err := ParseHeader(h.Append(nil), family); again != h || err != nil {
				t.Fatalf("%+v came back as %+v, %v", h, again, err)
			}
		}
	})
}

func FuzzNotice(f *testing.F) {
	f.Add(Notice{Kind: Failed, Text: "why"}.Append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		if n, rest, err := ParseNotice(b); err == nil && !bytes.Equal(append(n.Append(nil), rest...), b) {
			t.Fatalf("%x parsed as %+v and %x", b, n, rest)
		}
	})
}
