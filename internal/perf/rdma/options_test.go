package rdma

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/weft-rdma/weft/verbs"
)

func line(t testing.TB, k kind, body any) string {
	t.Helper()
	encoded, err := json.Marshal(body)
	if err != nil {
		t.Fatal(err)
	}
	return fmt.Sprintf("%s %s\n", k, encoded)
}

func TestSweeps(t *testing.T) {
	o := Tool{Verb: Send}.Defaults()
	o.AllSizes, o.MTU = true, 256
	if got := o.sizes(); len(got) != 23 || got[0] != 2 || got[22] != 8<<20 {
		t.Errorf("RC sweeps %v", got)
	}
	o.Connection = "UD"
	if got := o.sizes(); !slices.Equal(got, []int{2, 4, 8, 16, 32, 64, 128, 256}) {
		t.Errorf("UD sweeps %v", got)
	}
}

// FuzzOptions checks that whatever a server accepts fits in bounded memory, with room for each message.
func FuzzOptions(f *testing.F) {
	for _, o := range combinations() {
		if o.Verify && o.QueuePairs > 1 || o.AllSizes {
			f.Add([]byte(line(f, kindOptions, o)))
		}
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var o Options
		device, port := verbs.DeviceAttr{MaxReads: 16, MaxInline: 256}, verbs.PortAttr{MTU: largestMTU}
		if new(controlConn).decode(parseMessage(text), kindOptions, &o) != nil || o.Check() != nil || o.fit(device, port) != nil {
			return
		}
		const padding = maxQueuePairs*2*cacheLine + page
		m := layOut(&o)
		if m.areaSize > maxBytes+padding || m.slotSize < m.header+slices.Max(o.sizes()) || m.slots > 1<<16 || o.requests() > maxRequests {
			t.Errorf("%+v has the layout %+v", o, m)
		}
	})
}
