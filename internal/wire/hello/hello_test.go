package hello

import "testing"

var sample = Hello{Type: 1, SharedMemory: true, LID: 2, QPN: 3, DestQPN: 4, PSN: 5, QKey: 6, Host: 7, GID: [16]byte{15: 8}}

func TestOnlyAWholeHelloParses(t *testing.T) {
	b := sample.Append(nil)
	if got, err := Parse(b); got != sample || err != nil {
		t.Errorf("got %+v, %v", got, err)
	}
	for n := range b {
		if _, err := Parse(b[:n]); err == nil {
			t.Errorf("%d of %d bytes parse", n, len(b))
		}
	}
	for name, bad := range map[string][]byte{
		"a byte too many":    append(sample.Append(nil), 0),
		"another version":    append([]byte{version + 1}, b[1:]...),
		"a 25-bit QP number": Hello{QPN: 1 << 24}.Append(nil),
	} {
		if _, err := Parse(bad); err == nil {
			t.Errorf("%s parses", name)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(sample.Append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		if h, err := Parse(b); err == nil {
			if again, err := Parse(h.Append(nil)); again != h || err != nil {
				t.Errorf("%+v came back as %+v, %v", h, again, err)
			}
		}
	})
}
