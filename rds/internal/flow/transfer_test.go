package flow

import (
	"testing"

	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
)

// A hastyReceiver takes each put whole and closes before it returns, as a real one
// can while a transport has released the lock to write.
type hastyReceiver struct {
	Flow
	Transport
}

func (h *hastyReceiver) PutRecords(r *Records) {
	if h.Accepted++; r.HasDatagram {
		h.Accepted++
	}
	h.Sent, h.Acked = h.Accepted, h.Accepted
	h.Settle()
	h.End(ErrPeerClosed)
}

func (*hastyReceiver) FlowEnded(*Flow, *Report) {}
func (*hastyReceiver) PortCleared(uint16)       {}
func (*hastyReceiver) Completed(*Flow, Outcome) {}

func TestAReceiverThatClosesDuringAPutFailsOnlyAnUnfinishedTransfer(t *testing.T) {
	const piece = 8
	for size, wantReport := range map[int]bool{piece: false, piece + 1: true} {
		h := new(hastyReceiver)
		h.Init(Params{Owner: h}, new(spin.Mutex), h)
		h.Pace = Pace{WritePiece: piece, Window: 1 << 10}
		h.PutStep(&Transfer{Op: wire.OpWrite, Local: [][]byte{make([]byte, size)}, Len: size})
		if got := h.Report(); (got != nil) != wantReport {
			t.Errorf("a Write of %d bytes in steps of %d: got the report %+v", size, piece, got)
		}
	}
}
