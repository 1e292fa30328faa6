package stress

import (
	"bytes"
	"encoding/binary"
	"fmt"
)

// A Mode says which transfers a run makes.
type Mode uint8

// The modes, with the values of -M.
const (
	ReadsAndWrites Mode = iota // in turn
	ReadsOnly
	WritesOnly
)

// RDMAOptions describe the transfer that goes with each request.
type RDMAOptions struct {
	Size      uint32 // of one segment; 0 means that the run has no RDMA
	Segments  uint32
	Alignment uint32 // from the start of a page to that of a buffer
	Mode      Mode

	UseOnce   bool // a cookie is released by its transfer
	GetMR     bool // registering and sending are separate calls
	Fence     bool // a Read's ack is held by a fence, rather than sent after its notification
	CacheMRs  bool // a buffer keeps its cookie for the whole run
	KeyOMeter bool // look for cookies that are issued twice
}

// DefaultRDMAOptions returns what Oracle's tool sends when given no RDMA flag.
func DefaultRDMAOptions() RDMAOptions { return RDMAOptions{Segments: 1, Fence: true} }

// Bytes returns the length of one transfer.
func (o RDMAOptions) Bytes() uint64 { return uint64(o.Size) * uint64(o.Segments) }

// An RDMAOp is what the receiver of a request does with its sender's memory.
type RDMAOp uint8

// The transfers. A header without one has 0.
const (
	RDMARead  RDMAOp = 1
	RDMAWrite RDMAOp = 2
)

func (op RDMAOp) String() string {
	switch op {
	case RDMARead:
		return "RDMA Read"
	case RDMAWrite:
		return "RDMA Write"
	}
	return fmt.Sprintf("RDMA op %d", uint8(op))
}

// RDMA is the part of a request's [Header] that asks for a transfer. The ack repeats it.
// The two fields that hold Oracle's addresses are written as zero and not decoded.
type RDMA struct {
	Op             RDMAOp
	Seed           uint64 // of the data; see [Fill]
	Cookie         uint64 // 0 in a request that is sent by the call that registers its buffer
	Size, Segments uint32
}

const (
	rdmaOpOffset       = 19
	rdmaSeedOffset     = 36
	rdmaCookieOffset   = 44
	rdmaSizeOffset     = 52
	rdmaSegmentsOffset = 56
)

// PeekRDMA returns the RDMA fields of an encoded header.
func PeekRDMA(header []byte) RDMA {
	return RDMA{
		Op:       RDMAOp(header[rdmaOpOffset]),
		Seed:     be.Uint64(header[rdmaSeedOffset:]),
		Cookie:   be.Uint64(header[rdmaCookieOffset:]),
		Size:     be.Uint32(header[rdmaSizeOffset:]),
		Segments: be.Uint32(header[rdmaSegmentsOffset:]),
	}
}

// Stamp rewrites the RDMA fields of an encoded header.
func (r RDMA) Stamp(header []byte) {
	header[rdmaOpOffset] = byte(r.Op)
	be.PutUint64(header[rdmaSeedOffset:], r.Seed)
	be.PutUint64(header[rdmaCookieOffset:], r.Cookie)
	be.PutUint32(header[rdmaSizeOffset:], r.Size)
	be.PutUint32(header[rdmaSegmentsOffset:], r.Segments)
}

// wordStep is odd, so no two words of a transfer are equal and misplaced data shows.
const wordStep = 0x9e3779b97f4a7c15

var le = binary.LittleEndian

// Fill writes a transfer's data: little-endian words that count up from seed in large steps.
func Fill(b []byte, seed uint64) {
	for ; len(b) >= 8; b, seed = b[8:], seed+wordStep {
		le.PutUint64(b, seed)
	}
	copy(b, le.AppendUint64(make([]byte, 0, 8), seed))
}

// IsFilled reports whether b holds what [Fill] writes.
func IsFilled(b []byte, seed uint64) bool {
	for ; len(b) >= 8; b, seed = b[8:], seed+wordStep {
		if le.Uint64(b) != seed {
			return false
		}
	}
	return bytes.HasPrefix(le.AppendUint64(make([]byte, 0, 8), seed), b)
}
