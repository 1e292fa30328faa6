//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"slices"
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/verbs"
)

type addressHandle struct {
	verbs.AH
	owned
	c *C.struct_ibv_ah
}

var addressHandles bridge.Table[addressHandle]

func findAH(c *C.struct_ibv_ah) *addressHandle {
	if c == nil {
		return nil
	}
	return addressHandles.Get(uint32(c.handle), unsafe.Pointer(c))
}

func destination(attr *C.struct_ibv_ah_attr) verbs.AHAttr {
	dest := verbs.AHAttr{LID: uint16(attr.dlid)}
	if attr.is_global != 0 {
		dest.GID, dest.GIDIndex = attr.grh.dgid, int(attr.grh.sgid_index)
	}
	return dest
}

//export weft_ibv_create_ah
func weft_ibv_create_ah(c *C.struct_ibv_pd, attr *C.struct_ibv_ah_attr, out **C.struct_ibv_ah) C.int {
	pd := findPD(c)
	if pd == nil {
		return unknown("ibv_create_ah")
	}
	if _, err := pd.device.Port(int(attr.port_num)); err != nil {
		return refuse("ibv_create_ah", err)
	}
	made, err := pd.NewAH(destination(attr))
	if err != nil {
		return refuse("ibv_create_ah", err)
	}
	ah := &addressHandle{made, pd.owned, allocate[C.struct_ibv_ah]()}
	ah.c.context, ah.c.pd, ah.c.handle = c.context, c, enter(&addressHandles, ah.c, ah)
	*out = ah.c
	return 0
}

//export weft_ibv_init_ah_from_wc
func weft_ibv_init_ah_from_wc(c *C.struct_ibv_context, port C.uint32_t, wc *C.struct_ibv_wc, grh *C.struct_ibv_grh, out *C.struct_ibv_ah_attr) C.int {
	a, err := findPort(c, port)
	if err != nil {
		return refuse("ibv_init_ah_from_wc", err)
	}
	*out = C.struct_ibv_ah_attr{dlid: wc.slid, sl: wc.sl, src_path_bits: wc.dlid_path_bits, port_num: C.uint8_t(port)}
	if wc.wc_flags&C.IBV_WC_GRH != 0 {
		const flowBits = 20
		flow := swap32(uint32(grh.version_tclass_flow))
		out.is_global, out.grh = 1, C.struct_ibv_global_route{
			dgid: grh.sgid, sgid_index: C.uint8_t(max(slices.Index(a.GIDs, grh.dgid), 0)), // a group is not in the table
			flow_label: C.uint32_t(flow % (1 << flowBits)), traffic_class: C.uint8_t(flow >> flowBits), hop_limit: grh.hop_limit,
		}
	}
	return 0
}

//export weft_ibv_destroy_ah
func weft_ibv_destroy_ah(c *C.struct_ibv_ah) C.int {
	ah := findAH(c)
	if ah == nil {
		return unknown("ibv_destroy_ah")
	}
	err := ah.Close()
	if err == nil {
		release(&addressHandles, c.handle, c)
	}
	return refuse("ibv_destroy_ah", err)
}

func (ah *addressHandle) abandon() error {
	return abandon(&addressHandles, ah.c.handle, ah.c, ah.Close())
}
