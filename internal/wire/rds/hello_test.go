package rds

import (
	"bytes"
	"errors"
	"net/netip"
	"reflect"
	"testing"
)

var sampleHello = Hello{
	Rebuff: UnknownPath, Incarnation: 0x0102030405060708, Connection: 9,
	From: netip.MustParseAddr("192.0.2.1"), To: netip.MustParseAddr("192.0.2.2"), Paths: []netip.Addr{netip.MustParseAddr("2001:db8::1")},
}

func TestHelloLayout(t *testing.T) {
	b := make([]byte, HelloLen)
	copy(b, unhex(t, `02 01 000000000000 0102030405060708 0000000000000009
		00000000000000000000ffffc0000201 00000000000000000000ffffc0000202 20010db8000000000000000000000001`))
	if got, err := ParseHello(b); !reflect.DeepEqual(got, sampleHello) || err != nil {
		t.Errorf("parsed %+v, %v", got, err)
	}
	if put := sampleHello.Bytes(); !bytes.Equal(put, b) {
		t.Errorf("encoded %x, want %x", put, b)
	}
	for n := range HelloLen {
		if _, err := ParseHello(b[:n]); !errors.Is(err, ErrTruncated) {
			t.Errorf("%d bytes: %v", n, err)
		}
	}
}

func FuzzParseHello(f *testing.F) {
	for _, start := range [][]byte{nil, {0, MaxPaths}, {0, MaxPaths + 1}, {byte(rebuffLimit)}} {
		f.Add(append(start, sampleHello.Bytes()[len(start):]...))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		h, err := ParseHello(b)
		if err != nil {
			return
		}
		if again, err := ParseHello(h.Bytes()); !reflect.DeepEqual(again, h) || err != nil || h.Rebuff >= rebuffLimit || h.From.Is4In6() {
			t.Fatalf("%+v became %+v, %v", h, again, err)
		}
	})
}
