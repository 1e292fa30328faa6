package mpa

import (
	"bytes"
	"encoding/hex"
	"errors"
	"reflect"
	"strings"
	"testing"
)

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

// Figure 5 of RFC 5044 starts with a marker, which its CRC covers.
func TestCRCMatchesRFC5044(t *testing.T) {
	figure := unhex("00000000 002a 4143 00000000 00000000 00000001 00000000" + strings.Repeat("00", 24) + "52239983")
	if got := appendCRC(bytes.Clone(figure[:48]), 0); !bytes.Equal(got, figure) {
		t.Errorf("got %x, want %x", got, figure)
	}
}

func TestFPDUIsPaddedAndChecked(t *testing.T) {
	for n, size := range []int{8, 8, 8, 12, 12, 12, 12, 16} {
		content := bytes.Repeat([]byte{0xEE}, n)
		b := Seal(append(Open([]byte{1}), content...), 1)[1:]
		if len(b) != size || FPDULen(n) != size || NextLen(b) != size || bytes.Count(b[2+n:size-4], []byte{0}) != size-6-n {
			t.Fatalf("%d bytes became %x, want %d", n, b, size)
		}
		if got, rest, err := ParseFPDU(append(b, 7)); err != nil || !bytes.Equal(got, content) || !bytes.Equal(rest, []byte{7}) {
			t.Errorf("%x parsed as %x, %x, %v", b, got, rest, err)
		}
		for i := range b {
			if _, _, err := ParseFPDU(b[:i]); !errors.Is(err, ErrTruncated) {
				t.Errorf("%x gave %v", b[:i], err)
			}
			b[i] ^= 1
			if _, _, err := ParseFPDU(b); err == nil {
				t.Errorf("damage to byte %d of %x went unseen", i, b)
			}
			b[i] ^= 1
		}
	}
}

func TestULPDULimit(t *testing.T) {
	for mss, want := range map[int]int{0: 128, 1448: 1442, 1451: 1442, 65483: MaxULPDU} {
		if got := ULPDULimit(mss); got != want {
			t.Errorf("ULPDULimit(%d) = %d, want %d", mss, got, want)
		}
	}
}

var starts = []struct {
	after string // the key
	start Start
}{
	{"10 02 0004 0001 0001", Start{Flags: Enhanced, Revision: 2, IRD: 1, ORD: 1, PrivateData: []byte{}}}, // captured from siw
	{"50 02 0005 c002 4003 09", Start{
		Flags: CRC | Enhanced, Revision: 2, IRD: 2, ORD: 3, PeerToPeer: true, Signals: BySend | ByRead, PrivateData: []byte{9},
	}},
	{"b0 01 0001 09", Start{Flags: Markers | Reject | Enhanced, Revision: 1, IRD: NoLimit, ORD: NoLimit, PrivateData: []byte{9}}},
}

func TestStartFrames(t *testing.T) {
	for _, c := range starts {
		b := append([]byte("MPA ID Req Frame"), unhex(c.after)...)
		if got, err := ParseStart(Request, b); err != nil || !reflect.DeepEqual(got, c.start) {
			t.Errorf("%s parsed as %+v, %v", c.after, got, err)
		}
		if got := c.start.Append(Request, nil); !bytes.Equal(got, b) {
			t.Errorf("%+v became %x", c.start, got)
		}
		if _, err := ParseStart(Reply, b[:10]); !errors.Is(err, ErrNotMPA) {
			t.Errorf("the start of a request, as a reply, gave %v", err)
		}
		for i := range b {
			if _, err := ParseStart(Request, b[:i]); !errors.Is(err, ErrTruncated) {
				t.Errorf("%x gave %v", b[:i], err)
			}
		}
	}
}

func FuzzParseStart(f *testing.F) {
	for _, c := range starts {
		f.Add(c.start.Append(Reply, nil))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		start, err := ParseStart(Reply, b)
		if err != nil {
			return
		}
		if again, err := ParseStart(Reply, start.Append(Reply, nil)); err != nil || !reflect.DeepEqual(again, start) {
			t.Errorf("%+v came back as %+v, %v", start, again, err)
		}
	})
}

func FuzzParseFPDU(f *testing.F) {
	f.Add(Seal(append(Open(nil), "content"...), 0))
	f.Fuzz(func(t *testing.T, b []byte) {
		if ulpdu, rest, err := ParseFPDU(b); err == nil && FPDULen(len(ulpdu))+len(rest) != len(b) {
			t.Errorf("%x parsed as %x and %x", b, ulpdu, rest)
		}
	})
}
