package rping

import (
	"bytes"
	"testing"
)

// The texts are what the stock rping -v prints.
func TestFillMatchesTheOriginal(t *testing.T) {
	for n, want := range map[uint64]string{
		0:  "rdma-ping-0: ABCDEFGHIJKLMNOPQRSTUVWXYZ[\\]^_`abcdefghijklmnopqr\x00",
		9:  "rdma-ping-9: JKLMNOPQRSTUVWXYZ[\\]^_`abcdefghijklmnopqrstuvwxyzA\x00",
		57: "rdma-ping-57: zABCDEFGHIJKLMNOPQRSTUVWXYZ[\\]^_`abcdefghijklmnop\x00",
		58: "rdma-ping-58: ABCDEFGH\x00",

		1e18: "rdma-ping-100000000000\x00",
	} {
		got := make([]byte, len(want))
		if fill(got, n); string(got) != want {
			t.Errorf("ping %d is %q, want %q", n, got, want)
		}
	}
}

func TestOfferLayout(t *testing.T) {
	got := offer{addr: 0x0102030405060708, rkey: 0x090a0b0c, size: 0x0d0e}.append(nil)
	if want := []byte{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 0, 0, 13, 14}; !bytes.Equal(got, want) {
		t.Errorf("got %x, want %x", got, want)
	}
}

func FuzzParseOffer(f *testing.F) {
	for _, size := range []uint32{0, 1, MaxSize, MaxSize + 1} {
		f.Add(offer{1, 2, size}.append(nil))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var message [messageLen]byte
		copy(message[:], b)
		if o, err := parseOffer(message); err == nil && (o.size == 0 || o.size > MaxSize || !bytes.Equal(o.append(nil), message[:])) {
			t.Errorf("%x gave %+v", message, o)
		}
	})
}
