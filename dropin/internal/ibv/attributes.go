//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"unsafe"

	"github.com/weft-rdma/weft/verbs"
)

var attributeBits = map[C.int]verbs.AttrMask{
	C.IBV_QP_STATE: verbs.AttrState, C.IBV_QP_PORT: verbs.AttrPort, C.IBV_QP_PKEY_INDEX: verbs.AttrPKeyIndex,
	C.IBV_QP_ACCESS_FLAGS: verbs.AttrAccess, C.IBV_QP_QKEY: verbs.AttrQKey, C.IBV_QP_AV: verbs.AttrDest,
	C.IBV_QP_DEST_QPN: verbs.AttrDestQPN, C.IBV_QP_PATH_MTU: verbs.AttrMTU,
	C.IBV_QP_RQ_PSN: verbs.AttrRecvPSN, C.IBV_QP_SQ_PSN: verbs.AttrSendPSN,
	C.IBV_QP_MAX_DEST_RD_ATOMIC: verbs.AttrIRD, C.IBV_QP_MAX_QP_RD_ATOMIC: verbs.AttrORD,
	C.IBV_QP_MIN_RNR_TIMER: verbs.AttrMinRNRTimer, C.IBV_QP_RNR_RETRY: verbs.AttrRNRRetry,
	C.IBV_QP_TIMEOUT: verbs.AttrTimeout, C.IBV_QP_RETRY_CNT: verbs.AttrRetryCount,
	C.IBV_QP_EN_SQD_ASYNC_NOTIFY: verbs.AttrNotifyDrained, C.IBV_QP_CUR_STATE: 0,
}

func translateMask(attr *C.struct_ibv_qp_attr, c C.int) (mask verbs.AttrMask, err error) {
	for bit, selected := range attributeBits {
		if c&bit != 0 {
			mask, c = mask|selected, c&^bit
		}
	}
	if attr.en_sqd_async_notify == 0 {
		mask &^= verbs.AttrNotifyDrained
	}
	if c != 0 {
		err = unsupported("the device lacks the attributes %#x: it has no alternate paths, resizing or rate limits", c)
	}
	return mask, err
}

//export weft_ibv_modify_qp
func weft_ibv_modify_qp(c *C.struct_ibv_qp, attr *C.struct_ibv_qp_attr, bits C.int) C.int {
	qp := findQP(c)
	if qp == nil {
		return unknown("ibv_modify_qp")
	}
	mask, err := translateMask(attr, bits)
	if err != nil {
		return refuse("ibv_modify_qp", err)
	}
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if state := qp.Attr().State; bits&C.IBV_QP_CUR_STATE != 0 && attr.cur_qp_state != uint32(state) {
		return refuse("ibv_modify_qp", invalid("QP %#06x is in %v, and cur_qp_state is %d", qp.Num(), state, attr.cur_qp_state))
	}
	err = qp.Modify(verbs.QPAttr{
		State: verbs.State(min(attr.qp_state, 255)), Port: int(attr.port_num), PKeyIndex: int(attr.pkey_index),
		Access: verbs.Access(attr.qp_access_flags), QKey: uint32(attr.qkey),
		Dest: destination(&attr.ah_attr), DestQPN: uint32(attr.dest_qp_num), MTU: decodeMTU(attr.path_mtu),
		RecvPSN: uint32(attr.rq_psn), SendPSN: uint32(attr.sq_psn), IRD: int(attr.max_dest_rd_atomic), ORD: int(attr.max_rd_atomic),
		MinRNRTimer: uint8(attr.min_rnr_timer), RNRRetry: uint8(attr.rnr_retry), Timeout: uint8(attr.timeout), RetryCount: uint8(attr.retry_cnt),
	}, mask)
	if err != nil {
		return refuse("ibv_modify_qp", err)
	}
	if mask&verbs.AttrDest != 0 {
		qp.path = attr.ah_attr
	}
	if mask&verbs.AttrState != 0 {
		if c.state = attr.qp_state; c.state == C.IBV_QPS_RESET {
			qp.purgeCompletions()
		}
	}
	return 0
}

// pathTo returns the program's own words for dest, unless the connection manager has set that.
func (qp *queuePair) pathTo(dest verbs.AHAttr, port int) C.struct_ibv_ah_attr {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if destination(&qp.path) == dest {
		return qp.path
	}
	path := C.struct_ibv_ah_attr{dlid: C.uint16_t(dest.LID), port_num: C.uint8_t(port)}
	if dest.GID != (verbs.GID{}) {
		path.is_global, path.grh.dgid = 1, dest.GID
	}
	return path
}

func encodeAttr(a verbs.QPAttr) C.struct_ibv_qp_attr {
	return C.struct_ibv_qp_attr{
		qp_state: uint32(a.State), cur_qp_state: uint32(a.State), port_num: C.uint8_t(a.Port), pkey_index: C.uint16_t(a.PKeyIndex),
		qp_access_flags: C.uint(a.Access), qkey: C.uint32_t(a.QKey), dest_qp_num: C.uint32_t(a.DestQPN), path_mtu: encodeMTU(a.MTU),
		rq_psn: C.uint32_t(a.RecvPSN), sq_psn: C.uint32_t(a.SendPSN), max_dest_rd_atomic: C.uint8_t(a.IRD), max_rd_atomic: C.uint8_t(a.ORD),
		min_rnr_timer: C.uint8_t(a.MinRNRTimer), rnr_retry: C.uint8_t(a.RNRRetry), timeout: C.uint8_t(a.Timeout), retry_cnt: C.uint8_t(a.RetryCount),
	}
}

//export weft_ibv_query_qp
func weft_ibv_query_qp(c *C.struct_ibv_qp, attr *C.struct_ibv_qp_attr, init *C.struct_ibv_qp_init_attr) C.int {
	qp := findQP(c)
	if qp == nil {
		return unknown("ibv_query_qp")
	}
	a := qp.Attr()
	c.state = uint32(a.State)
	*attr = encodeAttr(a)
	attr.cap, attr.ah_attr = qp.capacity(), qp.pathTo(a.Dest, a.Port)
	if init != nil {
		// The program may have passed rubbish, which a store of a pointer would show to the collector.
		clear(unsafe.Slice((*byte)(unsafe.Pointer(init)), unsafe.Sizeof(*init)))
		init.send_cq, init.recv_cq, init.srq, init.cap, init.qp_type = c.send_cq, c.recv_cq, c.srq, attr.cap, c.qp_type
		init.sq_sig_all = C.int(qp.alwaysSignalled / C.IBV_SEND_SIGNALED)
	}
	return 0
}
