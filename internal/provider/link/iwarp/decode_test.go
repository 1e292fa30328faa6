package iwarp

import (
	"slices"
	"testing"

	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/wire/mpa"
)

// FuzzDecode checks that whatever the segments are, the owner gets requests that are numbered and in one piece.
func FuzzDecode(f *testing.F) {
	var all []byte
	for _, c := range conversation {
		all = slices.Concat(all, []byte{byte(len(unhex(c.segment)))}, unhex(c.segment))
	}
	f.Add(all, false)
	f.Add(unhex(`0f 8160 00000001 0000000000000000 aa  0e c160 00000001 0000000000000001
		1a 4148 00000000 00000000 00000001 00000000 0102030400000000
		1a 414f 00000000 00000004 00000000 00000000 07000000 00000009`), true)
	f.Fuzz(func(t *testing.T, stream []byte, native bool) {
		d := decoder{native: native}
		if !native {
			d.signal = mpa.ByRead
		}
		var seq, offset uint32
		for len(stream) > 0 && int(stream[0]) < len(stream) {
			segment := stream[1 : 1+int(stream[0])]
			stream = stream[1+len(segment):]
			payload, act, end := d.decode(segment)
			if end != nil {
				end.culprit.Set(segment)
				if n := len(appendTerminate(nil, end.cause, &end.culprit)); n > maxOverhead || end.Cause == "" {
					t.Fatalf("%+v takes %d bytes", end, n)
				}
				return
			}
			p := d.packet
			if act != pass || !p.Op.IsRequest() {
				continue
			}
			if p.Flags&link.First != 0 {
				seq, offset = p.Seq, 0
			}
			if p.Seq != seq || p.Offset != offset || p.Op > link.Write && (p.Flags&whole != whole || len(payload) > 0) {
				t.Fatalf("%+v came at offset %d of request %d", p, offset, seq)
			}
			offset += uint32(len(payload))
		}
	})
}
