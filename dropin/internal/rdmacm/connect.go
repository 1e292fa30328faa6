//go:build dropin

package rdmacm

// #include "engine.h"
import "C"

import (
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/dropin/internal/cmid"
	"github.com/weft-rdma/weft/dropin/internal/ibv"
	"github.com/weft-rdma/weft/verbs"
)

func bytesOf(data unsafe.Pointer, length C.uint8_t) []byte {
	if data == nil {
		return nil
	}
	return C.GoBytes(data, C.int(length))
}

func paramsOf(c *C.struct_rdma_conn_param) *cmid.Params {
	if c == nil {
		return nil
	}
	params := &cmid.Params{
		IRD: int(c.responder_resources), ORD: int(c.initiator_depth),
		RetryCount: uint8(c.retry_count), RNRRetry: uint8(c.rnr_retry_count), QPN: uint32(c.qp_num),
	}
	if c.private_data_len > 0 { // or else the pointer may be rubbish
		params.PrivateData = bytesOf(c.private_data, c.private_data_len)
	}
	return params
}

//export weft_rdma_listen
func weft_rdma_listen(c *C.struct_weft_cm_id) C.int {
	return onID("rdma_listen", c, (*identifier).Listen)
}

//export weft_rdma_connect
func weft_rdma_connect(c *C.struct_weft_cm_id, param *C.struct_rdma_conn_param) C.int {
	return onID("rdma_connect", c, func(id *identifier) error { return id.Connect(paramsOf(param)) })
}

//export weft_rdma_establish
func weft_rdma_establish(c *C.struct_weft_cm_id) C.int {
	return onID("rdma_establish", c, (*identifier).Establish)
}

//export weft_rdma_accept
func weft_rdma_accept(c *C.struct_weft_cm_id, param *C.struct_rdma_conn_param) C.int {
	return onID("rdma_accept", c, func(id *identifier) error { return id.Accept(paramsOf(param)) })
}

//export weft_rdma_reject
func weft_rdma_reject(c *C.struct_weft_cm_id, data unsafe.Pointer, length C.uint8_t) C.int {
	return onID("rdma_reject", c, func(id *identifier) error { return id.Reject(bytesOf(data, length)) })
}

//export weft_rdma_notify
func weft_rdma_notify(c *C.struct_weft_cm_id, event C.int) C.int {
	return onID("rdma_notify", c, func(id *identifier) error {
		if event != C.IBV_EVENT_COMM_EST {
			return invalid("event %d is not IBV_EVENT_COMM_EST", event)
		}
		return id.Notify()
	})
}

//export weft_rdma_disconnect
func weft_rdma_disconnect(c *C.struct_weft_cm_id, eventIsDue *C.bool) C.int {
	return onID("rdma_disconnect", c, func(id *identifier) error {
		due, err := id.Disconnect()
		*eventIsDue = C.bool(due)
		return err
	})
}

//export weft_rdma_create_qp
func weft_rdma_create_qp(c *C.struct_weft_cm_id) C.int {
	return onID("rdma_create_qp", c, func(id *identifier) error {
		if qp := id.QP(); qp != nil {
			return id.Prepare(qp)
		}
		return bridge.ErrUnknownObject
	})
}

//export weft_rdma_destroy_qp
func weft_rdma_destroy_qp(c *C.struct_weft_cm_id) C.int {
	return onID("rdma_destroy_qp", c, func(id *identifier) error { id.ReleaseQP(); return nil })
}

//export weft_rdma_init_qp_attr
func weft_rdma_init_qp_attr(c *C.struct_weft_cm_id, out *C.struct_ibv_qp_attr, outMask *C.int) C.int {
	return onID("rdma_init_qp_attr", c, func(id *identifier) error {
		if out == nil || outMask == nil {
			return invalid("the attributes or their mask is NULL")
		}
		attr, mask, err := id.QPAttr(verbs.State(min(out.qp_state, C.IBV_QPS_UNKNOWN)))
		if err != nil {
			return err
		}
		*outMask = C.int(ibv.PutQPAttr(unsafe.Pointer(out), attr, mask))
		out.ah_attr = ahAttr(id.Route().Source, attr.Dest)
		return nil
	})
}
