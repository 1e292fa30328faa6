//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/noescape"
	"github.com/weft-rdma/weft/verbs"
)

// Completions are translated so many at a time, on the stack.
const pollChunk = 16

var completionOpcodes = [...]uint32{
	verbs.OpSend: C.IBV_WC_SEND, verbs.OpSendImm: C.IBV_WC_SEND, verbs.OpSendInvalidate: C.IBV_WC_SEND,
	verbs.OpWrite: C.IBV_WC_RDMA_WRITE, verbs.OpWriteImm: C.IBV_WC_RDMA_WRITE, verbs.OpRead: C.IBV_WC_RDMA_READ,
	verbs.OpFetchAdd: C.IBV_WC_FETCH_ADD, verbs.OpCompareSwap: C.IBV_WC_COMP_SWAP, verbs.OpAtomicWrite: C.IBV_WC_ATOMIC_WRITE,
	verbs.OpLocalInvalidate: C.IBV_WC_LOCAL_INV, verbs.OpBind: C.IBV_WC_BIND_MW,
	verbs.OpRecv: C.IBV_WC_RECV, verbs.OpRecvWriteImm: C.IBV_WC_RECV_RDMA_WITH_IMM,
}

//export weft_ibv_poll_cq
func weft_ibv_poll_cq(c *C.struct_ibv_cq, room C.int, out *C.struct_ibv_wc, count *C.int) C.int {
	cq := findCQ(c)
	if cq == nil {
		return unknown("ibv_poll_cq")
	}
	if room != 1 {
		return cq.pollMany(int(room), out, count)
	}
	var one [1]verbs.WC // which spares clearing a whole chunk
	n, err := cq.impl.Poll(noescape.Slice(one[:]))
	if *count = C.int(n); n == 1 {
		translateCompletion(out, &one[0])
	} else if err != nil {
		return cq.refuse(err)
	}
	return 0
}

func (cq *completionQueue) pollMany(room int, out *C.struct_ibv_wc, count *C.int) C.int {
	var chunk [pollChunk]verbs.WC
	done := 0
	for done < room {
		n, err := cq.impl.Poll(noescape.Slice(chunk[:min(room-done, pollChunk)]))
		if err != nil && done == 0 {
			return cq.refuse(err)
		}
		for i := range n {
			translateCompletion((*C.struct_ibv_wc)(unsafe.Add(unsafe.Pointer(out), (done+i)*C.sizeof_struct_ibv_wc)), &chunk[i])
		}
		if done += n; n < pollChunk {
			break
		}
	}
	*count = C.int(done)
	return 0
}

// translateCompletion stores field by field, since the copy of a literal would stall.
func translateCompletion(c *C.struct_ibv_wc, wc *verbs.WC) {
	c.wr_id, c.status, c.opcode, c.vendor_err = C.uint64_t(wc.ID), uint32(wc.Status), completionOpcodes[wc.Op], 0
	c.byte_len, c.qp_num, c.src_qp = C.uint32_t(wc.Len), C.uint32_t(wc.QPN), C.uint32_t(wc.SrcQPN)
	c.pkey_index, c.slid, c.sl, c.dlid_path_bits = 0, C.uint16_t(wc.SrcLID), 0, 0
	var flags C.uint
	imm := wc.Imm
	if wc.Flags&verbs.WithImm != 0 {
		flags, imm = C.IBV_WC_WITH_IMM, swap32(imm)
	}
	if wc.Flags&verbs.WithInvalidate != 0 {
		flags |= C.IBV_WC_WITH_INV
	}
	if wc.Flags&verbs.WithGRH != 0 {
		flags |= C.IBV_WC_GRH
	}
	if c.wc_flags, *(*uint32)(unsafe.Pointer(&c.anon0)) = flags, imm; wc.Err != nil {
		logFailure(wc)
	}
}

// logFailure passes over the requests that were flushed because of another.
func logFailure(wc *verbs.WC) {
	switch {
	case wc.Status == verbs.StatusFlushed:
	case wc.Op == verbs.OpRecv || wc.Op == verbs.OpRecvWriteImm:
		bridge.Report("ibv_post_recv", wc.Err)
	default:
		bridge.Report("ibv_post_send", wc.Err)
	}
}
