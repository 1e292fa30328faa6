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

type window struct {
	*verbs.MW
	owned
	c *C.struct_ibv_mw
}

var windows bridge.Table[window]

func findMW(c *C.struct_ibv_mw) *window {
	if c == nil {
		return nil
	}
	return windows.Get(uint32(c.handle), unsafe.Pointer(c))
}

//export weft_ibv_alloc_mw
func weft_ibv_alloc_mw(c *C.struct_ibv_pd, typ C.uint, out **C.struct_ibv_mw) C.int {
	pd := findPD(c)
	if pd == nil {
		return unknown("ibv_alloc_mw")
	}
	made, err := pd.NewMW(verbs.MWType(min(typ, 255)))
	if err != nil {
		return refuse("ibv_alloc_mw", err)
	}
	mw := &window{made, pd.owned, allocate[C.struct_ibv_mw]()}
	*mw.c = C.struct_ibv_mw{context: c.context, pd: c, rkey: C.uint32_t(made.RKey()), _type: uint32(typ), handle: enter(&windows, mw.c, mw)}
	*out = mw.c
	return 0
}

//export weft_ibv_dealloc_mw
func weft_ibv_dealloc_mw(c *C.struct_ibv_mw) C.int {
	mw := findMW(c)
	if mw == nil {
		return unknown("ibv_dealloc_mw")
	}
	err := mw.Close()
	if err == nil {
		release(&windows, c.handle, c)
	}
	return refuse("ibv_dealloc_mw", err)
}

func (mw *window) abandon() error { return abandon(&windows, mw.c.handle, mw.c, mw.Close()) }

//export weft_ibv_bind_mw
func weft_ibv_bind_mw(c *C.struct_ibv_qp, mw *C.struct_ibv_mw, bind *C.struct_ibv_mw_bind) C.int {
	qp := findQP(c)
	if qp == nil {
		return unknown("ibv_bind_mw")
	}
	return refuse("ibv_bind_mw", qp.bind(mw, &bind.bind_info, verbs.Bind{ID: uint64(bind.wr_id), Flags: qp.sendFlags(bind.send_flags)}))
}

// bindFields is the bind_mw of a struct ibv_send_wr.
type bindFields struct {
	mw   *C.struct_ibv_mw
	rkey uint32
	info C.struct_ibv_mw_bind_info
}

func (qp *queuePair) postBind(wr *C.struct_ibv_send_wr) error { return qp.postBindWith(wr, 0) }

func (qp *queuePair) postBindWith(wr *C.struct_ibv_send_wr, flags verbs.SendFlags) error {
	fields := (*bindFields)(unsafe.Pointer(&wr.anon1))
	return qp.bind(fields.mw, &fields.info, verbs.Bind{ID: uint64(wr.wr_id), Flags: qp.sendFlags(wr.send_flags) | flags, RKey: fields.rkey})
}

func (qp *queuePair) bind(c *C.struct_ibv_mw, info *C.struct_ibv_mw_bind_info, bind verbs.Bind) error {
	mw, mr := findMW(c), findMR(info.mr)
	var region *verbs.MR
	switch {
	case mw == nil || mr == nil && info.length > 0:
		return bridge.ErrUnknownObject
	case info.length > 0:
		region, bind.Buf = mr.MR, qp.device.buffer(uint64(info.addr), uint64(info.length), mr.LKey())
	}
	bind.ZeroBased = info.mw_access_flags&C.IBV_ACCESS_ZERO_BASED != 0
	bind.Access = verbs.Access(info.mw_access_flags) & verbs.RemoteAccess
	key, err := qp.PostBind(mw.MW, region, bind)
	if err == nil && bind.Flags&provider.CheckOnly == 0 && c._type == C.IBV_MW_TYPE_1 { // the program keeps the key of the other type
		c.rkey = C.uint32_t(key)
	}
	return err
}
