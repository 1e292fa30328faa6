//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"sync"
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/verbs"
)

type queuePair struct {
	impl     provider.QP // posts skip package verbs, whose errors allocate
	receiver receiver
	owned
	alwaysSignalled C.uint // IBV_SEND_SIGNALED or 0
	datagrams       bool
	effort          spin.Tally // of posting, since the last progress

	*verbs.QP
	subject
	c *C.struct_ibv_qp

	batch batch

	mu     sync.Mutex
	path   C.struct_ibv_ah_attr // as the program gave it
	groups map[verbs.GID]struct{}
}

var queuePairs bridge.Table[queuePair]

func findQP(c *C.struct_ibv_qp) *queuePair {
	if c == nil {
		return nil
	}
	return queuePairs.Get(uint32(c.handle), unsafe.Pointer(c))
}

// QP returns the queue pair of a struct ibv_qp, or nil.
func QP(c unsafe.Pointer) *verbs.QP {
	if qp := findQP((*C.struct_ibv_qp)(c)); qp != nil {
		return qp.QP
	}
	return nil
}

const (
	datagramOperations   = C.IBV_QP_EX_WITH_SEND | C.IBV_QP_EX_WITH_SEND_WITH_IMM
	unreliableOperations = datagramOperations | C.IBV_QP_EX_WITH_RDMA_WRITE | C.IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
		C.IBV_QP_EX_WITH_LOCAL_INV | C.IBV_QP_EX_WITH_BIND_MW | C.IBV_QP_EX_WITH_SEND_WITH_INV
	reliableOperations = unreliableOperations | C.IBV_QP_EX_WITH_RDMA_READ | C.IBV_QP_EX_WITH_ATOMIC_WRITE |
		C.IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | C.IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
)

// The data of ibv_wr_atomic_write is inline, whatever the program has asked for.
const atomicWriteLen = 8

var services = map[uint32]struct {
	typ        verbs.QPType
	operations C.uint64_t
}{
	C.IBV_QPT_RC: {verbs.RC, reliableOperations},
	C.IBV_QPT_UC: {verbs.UC, unreliableOperations},
	C.IBV_QPT_UD: {verbs.UD, datagramOperations},
}

func configure(attr *C.struct_ibv_qp_init_attr_ex) (config verbs.QPConfig, err error) {
	const known = C.IBV_QP_INIT_ATTR_PD | C.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS | C.IBV_QP_INIT_ATTR_CREATE_FLAGS
	service, offered := services[attr.qp_type]
	sendCQ, recvCQ, srq := findCQ(attr.send_cq), findCQ(attr.recv_cq), findSRQ(attr.srq)
	switch {
	case !offered:
		return config, unsupported("the device has RC, UC and UD queue pairs, and none of type %d", attr.qp_type)
	case attr.comp_mask&^known != 0:
		return config, unsupported("the device lacks the attributes %#x", attr.comp_mask&^known)
	case attr.comp_mask&C.IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 && attr.create_flags != 0:
		return config, unsupported("the device lacks the create_flags %#x", attr.create_flags)
	case attr.comp_mask&C.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 && attr.send_ops_flags&^service.operations != 0:
		return config, unsupported("%v lacks the send_ops_flags %#x", service.typ, attr.send_ops_flags&^service.operations)
	case attr.comp_mask&C.IBV_QP_INIT_ATTR_PD == 0 || findPD(attr.pd) == nil:
		return config, invalid("a queue pair needs a PD")
	case sendCQ == nil || recvCQ == nil || srq == nil && attr.srq != nil:
		return config, invalid("send_cq, recv_cq or srq is NULL or has been destroyed")
	}
	// To package verbs, 0 would mean a default that is much larger.
	atLeastOne := func(n C.uint32_t) int { return max(int(n), 1) }
	config = verbs.QPConfig{Type: service.typ, SendCQ: sendCQ.CQ, RecvCQ: recvCQ.CQ, Cap: verbs.QPCap{
		SendWR: atLeastOne(attr.cap.max_send_wr), RecvWR: atLeastOne(attr.cap.max_recv_wr),
		SendSGE: atLeastOne(attr.cap.max_send_sge), RecvSGE: atLeastOne(attr.cap.max_recv_sge), Inline: int(attr.cap.max_inline_data),
	}}
	if config.Cap.Inline > 0 {
		config.Cap.Inline = max(config.Cap.Inline, atomicWriteLen)
	}
	if srq != nil {
		config.SRQ, config.Cap.RecvWR, config.Cap.RecvSGE = srq.SRQ, 1, 1
	}
	return config, nil
}

