//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"syscall"
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/noescape"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/region"
	"github.com/weft-rdma/weft/verbs"
)

// Lists are translated so many requests and buffers at a time, on the stack. Clearing
// that costs as much as a post, so a lone request with one buffer has a way of its own.
const (
	postChunk   = 16
	bufferChunk = 2 * region.MaxParts
)

// A program that fills a deep queue makes no poll for milliseconds, and the device's thread would
// step in, on the same CPU. So posting makes progress too, after so many bytes or their worth in requests.
const (
	progressEffort = 64 << 10
	requestEffort  = 256
)

// The members of the union wr of a struct ibv_send_wr.
type (
	rdmaFields struct {
		address uint64
		rkey    uint32
	}
	atomicFields struct {
		address, compareOrAdd, swap uint64
		rkey                        uint32
	}
	datagramFields struct {
		ah        *C.struct_ibv_ah
		qpn, qkey uint32
	}
)

// nowhere stands for an address that Go must not hold. It is in no region, so a request
// that names it fails as it would on an adapter.
const nowhere = endOfMemory - 1

func (d *openDevice) buffer(address, length uint64, lkey uint32) []byte {
	if address = d.shifts.translate(lkey, address); !addressable(address, length) {
		address, length = nowhere, min(length, 1<<32)
	}
	return memory(address, length)
}

// translateBuffers fills list, which is as long as C's.
func (d *openDevice) translateBuffers(list []verbs.SGE, c *C.struct_ibv_sge) {
	for i := range list {
		s := (*C.struct_ibv_sge)(unsafe.Add(unsafe.Pointer(c), i*C.sizeof_struct_ibv_sge))
		list[i].Buf, list[i].LKey = d.buffer(uint64(s.addr), uint64(s.length), uint32(s.lkey)), uint32(s.lkey)
	}
}

// translateInline is translateBuffers for data that is read at once, with no key.
func translateInline(list []verbs.SGE, c *C.struct_ibv_sge) error {
	for i, s := range unsafe.Slice(c, len(list)) {
		if list[i].Buf = nil; addressable(uint64(s.addr), 0) {
			list[i].Buf = memory(uint64(s.addr), uint64(s.length))
		} else if s.length > 0 {
			return provider.Errorf(syscall.EFAULT, "there is no inline data at %#x", s.addr)
		}
	}
	return nil
}

func checkBuffers(id C.uint64_t, c *C.struct_ibv_sge, count C.int) error {
	if uint(count) > region.MaxParts || count > 0 && c == nil {
		return invalid("request %d has %d buffers at %p; a request takes up to %d", id, count, c, region.MaxParts)
	}
	return nil
}

func (qp *queuePair) sendFlags(c C.uint) verbs.SendFlags {
	return sendFlags[(c|qp.alwaysSignalled)%C.uint(len(sendFlags))]
}

var sendFlags = func() (table [C.IBV_SEND_INLINE << 1]verbs.SendFlags) {
	for c := range table {
		table[c] = verbs.Unsignalled
		for bit, flag := range map[int]verbs.SendFlags{
			C.IBV_SEND_SIGNALED: verbs.Unsignalled, C.IBV_SEND_FENCE: verbs.Fence,
			C.IBV_SEND_SOLICITED: verbs.Solicited, C.IBV_SEND_INLINE: verbs.Inline,
		} {
			if c&bit != 0 {
				table[c] ^= flag
			}
		}
	}
	return table
}()

// translateSend fills wr, whose SGL is as long as C's list. Fields that the request does not use keep what they had.
func (qp *queuePair) translateSend(wr *verbs.SendWR, c *C.struct_ibv_send_wr) error {
	wr.ID, wr.Flags = uint64(c.wr_id), qp.sendFlags(c.send_flags)
	rdma, atomic, imm := (*rdmaFields)(unsafe.Pointer(&c.wr)), (*atomicFields)(unsafe.Pointer(&c.wr)), *(*uint32)(unsafe.Pointer(&c.anon0))
	wr.RemoteAddr, wr.RKey, wr.Imm = rdma.address, rdma.rkey, swap32(imm)
	switch c.opcode {
	case C.IBV_WR_SEND:
		wr.Op = verbs.OpSend
	case C.IBV_WR_SEND_WITH_IMM:
		wr.Op = verbs.OpSendImm
	case C.IBV_WR_SEND_WITH_INV:
		wr.Op, wr.RKey = verbs.OpSendInvalidate, imm
	case C.IBV_WR_RDMA_WRITE:
		wr.Op = verbs.OpWrite
	case C.IBV_WR_RDMA_WRITE_WITH_IMM:
		wr.Op = verbs.OpWriteImm
	case C.IBV_WR_ATOMIC_WRITE:
		wr.Op = verbs.OpAtomicWrite
	case C.IBV_WR_RDMA_READ: // adapters ignore the inline flag where it has no meaning
		wr.Op, wr.Flags = verbs.OpRead, wr.Flags&^verbs.Inline
	case C.IBV_WR_ATOMIC_FETCH_AND_ADD:
		wr.Op, wr.Flags, wr.RKey, wr.Operand = verbs.OpFetchAdd, wr.Flags&^verbs.Inline, atomic.rkey, atomic.compareOrAdd
	case C.IBV_WR_ATOMIC_CMP_AND_SWP:
		wr.Op, wr.Flags, wr.RKey, wr.Compare, wr.Operand = verbs.OpCompareSwap, wr.Flags&^verbs.Inline, atomic.rkey, atomic.compareOrAdd, atomic.swap
	case C.IBV_WR_LOCAL_INV:
		wr.Op, wr.RKey, wr.SGL = verbs.OpLocalInvalidate, imm, nil
	default:
		return unsupported("request %d: the device has no opcode %d", wr.ID, c.opcode)
	}
	if qp.datagrams && wr.Op <= verbs.OpSendImm {
		fields := (*datagramFields)(unsafe.Pointer(&c.wr))
		ah := findAH(fields.ah)
		if ah == nil {
			return invalid("request %d: its address handle is NULL or has been destroyed", wr.ID)
		}
		wr.AH, wr.RemoteQPN, wr.QKey = ah.AH, fields.qpn, fields.qkey
	}
	if len(wr.SGL) > 0 {
		qp.effort.Store(qp.effort.Load() + requestEffort + min(uint32(c.sg_list.length), progressEffort))
	}
	if wr.Flags&verbs.Inline != 0 {
		return translateInline(wr.SGL, c.sg_list)
	}
	qp.device.translateBuffers(wr.SGL, c.sg_list)
	return nil
}

