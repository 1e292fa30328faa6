package perf

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/weft-rdma/weft/internal/wire/stress"
)

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got error %v, want one with %q", err, part)
	}
}

func datagram(h stress.Header, size int) []byte {
	b := h.Append(nil)
	return append(b, stress.Pattern(size-len(b))...)
}

func TestLaneAcceptsOnlyTheNextDatagram(t *testing.T) {
	local, remote := netip.MustParseAddrPort("192.0.2.1:4001"), netip.MustParseAddrPort("192.0.2.2:4001")
	want := &shape{requestSize: 200, ackSize: 100, pattern: stress.Pattern(200)}
	message := func(op stress.Op, seq uint32, index uint16) []byte {
		return datagram(stress.Header{Seq: seq, From: remote, To: local, Index: index, Op: op}, want.size(op))
	}
	first, second := message(stress.OpRequest, 0, 0), message(stress.OpRequest, 1, 1)
	for problem, datagrams := range map[string][][]byte{
		"lost or reordered":       {second},
		"duplicated or reordered": {first, first},
		"too few for a header":    {first[:62]},
		"199 bytes instead":       {first[:199]},
		"corrupted header":        {message(stress.OpRequest, 0, 1)},
		"one ack more":            {message(stress.OpAck, 0, 0)},
		"one request more":        {first, second, message(stress.OpRequest, 2, 0)},
	} {
		l := newLane(local, remote, 2)
		last := len(datagrams) - 1
		for _, good := range datagrams[:last] {
			if _, _, err := l.accept(good, 0, want); err != nil {
				t.Errorf("%s: too early: %v", problem, err)
			}
		}
		_, _, err := l.accept(datagrams[last], 0, want)
		wantError(t, err, problem)
	}
	for i := range first {
		l := newLane(local, remote, 2)
		first[i] ^= 0x10
		if _, _, err := l.accept(first, 0, want); err == nil {
			t.Errorf("a flipped bit in byte %d passed", i)
		}
		first[i] ^= 0x10
	}
}