func (qp *queuePair) capacity() C.struct_ibv_qp_cap {
	config := qp.Config()
	size := config.Cap
	if config.SRQ != nil {
		size.RecvWR, size.RecvSGE = 0, 0
	}
	return C.struct_ibv_qp_cap{
		max_send_wr: C.uint32_t(size.SendWR), max_recv_wr: C.uint32_t(size.RecvWR),
		max_send_sge: C.uint32_t(size.SendSGE), max_recv_sge: C.uint32_t(size.RecvSGE), max_inline_data: C.uint32_t(size.Inline),
	}
}

//export weft_ibv_create_qp
func weft_ibv_create_qp(attr *C.struct_ibv_qp_init_attr_ex, out **C.struct_weft_qp) C.int {
	const call = "ibv_create_qp"
	config, err := configure(attr)
	if err != nil {
		return refuse(call, err)
	}
	pd := findPD(attr.pd)
	made, err := pd.NewQP(config)
	if err != nil && config.Cap.Inline > pd.device.Attr().MaxInline {
		return decline(call, err) // trying is the only way to learn this limit
	} else if err != nil {
		return refuse(call, err)
	}
	*out = allocate[C.struct_weft_qp]()
	c, impl := &(*out).ex.qp_base, provider.Unwrap(made)
	qp := &queuePair{impl: impl, receiver: impl, owned: pd.owned, datagrams: config.Type == verbs.UD, QP: made, c: c}
	if attr.sq_sig_all != 0 {
		qp.alwaysSignalled = C.IBV_SEND_SIGNALED
	}
	c.context, c.pd, c.send_cq, c.recv_cq, c.srq = attr.pd.context, attr.pd, attr.send_cq, attr.recv_cq, attr.srq
	c.qp_num, c.qp_type, c.handle = C.uint32_t(made.Num()), attr.qp_type, enter(&queuePairs, c, qp)
	pd.device.events.watch(made, &qp.subject, unsafe.Pointer(c))
	numbered.Store(made.Num(), made)
	attr.cap = qp.capacity()
	return 0
}

//export weft_ibv_attach_mcast
func weft_ibv_attach_mcast(c *C.struct_ibv_qp, group *C.union_ibv_gid) C.int {
	qp := findQP(c)
	if qp == nil {
		return unknown("ibv_attach_mcast")
	}
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if err := qp.AttachMulticast(verbs.GID(*group)); err != nil {
		return refuse("ibv_attach_mcast", err)
	}
	if qp.groups == nil {
		qp.groups = map[verbs.GID]struct{}{}
	}
	qp.groups[verbs.GID(*group)] = struct{}{}
	return 0
}

//export weft_ibv_detach_mcast
func weft_ibv_detach_mcast(c *C.struct_ibv_qp, group *C.union_ibv_gid) C.int {
	qp := findQP(c)
	if qp == nil {
		return unknown("ibv_detach_mcast")
	}
	qp.mu.Lock()
	defer qp.mu.Unlock()
	delete(qp.groups, verbs.GID(*group))
	return refuse("ibv_detach_mcast", qp.DetachMulticast(verbs.GID(*group)))
}

func (qp *queuePair) close() error {
	err := qp.Close()
	if err == nil {
		numbered.CompareAndDelete(qp.Num(), qp.QP)
		qp.device.events.forget(qp.QP)
		qp.purgeCompletions()
	}
	return err
}

// Mellanox's libraries do this when a queue pair is reset or destroyed, and programs rely on it.
func (qp *queuePair) purgeCompletions() {
	config := qp.Config()
	provider.Unwrap(config.SendCQ).Purge(qp.Num())
	provider.Unwrap(config.RecvCQ).Purge(qp.Num())
}

//export weft_ibv_destroy_qp
func weft_ibv_destroy_qp(c *C.struct_ibv_qp) C.int {
	const call = "ibv_destroy_qp"
	qp := findQP(c)
	if qp == nil {
		return unknown(call)
	}
	if err := qp.close(); err != nil {
		return refuse(call, err)
	}
	qp.receipts.Await(call, "ibv_ack_async_event")
	release(&queuePairs, c.handle, c)
	return 0
}

func (qp *queuePair) abandon() error {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	for group := range qp.groups {
		_ = qp.DetachMulticast(group) // Close says so if one is left
	}
	return abandon(&queuePairs, qp.c.handle, qp.c, qp.close())
}
