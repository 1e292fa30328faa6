package pingpong

import (
	"bytes"
	"io"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/weft-rdma/weft/verbs"
)

const (
	ourRecord   = "0001:0a0b0c:000def:00000000000000000000ffffc0000201\x00"
	theirRecord = "0000:000011:fedcba:fe80000000000000000000fffe000002\x00"
	zeroRecord  = "0000:000000:000000:00000000000000000000000000000000\x00"
)

var (
	ours   = []verbs.Endpoint{{LID: 1, QPN: 0x0a0b0c, PSN: 0xdef, GID: verbs.GIDOf(netip.MustParseAddr("192.0.2.1"))}}
	theirs = []verbs.Endpoint{{QPN: 0x11, PSN: 0xfedcba, GID: verbs.GIDOf(netip.MustParseAddr("fe80::ff:fe00:2"))}}
)

// A transcript plays the peer's part, and records ours.
type transcript struct {
	io.Reader
	strings.Builder
}

func TestExchangeByteForByte(t *testing.T) {
	for _, count := range []int{1, sharedRecords} {
		padding := strings.Repeat(zeroRecord, count-1)

		client := &transcript{Reader: strings.NewReader(theirRecord + padding)}
		remote, err := swapAsClient(client, ours, count)
		if err != nil || !slices.Equal(remote, theirs) || client.String() != ourRecord+padding+"done\x00" {
			t.Errorf("a client of %d records got %v, %v and sent %.120q", count, remote, err, client.String())
		}

		server := &transcript{Reader: strings.NewReader(theirRecord + padding + "done\x00")}
		remote = nil
		err = swapAsServer(server, ours, count, func(got []verbs.Endpoint) {
			if remote = got; server.Len() > 0 {
				t.Error("the server answered before it was ready")
			}
		})
		if err != nil || !slices.Equal(remote, theirs) || server.String() != ourRecord+padding {
			t.Errorf("a server of %d records got %v, %v and sent %.120q", count, remote, err, server.String())
		}
	}
}

func TestServerRefusesAnExchangeThatIsCutOrAltered(t *testing.T) {
	const whole = theirRecord + "done\x00"
	for i := range len(whole) {
		for _, input := range []string{whole[:i], whole[:i] + "?" + whole[i+1:]} {
			if swapAsServer(&transcript{Reader: strings.NewReader(input)}, ours, 1, func([]verbs.Endpoint) {}) == nil {
				t.Errorf("%q was accepted", input)
			}
		}
	}
}

func FuzzParseRecord(f *testing.F) {
	f.Add([]byte(ourRecord))
	f.Add([]byte(strings.ToUpper(theirRecord)))
	f.Fuzz(func(t *testing.T, b []byte) {
		if e, err := parseRecord(b); err == nil && !bytes.EqualFold(appendRecord(nil, e), b) {
			t.Errorf("%q gave %v", b, e)
		}
	})
}
