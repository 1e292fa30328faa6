package datagram

import (
	"bytes"
	"errors"
	"testing"
)

var (
	sample      = Header{Flags: Solicited | HasImm, SrcLID: 0x0102, SrcQPN: 0x030405, DstQPN: 0xFFFFFF, QKey: 0x06070809, Imm: 0x0A0B0C0D}
	sampleBytes = "WfUD\x01\x03\x01\x02" + "\x00\x03\x04\x05\x00\xFF\xFF\xFF" + "\x06\x07\x08\x09\x0A\x0B\x0C\x0D"
)

func withPayload(size int) []byte { return append([]byte(sampleBytes), make([]byte, size)...) }

func TestLayout(t *testing.T) {
	if got := string(sample.Append(nil)); got != sampleBytes {
		t.Errorf("Append gave %q, want %q", got, sampleBytes)
	}
	if h, payload, err := Parse(withPayload(50)); h != sample || len(payload) != 50 || err != nil {
		t.Errorf("Parse gave %+v, %d bytes, %v", h, len(payload), err)
	}
}

func TestEveryLength(t *testing.T) {
	b := withPayload(MaxPayload + 1)
	for n := range len(b) + 1 {
		var want error
		if n < 24+40 || n > 24+40+4096 {
			want = ErrLength
		}
		if _, _, err := Parse(b[:n]); !errors.Is(err, want) {
			t.Errorf("%d bytes: got %v, want %v", n, err, want)
		}
	}
}

func TestBadFields(t *testing.T) {
	for offset, want := range map[int]error{0: ErrForeign, 3: ErrForeign, 4: ErrVersion, 5: ErrField, 8: ErrField, 12: ErrField} {
		b := withPayload(MinPayload)
		b[offset] ^= 0x80
		if _, _, err := Parse(b); !errors.Is(err, want) {
			t.Errorf("byte %d changed: got %v, want %v", offset, err, want)
		}
	}
}

func TestControl(t *testing.T) {
	const encoded = "WfFC\x01\x02\x00\x00" + "\x01\x02\x03\x04" + "\x05\x06\x07\x08\x09\x0A\x0B\x0C"
	grant := Control{Kind: Grant, Window: 0x01020304, Position: 0x05060708090A0B0C}
	if c, err := ParseControl([]byte(encoded)); c != grant || err != nil || string(grant.Append(nil)) != encoded {
		t.Errorf("ParseControl gave %+v, %v, and Append %q", c, err, grant.Append(nil))
	}
	for n := range ControlLen {
		if _, err := ParseControl([]byte(encoded[:n])); !errors.Is(err, ErrLength) {
			t.Errorf("%d bytes: got %v, want ErrLength", n, err)
		}
	}
	for offset, want := range map[int]error{0: ErrForeign, 4: ErrVersion, 5: ErrKind, 7: ErrKind} {
		b := []byte(encoded)
		b[offset] ^= 0x80
		if _, err := ParseControl(b); !errors.Is(err, want) {
			t.Errorf("byte %d changed: got %v, want %v", offset, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(withPayload(MinPayload))
	f.Add([]byte(sampleBytes))
	f.Add(Control{Kind: Probe, Position: 1}.Append(nil))
	f.Add(Control{Kind: Grant, Window: 2, Position: 1}.Append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		if c, err := ParseControl(b); err == nil && !bytes.Equal(c.Append(nil), b) {
			t.Errorf("%x was encoded again as %x", b, c.Append(nil))
		}
		h, payload, err := Parse(b)
		if err != nil {
			return
		}
		if len(payload) < MinPayload || len(payload) > MaxPayload {
			t.Errorf("accepted a payload of %d bytes", len(payload))
		}
		if again := append(h.Append(nil), payload...); !bytes.Equal(again, b) {
			t.Errorf("%x was encoded again as %x", b, again)
		}
	})
}
