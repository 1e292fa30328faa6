package shm

import (
	"testing"

	"github.com/weft-rdma/weft/internal/provider/link"
)

// aligned copies b to memory that is aligned as a record is.
func aligned(b []byte) []byte { return append(make([]byte, 0, longLen+len(b)), b...) }

func FuzzDecode(f *testing.F) {
	for _, p := range []link.Packet{{Op: link.Send, Flags: link.First}, {Op: link.CompareSwap, Compare: 1, Operand: 2, RKey: 3}} {
		record := make([]byte, longLen+1)
		encode(record, headerLen(&p, 1), &p, p.Flags)
		f.Add(record)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var first, second link.Packet
		payload, ok := decode(&first, aligned(b))
		if !ok {
			return
		}
		n := shortLen
		if b[0]&isLong != 0 {
			n = longLen
		}
		record := aligned(make([]byte, n+len(payload)))
		if first.Op == link.Send {
			first.Fault = 0 // which a Send does not carry
		}
		encode(record, n, &first, first.Flags)
		if again, ok := decode(&second, record); !ok || first != second || len(again) != len(payload) {
			t.Errorf("%+v came back as %+v", first, second)
		}
	})
}

func FuzzParseGreeting(f *testing.F) {
	f.Add(append(version[:], make([]byte, 20)...))
	f.Add(append(append(version[:], make([]byte, 16)...), 1, 0, 0, 0))
	f.Fuzz(func(t *testing.T, b []byte) {
		if g, ok := parseGreeting(b); ok && (g.Slot < FirstSlot || g.Slot > LastSlot) {
			t.Errorf("slot %d was accepted", g.Slot)
		}
	})
}
