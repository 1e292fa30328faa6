package rds

import (
	"bytes"
	"encoding/hex"
	"errors"
	"strings"
	"testing"
)

func unhex(t testing.TB, s string) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(s), ""))
	if err != nil {
		t.Fatal(err)
	}
	return b
}

const (
	linuxProbe = `0000000000000001 0000000000000000 00000000 0001 0000 00 00 00000000 0000 050008 00000000000000000000000000`
	weftData   = `01 000005 0fa1 0fa2 deadbeef 00000007`
)

func TestHeaderLayout(t *testing.T) {
	for encoded, want := range map[string]Header{
		linuxProbe: {Sequence: 1, SrcPort: ProbePort, Paths: 8},
		`0102030405060708 1112131415161718 00100000 0fa1 0fa2 04 00 00000000 0000 050001 06cafef00d 0000000000000000`: {
			Sequence: 0x0102030405060708, Ack: 0x1112131415161718, Len: MaxPayload, SrcPort: 4001, DstPort: 4002,
			Flags: FlagRetransmitted, Paths: 1, Generation: 0xcafef00d,
		},
	} {
		b, put := unhex(t, encoded), bytes.Repeat([]byte{0xff}, HeaderLen)
		if got, err := ParseHeader(b); got != want || err != nil {
			t.Errorf("parsed %+v, %v; want %+v", got, err, want)
		}
		if want.Put(put); !bytes.Equal(put, b) {
			t.Errorf("encoded %x, want %x", put, b)
		}
	}
}

func TestExtensionsAreSkippedOrEndTheList(t *testing.T) {
	for extensions, paths := range map[string]uint16{
		"03 0506050605060506 050004 00000000":   4, // after an RDMA cookie
		"07 050004 000000000000000000000000":    0, // after one of unknown length
		"03 0000000000000000 01 00000000 05 00": 0, // overrunning the header
	} {
		h, err := ParseHeader(append(make([]byte, extensionsAt), unhex(t, extensions)...))
		if err != nil || h.Paths != paths {
			t.Errorf("%s: %d paths, %v", extensions, h.Paths, err)
		}
	}
}

func TestFrameLayout(t *testing.T) {
	want := Frame{Kind: Data, Arg: 5, SrcPort: 4001, DstPort: 4002, Flow: 0xdeadbeef, Seq: 7}
	b, put := unhex(t, weftData), make([]byte, FrameLen)
	if got, err := ParseFrame(b); got != want || err != nil {
		t.Errorf("parsed %+v, %v", got, err)
	}
	if want.Put(put); !bytes.Equal(put, b) {
		t.Errorf("encoded %x, want %x", put, b)
	}
}

func TestEveryTruncationIsAnError(t *testing.T) {
	for n := range HeaderLen {
		if _, err := ParseHeader(unhex(t, linuxProbe)[:n]); !errors.Is(err, ErrTruncated) {
			t.Errorf("%d bytes of a header: %v", n, err)
		}
	}
	for n := range FrameLen {
		if _, err := ParseFrame(unhex(t, weftData)[:n]); !errors.Is(err, ErrTruncated) {
			t.Errorf("%d bytes of a frame: %v", n, err)
		}
	}
}

func TestCongestionMapCountsBitsFromTheLeastSignificant(t *testing.T) {
	var m CongestionMap
	m.Set(9)
	m.Set(65535)
	if m[1] != 0x02 || m[8191] != 0x80 || !m.Has(9) || m.Has(8) {
		t.Errorf("bytes 1 and 8191 are %#x and %#x", m[1], m[8191])
	}
}

func FuzzParseHeader(f *testing.F) {
	f.Add(unhex(f, linuxProbe))
	f.Fuzz(func(t *testing.T, b []byte) {
		h, err := ParseHeader(b)
		if err != nil {
			return
		}
		put := make([]byte, HeaderLen)
		h.Put(put)
		if again, err := ParseHeader(put); again != h || err != nil || h.Len > MaxPayload {
			t.Fatalf("%+v became %+v, %v", h, again, err)
		}
	})
}

func FuzzParseFrame(f *testing.F) {
	f.Add(unhex(f, weftData+"0102030405"))
	f.Fuzz(func(t *testing.T, b []byte) {
		frame, err := ParseFrame(b)
		frames, rest := 0, b
		for want := frame; ; frames, want.Seq = frames+1, want.Seq+1 {
			next, err := ParseFrame(rest)
			if want.Arg = next.Arg; err != nil || next != want || next.Kind != Data || len(rest) < FrameLen+next.Arg {
				break
			}
			rest = rest[FrameLen+next.Arg:]
		}
		if n, size := frame.Run(b); n != frames || size != len(b)-len(rest) {
			t.Fatalf("Run found %d frames in %d bytes, want %d in %d", n, size, frames, len(b)-len(rest))
		}
		put := make([]byte, FrameLen)
		if frame.Put(put); err == nil && !bytes.HasPrefix(b, put) {
			t.Fatalf("%x became %x", b[:FrameLen], put)
		}
	})
}
