//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"errors"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

type completionQueue struct {
	impl provider.CQ
	*verbs.CQ
	owned
	subject
	c *C.struct_weft_cq

	channel       *completionChannel               // or nil
	untaken       bridge.Backlog[*completionQueue] // on channel
	notifications bridge.Receipts
	overflowed    atomic.Bool // and that has been logged
}

var completionQueues bridge.Table[completionQueue]

func findCQ(c *C.struct_ibv_cq) *completionQueue {
	if c == nil {
		return nil
	}
	return completionQueues.Get(uint32(c.handle), unsafe.Pointer(c))
}

func checkCQ(c *C.struct_ibv_context, attr *C.struct_ibv_cq_init_attr_ex) error {
	switch {
	case attr.wc_flags&^C.IBV_WC_STANDARD_FLAGS != 0:
		return unsupported("completions lack the fields %#x", attr.wc_flags&^C.IBV_WC_STANDARD_FLAGS)
	case attr.comp_mask&^C.IBV_CQ_INIT_ATTR_MASK_FLAGS != 0:
		return unsupported("the device lacks the CQ attributes %#x", attr.comp_mask)
	case attr.comp_mask != 0 && attr.flags&^C.IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0:
		return unsupported("the device lacks the CQ flags %#x", attr.flags)
	case attr.comp_vector >= completionVectors:
		return invalid("comp_vector is %d; it must be from 0 to %d", int32(attr.comp_vector), completionVectors-1)
	case attr.channel != nil && (findChannel(attr.channel) == nil || attr.channel.context != c):
		return invalid("the completion channel is not one of this context")
	}
	return nil
}

//export weft_ibv_create_cq
func weft_ibv_create_cq(c *C.struct_ibv_context, attr *C.struct_ibv_cq_init_attr_ex, out **C.struct_weft_cq) C.int {
	d := findDevice(c)
	if d == nil {
		return unknown("ibv_create_cq")
	}
	if err := checkCQ(c, attr); err != nil {
		return refuse("ibv_create_cq", err)
	}
	made, err := d.NewCQ(int(int32(attr.cqe)))
	if err != nil {
		return refuse("ibv_create_cq", err)
	}
	cq := &completionQueue{impl: provider.Unwrap(made), CQ: made, owned: owned{d}, c: allocate[C.struct_weft_cq](), channel: findChannel(attr.channel)}
	if ch := cq.channel; ch != nil {
		ch.addUsers(1)
		cq.impl.OnNotify(func() { ch.queue.Push(&cq.untaken, cq) })
	}
	ex := &cq.c.ex
	ex.context, ex.channel, ex.cqe, ex.handle = c, attr.channel, C.int(made.Size()), enter(&completionQueues, cq.c, cq)
	d.events.watch(made, &cq.subject, unsafe.Pointer(cq.c))
	*out = cq.c
	return 0
}

//export weft_ibv_resize_cq
func weft_ibv_resize_cq(c *C.struct_ibv_cq, size C.int) C.int {
	cq := findCQ(c)
	if cq == nil {
		return unknown("ibv_resize_cq")
	}
	err := cq.Resize(int(size))
	c.cqe = C.int(cq.Size())
	return refuse("ibv_resize_cq", err)
}

// refuse logs an overflow once, whoever meets it first.
func (cq *completionQueue) refuse(err error) C.int {
	if errors.Is(err, syscall.EOVERFLOW) && cq.overflowed.Swap(true) {
		return C.int(syscall.EOVERFLOW)
	}
	return refuse("ibv_poll_cq", err)
}

func (cq *completionQueue) close() error {
	if err := cq.Close(); err != nil {
		return err
	}
	cq.device.events.forget(cq.CQ)
	if ch := cq.channel; ch != nil {
		ch.queue.Discard(&cq.untaken, nil)
		ch.addUsers(-1)
	}
	return nil
}

//export weft_ibv_destroy_cq
func weft_ibv_destroy_cq(c *C.struct_ibv_cq) C.int {
	const call = "ibv_destroy_cq"
	cq := findCQ(c)
	if cq == nil {
		return unknown(call)
	}
	if err := cq.close(); err != nil {
		return refuse(call, err)
	}
	cq.notifications.Await(call, "ibv_ack_cq_events")
	cq.receipts.Await(call, "ibv_ack_async_event")
	release(&completionQueues, c.handle, c)
	return 0
}

func (cq *completionQueue) abandon() error {
	return abandon(&completionQueues, cq.c.ex.handle, cq.c, cq.close())
}
