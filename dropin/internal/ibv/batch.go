//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"slices"
	"syscall"
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

// A batch is the room in which ibv_wr_complete translates. The shim's lock guards it.
type batch struct {
	list    []verbs.SendWR
	buffers []verbs.SGE
}

func (b *batch) makeRoom(requests []C.struct_ibv_send_wr) {
	buffers := 0
	for i := range requests {
		buffers += int(requests[i].num_sge)
	}
	b.list, b.buffers = slices.Grow(b.list[:0], len(requests))[:len(requests)], slices.Grow(b.buffers[:0], buffers)[:buffers]
}

// forget drops the pointers to the program's memory, which may be unmapped and become Go's.
func (b *batch) forget() {
	clear(b.list)
	clear(b.buffers)
}

var batchMistakes = [...]error{
	C.WEFT_TOO_MANY_REQUESTS: provider.Errorf(syscall.ENOMEM, "the batch has more requests than the send queue has room for"),
	C.WEFT_TOO_MANY_BUFFERS:  invalid("a request has more buffers than max_send_sge"),
	C.WEFT_TOO_MUCH_INLINE:   invalid("a request has more inline data than max_inline_data"),
	C.WEFT_NO_REQUEST_BEGUN:  invalid("an ibv_wr_set call came before any request"),
}

// A batch that is refused must post nothing, since the program may post it all again.
//
//export weft_ibv_wr_complete
func weft_ibv_wr_complete(c *C.struct_ibv_qp, first *C.struct_ibv_send_wr, count C.uint, mistake C.int) C.int {
	if count == 1 && mistake == C.WEFT_NO_MISTAKE {
		return weft_ibv_post_send(c, first, nil)
	}
	qp, err := findQP(c), batchMistakes[mistake]
	switch {
	case qp == nil:
		err = bridge.ErrUnknownObject
	case err != nil || count == 0:
	default:
		err = qp.postBatch(unsafe.Slice(first, count))
	}
	return refuse("ibv_wr_complete", err)
}

func (qp *queuePair) postBatch(requests []C.struct_ibv_send_wr) error {
	qp.batch.makeRoom(requests)
	defer qp.batch.forget()
	list, free, binds := qp.batch.list, qp.batch.buffers, false
	for i := range requests {
		var err error
		if c := &requests[i]; c.opcode == C.IBV_WR_BIND_MW {
			list[i].Op, binds = verbs.OpBind, true
			err = qp.postBindWith(c, provider.CheckOnly)
		} else {
			list[i].SGL, free = free[:c.num_sge], free[c.num_sge:]
			err = qp.translateSend(&list[i], c)
		}
		if err != nil {
			return err
		}
	}
	if !binds {
		return qp.impl.PostBatch(list)
	}
	// Each bind is a call of its own, so the check and the posting are apart.
	err := qp.impl.CheckBatch(list)
	if err == nil {
		_, err = qp.postSends(&requests[0])
	}
	return err
}
