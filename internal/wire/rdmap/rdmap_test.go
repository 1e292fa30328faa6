package rdmap

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"testing"

	"github.com/weft-rdma/weft/internal/wire/ddp"
)

type message interface{ Append([]byte) []byte }

func checkMessage[M message](t *testing.T, parse func([]byte) (M, error), want M, hex string) {
	t.Helper()
	b := want.Append(nil)
	if fmt.Sprintf("%x", b) != hex {
		t.Errorf("%+v became %x, want %s", want, b, hex)
	}
	if got, err := parse(b); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("%x parsed as %+v, %v", b, got, err)
	}
	for n := range len(b) + 2 {
		if _, err := parse(append(b, 0)[:n]); n != len(b) && !errors.Is(err, ErrLength) {
			t.Errorf("%d bytes of a %T gave %v", n, want, err)
		}
	}
}

func TestMessages(t *testing.T) {
	captured := ReadRequest{SinkSTag: 0x86e92300, SinkTO: 0x5592bd72e5d0, Size: 64, SourceSTag: 0x6cd37200, SourceTO: 0x559a237215f0}
	checkMessage(t, ParseReadRequest, captured, "86e9230000005592bd72e5d0000000406cd372000000559a237215f0") // from siw
	checkMessage(t, ParseAtomicRequest, AtomicRequest{Op: CmpSwap, ID: 1, STag: 2, TO: 3, Data: 4, DataMask: 5, Compare: 6, CompareMask: 7},
		"000000020000000100000002"+"0000000000000003"+"0000000000000004"+"0000000000000005"+"0000000000000006"+"0000000000000007")
	checkMessage(t, ParseAtomicResponse, AtomicResponse{ID: 1, Original: 2}, "000000010000000000000002")
	checkMessage(t, ParseImmediate, 0x01020304, "0102030400000000")
	checkMessage(t, ParseNote, Note{Kind: Nak, Fault: 1, RNRTimer: 2, Seq: 3, Body: []byte{}}, "0401020000000003")
}

func TestParseTerminate(t *testing.T) {
	for _, c := range []struct {
		why  string
		wire []byte
		want Cause
	}{
		{"standard, with headers", []byte{0x12, 0x02, 0xC0, 0}, NoBuffer},
		{"standard", []byte{0x01, 0x00, 0, 0}, InvalidSTag},
		{"standard, where Linux would mean another", []byte{0x20, 0x06, 0, 0}, 0x2006},
		{"unknown either way", []byte{0x34, 0x01, 0, 0}, 0x3401},
		{"Linux, told by its flags", []byte{0x10, 0x00, 0x07, 0}, InvalidSTag},
		{"Linux, told by its code", []byte{0x02, 0x02, 0, 0}, BadCRC},
		{"Linux, told by its layer", []byte{0x21, 0x06, 0, 0}, UntaggedBadVersion},
	} {
		if got, err := ParseTerminate(c.wire); got != c.want || err != nil {
			t.Errorf("%s: got %v, %v; want %v", c.why, got, err, c.want)
		}
	}
}

func fuzzMessage[M message](f *testing.F, parse func([]byte) (M, error), seed M) {
	f.Add(seed.Append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := parse(b)
		if err != nil {
			return
		}
		wire := m.Append(nil)
		if again, err := parse(wire); err != nil || len(wire) != len(b) || !reflect.DeepEqual(again, m) {
			t.Errorf("%+v came back as %+v, %v", m, again, err)
		}
	})
}

func FuzzParseReadRequest(f *testing.F) { fuzzMessage(f, ParseReadRequest, ReadRequest{Size: 1}) }
func FuzzParseAtomicRequest(f *testing.F) {
	fuzzMessage(f, ParseAtomicRequest, AtomicRequest{}.Plain())
}
func FuzzParseAtomicResponse(f *testing.F) {
	fuzzMessage(f, ParseAtomicResponse, AtomicResponse{ID: 1})
}
func FuzzParseImmediate(f *testing.F) { fuzzMessage(f, ParseImmediate, 1) }
func FuzzParseNote(f *testing.F)      { fuzzMessage(f, ParseNote, Note{Kind: Hello, Body: []byte("hi")}) }

// FuzzTerminate parses a Terminate, and answers a segment with a standard cause.
func FuzzTerminate(f *testing.F) {
	read := ddp.Header{Last: true, ULP: uint8(OpReadRequest.Control()), QN: RequestQueue, MSN: 1}
	f.Add([]byte{0x10, 0x01, 0x07, 0}, ReadRequest{Size: 1}.Append(read.Append(nil)))
	f.Fuzz(func(t *testing.T, terminate, segment []byte) {
		cause, err := ParseTerminate(terminate)
		if err != nil || causes[cause] == "" {
			return
		}
		var culprit Culprit
		culprit.Set(segment)
		b := AppendTerminate(nil, cause, &culprit)
		if again, _ := ParseTerminate(b); again != cause || len(b) > terminateLen && !bytes.HasPrefix(segment, b[terminateLen+2:]) {
			t.Errorf("%v for %x became %x", cause, segment, b)
		}
	})
}
