package publish

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/tally"
	"github.com/weft-rdma/weft/verbs"
)

func TestProcessesAddUpThoughTheTreeHasGone(t *testing.T) {
	dir := t.TempDir()
	for _, name := range tally.Stats {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(tally.Zero), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for range 2 {
		var totals bridge.Counters
		p := newPublisher(filepath.Join(dir, "gone"), dir, func() bridge.Counters { return totals })
		for range 5 {
			totals.Add(bridge.Counters{
				Verbs:         verbs.Counters{Sends: 1, Receives: 2, Writes: 3, Reads: 4, Atomics: 5, BytesPosted: 10, BytesReceived: 20, Errors: 8},
				DatagramsSent: 6, DatagramsReceived: 7, DatagramBytesSent: 100, DatagramBytesReceived: 200,
			})
			p.publish()
			p.publish()
		}
	}
	counts, err := tally.Dir(dir).Read(tally.Stats)
	const want = "weft: processes=2 sends=10 receives=20 writes=30 reads=40 atomics=50 datagrams_sent=60 datagrams_received=70 bytes_sent=1100 bytes_received=2200 errors=80"
	if got := tally.StatsLine(counts); err != nil || got != want {
		t.Errorf("got %q, %v\nwant %q", got, err, want)
	}
}
