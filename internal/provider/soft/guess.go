package soft

import (
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/fastcopy"
	"github.com/weft-rdma/weft/internal/provider"
)

// A guess is where a lone request will land, if it is like the last. Fetching those
// cache lines from the peer's core while the locks are taken saves a tenth of the latency.
type guess struct {
	record    atomic.Uint64 // of a Send
	writeBias atomic.Uint64 // added to a Write's RemoteAddr
}

func (g *guess) prefetch(wr *provider.SendWR) {
	if wr.Op == provider.OpWrite {
		if bias := g.writeBias.Load(); bias != 0 {
			fastcopy.PrefetchForWrite(uintptr(bias+wr.RemoteAddr), 1)
		}
	} else if record := g.record.Load(); record != 0 && wr.Op == provider.OpSend {
		fastcopy.PrefetchForWrite(uintptr(record), 128)
	}
}
