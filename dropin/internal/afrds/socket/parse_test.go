package socket

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/rds"
)

func sockaddr(addr netip.AddrPort) []byte {
	name := make([]byte, maxName)
	return name[:putName(name, addr)]
}

func fields(words ...uint64) (b []byte) {
	for _, w := range words {
		b = native.AppendUint64(b, w)
	}
	return b
}

func cmsg(level, kind uint32, data []byte) []byte {
	w := controlWriter{room: make([]byte, unix.CmsgSpace(len(data)))}
	w.put(level, kind, data)
	return w.room
}

func TestConnectNamesWhatIsWrongWithAnAddress(t *testing.T) {
	for text, want := range map[string]error{
		"192.0.2.1:7":          nil,
		"[2001:db8::1]:7":      nil,
		"0.0.0.0:7":            unix.EDESTADDRREQ,
		"255.255.255.255:7":    unix.EINVAL,
		"[::]:7":               unix.EPROTOTYPE,
		"[::ffff:224.0.0.1]:7": unix.EPROTOTYPE,
		"[fe80::1]:7":          unix.EINVAL,
	} {
		addr := netip.MustParseAddrPort(text)
		name := sockaddr(addr)
		if got, err := parseName(name, connectErrors); !errors.Is(err, want) || err == nil && got != addr {
			t.Errorf("%s: got %v, %v; want %v", text, got, err, want)
		}
		for cut := range name {
			if _, err := parseName(name[:cut], connectErrors); !errors.Is(err, unix.EINVAL) {
				t.Errorf("%s cut to %d bytes: %v, want EINVAL", text, cut, err)
			}
		}
	}
}

func FuzzParseName(f *testing.F) {
	f.Add(sockaddr(netip.MustParseAddrPort("192.0.2.1:7")))
	f.Add(sockaddr(netip.MustParseAddrPort("[::ffff:192.0.2.1]:7")))
	f.Add(sockaddr(netip.MustParseAddrPort("[2001:db8::1]:7")))
	f.Fuzz(func(t *testing.T, name []byte) {
		byLength, _ := parseNameByLength(name)
		addr, err := parseName(name, sendErrors)
		if err != nil {
			return
		}
		if again, _ := parseNameByLength(sockaddr(addr)); again != addr || byLength.Port() != addr.Port() {
			t.Errorf("%x is %v, and then %v; by its length, %v", name, addr, again, byLength)
		}
	})
}

var (
	destMessage   = cmsg(unix.SOL_RDS, cmsgRDMADest, fields(7))
	mapMessage    = cmsg(unix.SOL_RDS, cmsgRDMAMap, make([]byte, sizeofMapArgs))
	argsMessage   = cmsg(unix.SOL_RDS, cmsgRDMAArgs, make([]byte, sizeofRDMAArgs))
	atomicMessage = cmsg(unix.SOL_RDS, cmsgFetchAdd, make([]byte, sizeofAtomicArgs))
)

func TestASendTakesOneControlMessage(t *testing.T) {
	foreign := cmsg(unix.SOL_SOCKET, 99, []byte{1})
	for _, c := range []struct {
		why     string
		control []byte
		kind    int32
		err     error
	}{
		{"other levels are skipped", slices.Concat(foreign, destMessage, foreign), cmsgRDMADest, nil},
		{"less than a header is ignored", destMessage[:15], 0, nil},
		{"cut short", argsMessage[:40], 0, unix.EINVAL},
		{"too little data", cmsg(unix.SOL_RDS, cmsgRDMAMap, fields(1)), 0, unix.EINVAL},
		{"only for receiving", cmsg(unix.SOL_RDS, cmsgCongUpdate, fields(1)), 0, unix.EINVAL},
		{"two cookies", slices.Concat(destMessage, mapMessage), 0, unix.EINVAL},
		{"a cookie and a transfer", slices.Concat(argsMessage, destMessage), 0, unix.EINVAL},
		{"two transfers", slices.Concat(argsMessage, argsMessage), 0, unix.EINVAL},
		{"a transfer and an atomic", slices.Concat(argsMessage, atomicMessage), 0, unix.EOPNOTSUPP},
	} {
		if r, err := parseControl(c.control); r.kind != c.kind || !errors.Is(err, c.err) {
			t.Errorf("%s: got kind %d, %v; want %d, %v", c.why, r.kind, err, c.kind, c.err)
		}
	}
}

func FuzzParseControl(f *testing.F) {
	for _, seed := range [][]byte{destMessage, mapMessage, atomicMessage, slices.Concat(argsMessage, atomicMessage)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, control []byte) {
		r, err := parseControl(control)
		if len(r.args) < argsSize(r.kind) || !bytes.Contains(control, r.args) || err != nil && r.kind != 0 {
			t.Fatalf("got kind %d with %x, and %v", r.kind, r.args, err)
		}
		if argsSize(r.kind) == sizeofAtomicArgs && parseOperands(r).Op < rds.OpFetchAdd {
			t.Errorf("kind %d is no atomic", r.kind)
		}
	})
}

func FuzzControlWriterKeepsToItsRoom(f *testing.F) {
	for _, room := range []uint8{0, 15, 16, 23, 24, 40, 56} {
		f.Add(room)
	}
	f.Fuzz(func(t *testing.T, room uint8) {
		w := controlWriter{room: make([]byte, room)}
		w.putWords(unix.SOL_RDS, cmsgRDMADest, 1)
		w.putStatus(rds.Completion{Token: 2})
		const needed = 24 + 32
		if _, err := unix.ParseSocketControlMessage(w.room[:w.used]); err != nil || w.truncated != (room < needed) {
			t.Errorf("in %d bytes: used %d, truncated %t, %v", room, w.used, w.truncated, err)
		}
	})
}

// An option that is set either fails or can be read back.
func FuzzOptions(f *testing.F) {
	for _, name := range []int{unix.SO_SNDBUF, unix.SO_RCVTIMEO, unix.SO_TIMESTAMP, optRecvErr, optTransport, optGetMR, optCancelSentTo} {
		f.Add(false, name, fields(1, 2))
		f.Add(true, name, intBytes(2))
	}
	f.Fuzz(func(t *testing.T, ofRDS bool, name int, value []byte) {
		level := unix.SOL_SOCKET
		if ofRDS {
			level = unix.SOL_RDS
		}
		s, err := New(new(Shared))
		if err != nil {
			t.Fatal(err)
		}
		if s.SetOption(level, name, value) != nil || ofRDS && name != optRecvErr && name != optTransport ||
			name == unix.SO_SNDBUFFORCE || name == unix.SO_RCVBUFFORCE {
			return
		}
		if n, err := s.Option(level, name, make([]byte, sizeofTimeval)); n < sizeofInt || err != nil {
			t.Errorf("got %d bytes, %v", n, err)
		}
	})
}
