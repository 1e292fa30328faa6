package rds

import (
	"bytes"
	"errors"
	"testing"
)

const writeStep = `01 06 000000000000 00000005 00000105 c00c1e00deadbeef 0000000000001000`

func TestStepLayout(t *testing.T) {
	want := StepHeader{Op: OpWrite, Flags: StepLast | StepGuardsAck, Len: 5, Rest: 0x105, Cookie: 0xc00c1e00deadbeef, Offset: 0x1000}
	b, put := unhex(t, writeStep), bytes.Repeat([]byte{0xff}, StepLen)
	var got StepHeader
	if err := got.Parse(b, StepLen+5); got != want || err != nil {
		t.Errorf("parsed %+v, %v", got, err)
	}
	if want.Put(put); !bytes.Equal(put, b) {
		t.Errorf("encoded %x, want %x", put, b)
	}
	for n := range StepLen {
		if err := got.Parse(b[:n], StepLen+5); !errors.Is(err, ErrTruncated) {
			t.Errorf("%d bytes: %v", n, err)
		}
	}
}

func TestOperandsLayout(t *testing.T) {
	want := Operands{Value: 1, Mask: 2, Compare: 3, CompareMask: 4}
	b := [OperandsLen]byte{7: 1, 15: 2, 23: 3, 31: 4}
	var put [OperandsLen]byte
	if want.Put(&put); put != b || ParseOperands(&b) != want {
		t.Errorf("encoded %x, parsed %+v", put, ParseOperands(&b))
	}
}

func FuzzParseStep(f *testing.F) {
	f.Add(unhex(f, writeStep), StepLen+5)
	for _, bad := range []StepHeader{
		{}, {Op: opLimit}, {Op: OpWrite, Len: 1, Rest: 1}, {Op: OpRead, Len: 2, Rest: 1},
		{Op: OpRead, Len: MaxPayload + 1, Rest: MaxPayload + 1}, {Op: OpFetchAdd, Len: 4, Rest: 8},
	} {
		b := make([]byte, StepLen)
		bad.Put(b)
		f.Add(b, StepLen)
		f.Add(b, StepLen+OperandsLen)
	}
	f.Fuzz(func(t *testing.T, b []byte, size int) {
		var h, again StepHeader
		if h.Parse(b, size) != nil {
			return
		}
		payload, known := map[Op]int{OpWrite: int(h.Len), OpRead: 0, OpFetchAdd: OperandsLen, OpCompareSwap: OperandsLen, OpDone: 0, OpCookie: 0}[h.Op]
		if !known || size != StepLen+payload || h.Len > min(h.Rest, MaxPayload) || h.Op.IsAtomic() && h.Len != 8 {
			t.Fatalf("accepted %+v in %d bytes", h, size)
		}
		put := make([]byte, StepLen)
		if h.Put(put); again.Parse(put, size) != nil || again != h {
			t.Fatalf("%+v became %+v", h, again)
		}
	})
}

func FuzzRecordsToOnePort(f *testing.F) {
	f.Add(unhex(f, weftData+"0102030405 05 000000 0001 0fa2 00000000 00000000 01 000000 0fa1 0fa3 00000000 00000000"))
	f.Fuzz(func(t *testing.T, b []byte) {
		port, size := RecordsToOnePort(b)
		for run := b[:size]; len(run) > 0; {
			frame, err := ParseFrame(run)
			if err != nil || !frame.IsRecord() || frame.DstPort != port || frame.Len() > len(run) {
				t.Fatalf("the run to port %d holds %+v, with %d bytes to go (%v)", port, frame, len(run), err)
			}
			run = run[frame.Len():]
		}
	})
}
