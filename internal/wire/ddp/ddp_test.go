package ddp

import (
	"bytes"
	"errors"
	"testing"
)

var headers = map[string]Header{
	// Figure 6 of RFC 5044.
	"\x41\x43\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\x00\x00\x00": {Last: true, ULP: 0x43, MSN: 2},
	"\x01\x44\x00\x00\x00\x01\x00\x00\x00\x02\x00\x00\x00\x03\x00\x00\x00\x04": {ULP: 0x44, STag: 1, QN: 2, MSN: 3, MO: 4},
	// A Write, captured from siw.
	"\xc1\x40\xcb\x70\x81\x00\x00\x00\x55\x9a\x23\x71\xdf\xb0": {Tagged: true, Last: true, ULP: 0x40, STag: 0xcb708100, TO: 0x559a2371dfb0},
}

func TestHeaders(t *testing.T) {
	for wire, want := range headers {
		var got Header
		if payload, err := got.Parse([]byte(wire + "data")); err != nil || got != want || string(payload) != "data" {
			t.Errorf("%x parsed as %+v, %q, %v", wire, got, payload, err)
		}
		b := want.Append(nil)
		if string(b) != wire || want.Len() != len(wire) {
			t.Errorf("%+v became %x, of length %d", want, b, want.Len())
		}
		for i := range b {
			if _, err := got.Parse(b[:i]); !errors.Is(err, ErrTruncated) {
				t.Errorf("%x gave %v", b[:i], err)
			}
		}
		b[0]++
		if _, err := got.Parse(b); !errors.Is(err, ErrVersion) || got.Tagged != want.Tagged {
			t.Errorf("version 2 gave %+v, %v", got, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for wire := range headers {
		f.Add([]byte(wire))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var h Header
		payload, err := h.Parse(b)
		if err != nil {
			return
		}
		const reserved = 0x3C
		if again := append(h.Append(nil), payload...); again[0] != b[0]&^reserved || !bytes.Equal(again[1:], b[1:]) {
			t.Errorf("%x came back as %x", b, again)
		}
	})
}