//export weft_ibv_post_send
func weft_ibv_post_send(c *C.struct_ibv_qp, first *C.struct_ibv_send_wr, bad **C.struct_ibv_send_wr) C.int {
	qp, err := findQP(c), bridge.ErrUnknownObject
	switch {
	case qp == nil:
	case first != nil && first.next == nil && first.num_sge == 1 && first.sg_list != nil && first.opcode != C.IBV_WR_BIND_MW:
		var wr [1]verbs.SendWR
		var buffer [1]verbs.SGE
		wr[0].SGL = noescape.Slice(buffer[:])
		if err = qp.translateSend(&wr[0], first); err == nil {
			_, err = qp.impl.PostSend(noescape.Slice(wr[:]))
		}
	default:
		first, err = qp.postSends(first)
	}
	if err == nil {
		if qp.effort.Load() >= progressEffort {
			qp.effort.Store(0)
			qp.impl.Progress()
		}
		return 0
	}
	if bad != nil {
		*bad = first
	}
	return refuse("ibv_post_send", err)
}

// postSends returns the request that was refused.
func (qp *queuePair) postSends(next *C.struct_ibv_send_wr) (*C.struct_ibv_send_wr, error) {
	var list [postChunk]verbs.SendWR
	var buffers [bufferChunk]verbs.SGE
	for next != nil {
		if next.opcode == C.IBV_WR_BIND_MW {
			if err := qp.postBind(next); err != nil {
				return next, err
			}
			next = next.next
			continue
		}
		var mistake error
		first, n, free := next, 0, noescape.Slice(buffers[:])
		for ; next != nil && n < postChunk && next.opcode != C.IBV_WR_BIND_MW; next, n = next.next, n+1 {
			if mistake = checkBuffers(next.wr_id, next.sg_list, next.num_sge); mistake != nil || int(next.num_sge) > len(free) {
				break
			}
			list[n].SGL, free = free[:next.num_sge], free[next.num_sge:]
			if mistake = qp.translateSend(&list[n], next); mistake != nil {
				break
			}
		}
		if posted, err := qp.impl.PostSend(noescape.Slice(list[:n])); err != nil {
			for range posted {
				first = first.next
			}
			return first, err
		}
		if mistake != nil {
			return next, mistake
		}
	}
	return nil, nil
}

// A receiver is a queue pair or an SRQ.
type receiver interface {
	PostRecv(list []verbs.RecvWR) (posted int, err error)
}

//export weft_ibv_post_recv
func weft_ibv_post_recv(c *C.struct_ibv_qp, first *C.struct_ibv_recv_wr, bad **C.struct_ibv_recv_wr) C.int {
	qp := findQP(c)
	if qp == nil {
		return refuseReceive("ibv_post_recv", first, bad, bridge.ErrUnknownObject)
	}
	return qp.device.postReceives("ibv_post_recv", qp.receiver, first, bad)
}

//export weft_ibv_post_srq_recv
func weft_ibv_post_srq_recv(c *C.struct_ibv_srq, first *C.struct_ibv_recv_wr, bad **C.struct_ibv_recv_wr) C.int {
	srq := findSRQ(c)
	if srq == nil {
		return refuseReceive("ibv_post_srq_recv", first, bad, bridge.ErrUnknownObject)
	}
	return srq.device.postReceives("ibv_post_srq_recv", srq.receiver, first, bad)
}

// Receives gain next to nothing from being posted as a list, so they go one by one.
func (d *openDevice) postReceives(call string, to receiver, c *C.struct_ibv_recv_wr, bad **C.struct_ibv_recv_wr) C.int {
	var wr [1]verbs.RecvWR
	var buffer [1]verbs.SGE
	for ; c != nil; c = c.next {
		var err error
		if wr[0].ID = uint64(c.wr_id); c.num_sge == 1 && c.sg_list != nil {
			wr[0].SGL = noescape.Slice(buffer[:])
			d.translateBuffers(wr[0].SGL, c.sg_list)
			_, err = to.PostRecv(noescape.Slice(wr[:]))
		} else {
			err = d.postScattered(to, c)
		}
		if err != nil {
			return refuseReceive(call, c, bad, err)
		}
	}
	return 0
}

func (d *openDevice) postScattered(to receiver, c *C.struct_ibv_recv_wr) error {
	if err := checkBuffers(c.wr_id, c.sg_list, c.num_sge); err != nil {
		return err
	}
	var buffers [region.MaxParts]verbs.SGE
	wr := [1]verbs.RecvWR{{ID: uint64(c.wr_id), SGL: noescape.Slice(buffers[:c.num_sge])}}
	d.translateBuffers(wr[0].SGL, c.sg_list)
	_, err := to.PostRecv(noescape.Slice(wr[:]))
	return err
}

func refuseReceive(call string, c *C.struct_ibv_recv_wr, bad **C.struct_ibv_recv_wr, err error) C.int {
	if bad != nil {
		*bad = c
	}
	return refuse(call, err)
}
