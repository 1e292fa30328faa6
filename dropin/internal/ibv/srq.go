//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

type sharedQueue struct {
	*verbs.SRQ
	owned
	subject
	receiver receiver
	c        *C.struct_ibv_srq
}

var sharedQueues bridge.Table[sharedQueue]

func findSRQ(c *C.struct_ibv_srq) *sharedQueue {
	if c == nil {
		return nil
	}
	return sharedQueues.Get(uint32(c.handle), unsafe.Pointer(c))
}

//export weft_ibv_create_srq
func weft_ibv_create_srq(c *C.struct_ibv_pd, init *C.struct_ibv_srq_init_attr, out **C.struct_ibv_srq) C.int {
	pd := findPD(c)
	if pd == nil {
		return unknown("ibv_create_srq")
	}
	if init.attr.max_wr == 0 {
		return refuse("ibv_create_srq", invalid("max_wr is 0"))
	}
	made, err := pd.NewSRQ(verbs.SRQAttr{WR: int(init.attr.max_wr), SGE: max(int(init.attr.max_sge), 1)})
	if err != nil {
		return refuse("ibv_create_srq", err)
	}
	srq := &sharedQueue{SRQ: made, owned: pd.owned, receiver: provider.Unwrap(made), c: allocate[C.struct_ibv_srq]()}
	srq.c.context, srq.c.pd, srq.c.handle = c.context, c, enter(&sharedQueues, srq.c, srq)
	pd.device.events.watch(made, &srq.subject, unsafe.Pointer(srq.c))
	init.attr.max_sge, *out = C.uint32_t(made.Attr().SGE), srq.c
	return 0
}

//export weft_ibv_modify_srq
func weft_ibv_modify_srq(c *C.struct_ibv_srq, attr *C.struct_ibv_srq_attr, mask C.int) C.int {
	var err error
	switch srq := findSRQ(c); {
	case srq == nil:
		err = bridge.ErrUnknownObject
	case mask == C.IBV_SRQ_LIMIT:
		err = srq.SetLimit(int(attr.srq_limit))
	case mask == C.IBV_SRQ_MAX_WR:
		err = srq.Resize(int(attr.max_wr))
	case mask == C.IBV_SRQ_LIMIT|C.IBV_SRQ_MAX_WR:
		err = srq.modify(int(attr.max_wr), int(attr.srq_limit))
	case mask != 0:
		err = invalid("the attributes %#x are unknown", mask)
	}
	return refuse("ibv_modify_srq", err)
}

// modify changes both or neither.
func (srq *sharedQueue) modify(size, limit int) error {
	if limit > size {
		return invalid("srq_limit is %d, and max_wr only %d", limit, size)
	}
	old := srq.Attr().Limit
	if err := srq.SetLimit(min(old, limit)); err != nil { // the old one may not fit the new size, nor the new one the old size
		return err
	}
	if err := srq.Resize(size); err != nil {
		_ = srq.SetLimit(old) // it was valid
		return err
	}
	return srq.SetLimit(limit)
}

//export weft_ibv_query_srq
func weft_ibv_query_srq(c *C.struct_ibv_srq, out *C.struct_ibv_srq_attr) C.int {
	srq := findSRQ(c)
	if srq == nil {
		return unknown("ibv_query_srq")
	}
	a := srq.Attr()
	*out = C.struct_ibv_srq_attr{max_wr: C.uint32_t(a.WR), max_sge: C.uint32_t(a.SGE), srq_limit: C.uint32_t(a.Limit)}
	return 0
}

func (srq *sharedQueue) close() error {
	err := srq.Close()
	if err == nil {
		srq.device.events.forget(srq.SRQ)
	}
	return err
}

//export weft_ibv_destroy_srq
func weft_ibv_destroy_srq(c *C.struct_ibv_srq) C.int {
	const call = "ibv_destroy_srq"
	srq := findSRQ(c)
	if srq == nil {
		return unknown(call)
	}
	if err := srq.close(); err != nil {
		return refuse(call, err)
	}
	srq.receipts.Await(call, "ibv_ack_async_event")
	release(&sharedQueues, c.handle, c)
	return 0
}

func (srq *sharedQueue) abandon() error {
	return abandon(&sharedQueues, srq.c.handle, srq.c, srq.close())
}
