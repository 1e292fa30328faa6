package perf

import (
	"github.com/weft-rdma/weft/internal/wire/stress"
	"github.com/weft-rdma/weft/rds"
)

// pageSize is fixed, so that both ends judge the options alike.
const pageSize = 4096

// bufferStride is the room for one buffer. It is whole pages, so that all have the same alignment.
func bufferStride(o stress.RDMAOptions) uint64 {
	return (uint64(o.Alignment)%pageSize + o.Bytes() + pageSize - 1) &^ (pageSize - 1)
}

// An rdmaLane is what a lane knows of its transfers. It does no I/O.
type rdmaLane struct {
	options stress.RDMAOptions
	token   uint64 // a completion's, less the slot

	ours   []offered // for each slot of the lane's two windows
	theirs []served

	requestsSent, requestsReceived uint64
	readAhead                      int // of the peer's unacknowledged requests, how many startUnfencedReads has passed
	underWay                       int // transfers that await their completions
}

// offered is a buffer that our requests open to the peer.
type offered struct {
	buf     []byte
	request stress.RDMA // its cookie is 0 while the buffer is not registered
}

// served is our side of the transfers that the peer asks for.
type served struct {
	buf     []byte
	request stress.RDMA
	// The slot's next request can arrive before this one's completion does, and then has to wait.
	transfer stress.RDMA
	busy     bool
}

// newRDMALane cuts its buffers from memory, which holds two strides for each slot.
func newRDMALane(o stress.RDMAOptions, index int, memory []byte) *rdmaLane {
	stride := int(bufferStride(o))
	depth := len(memory) / stride / 2
	r := &rdmaLane{options: o, token: uint64(index * depth), ours: make([]offered, depth), theirs: make([]served, depth)}
	buffer := func(i int) []byte { return memory[i*stride+int(o.Alignment%pageSize):][:o.Bytes()] }
	for slot := range depth {
		r.ours[slot].buf, r.theirs[slot].buf = buffer(slot), buffer(depth+slot)
	}
	return r
}

// request returns the fields of a lane's nth request, in either direction.
func (r *rdmaLane) request(n, seed uint64, cookie rds.Cookie) stress.RDMA {
	fields := stress.RDMA{Op: stress.RDMAWrite, Seed: seed, Cookie: uint64(cookie), Size: r.options.Size, Segments: r.options.Segments}
	if mode := r.options.Mode; mode == stress.ReadsOnly || mode == stress.ReadsAndWrites && n%2 == 0 {
		fields.Op = stress.RDMARead
	}
	return fields
}

// expected returns the fields that header must have.
func (r *rdmaLane) expected(op stress.Op, slot int, header []byte, cookie rds.Cookie) stress.RDMA {
	if op == stress.OpAck {
		return r.ours[slot].request
	}
	if !r.options.GetMR {
		cookie = 0
	}
	return r.request(r.requestsReceived, stress.PeekRDMA(header).Seed, cookie)
}

// isUnfencedRead reports whether a request's transfer goes alone, and its ack after the completion.
func (r *rdmaLane) isUnfencedRead(slot int) bool {
	return !r.options.Fence && r.theirs[slot].request.Op == stress.RDMARead
}

// canAck reports whether the oldest request, in slot, has no completion to wait for.
func (r *rdmaLane) canAck(slot int) bool {
	return !r.theirs[slot].busy && (r.options.Fence || r.readAhead > 0)
}

// verifyTransfer checks the data that a transfer has brought.
func verifyTransfer(buf []byte, transfer stress.RDMA) error {
	if stress.IsFilled(buf, transfer.Seed) {
		return nil
	}
	want := make([]byte, len(buf))
	stress.Fill(want, transfer.Seed)
	return corruption(transfer.Op.String(), buf, want)
}
