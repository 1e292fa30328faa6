//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"math/bits"
	"slices"
	"syscall"
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/inventory"
	"github.com/weft-rdma/weft/verbs"
)

// Programs spread their CQs over the vectors. Here they are all alike.
const completionVectors = 64

// As on an adapter, the table has room for more GIDs than the port has, and the rest are empty.
const gidTableLen = 8

// The encodings of InfiniBand's PortInfo.
const (
	physicalPolling  = 2
	physicalLinkUp   = 5
	oneVirtualLane   = 1
	pageSizesFrom4K  = 0xFFFFF000
	smallestMTUShift = 8
)

func encodeMTU(bytes int) uint32 { return uint32(max(bits.Len(uint(bytes))-smallestMTUShift, 0)) }

func decodeMTU(code uint32) int {
	if code < C.IBV_MTU_256 || code > C.IBV_MTU_4096 {
		return int(code) // which the device refuses
	}
	return 1 << (code + smallestMTUShift - 1)
}

//export weft_ibv_query_device
func weft_ibv_query_device(c *C.struct_ibv_context, out *C.struct_ibv_device_attr) C.int {
	d := findDevice(c)
	if d == nil {
		return unknown("ibv_query_device")
	}
	a := d.Attr()
	guid := C.__be64(swap64(a.GUID))
	*out = C.struct_ibv_device_attr{
		node_guid: guid, sys_image_guid: guid, vendor_id: C.uint32_t(a.VendorID), vendor_part_id: C.uint32_t(a.PartID),
		max_mr_size: C.uint64_t(a.MaxMRSize), page_size_cap: pageSizesFrom4K,
		device_cap_flags: C.IBV_DEVICE_CURR_QP_STATE_MOD | C.IBV_DEVICE_PORT_ACTIVE_EVENT | C.IBV_DEVICE_SYS_IMAGE_GUID |
			C.IBV_DEVICE_RC_RNR_NAK_GEN | C.IBV_DEVICE_SRQ_RESIZE | C.IBV_DEVICE_MEM_WINDOW | C.IBV_DEVICE_MEM_WINDOW_TYPE_2B,
		max_qp: C.int(a.MaxQP), max_qp_wr: C.int(a.MaxWR), max_sge: C.int(a.MaxSGE), max_sge_rd: C.int(a.MaxSGE),
		max_cq: C.int(a.MaxCQ), max_cqe: C.int(a.MaxCQE), max_mr: C.int(a.MaxMR), max_mw: C.int(a.MaxMR),
		max_pd: C.int(a.MaxPD), max_ah: C.int(a.MaxAH),
		max_qp_rd_atom: C.int(a.MaxReads), max_qp_init_rd_atom: C.int(a.MaxReads), max_res_rd_atom: C.int(a.MaxReads * a.MaxQP),
		atomic_cap:    C.IBV_ATOMIC_HCA,
		max_mcast_grp: C.int(a.MaxMulticastGroups), max_mcast_qp_attach: C.int(a.MaxQP),
		max_total_mcast_qp_attach: C.int(a.MaxMulticastGroups * a.MaxQP),
		max_srq:                   C.int(a.MaxSRQ), max_srq_wr: C.int(a.MaxWR), max_srq_sge: C.int(a.MaxSGE),
		max_pkeys: 1, phys_port_cnt: C.uint8_t(a.Ports),
	}
	setText(out.fw_ver[:], a.Firmware)
	return 0
}

func findPort(c *C.struct_ibv_context, port C.uint32_t) (verbs.PortAttr, error) {
	d := findDevice(c)
	if d == nil {
		return verbs.PortAttr{}, bridge.ErrUnknownObject
	}
	return d.Port(int(port))
}

//export weft_ibv_query_port
func weft_ibv_query_port(c *C.struct_ibv_context, port C.uint32_t, out *C.struct_ibv_port_attr) C.int {
	a, err := findPort(c, port)
	if err != nil {
		return refuse("ibv_query_port", err)
	}
	*out = C.struct_ibv_port_attr{
		state: uint32(a.State), max_mtu: encodeMTU(a.MTU), active_mtu: encodeMTU(a.MTU), max_msg_sz: C.uint32_t(a.MaxMessage),
		gid_tbl_len: gidTableLen, pkey_tbl_len: C.uint16_t(len(a.PKeys)), lid: C.uint16_t(a.LID),
		max_vl_num: oneVirtualLane, active_width: C.uint8_t(inventory.SoftwareRate.WidthCode()), active_speed: C.uint8_t(inventory.SoftwareRate.SpeedCode()),
		phys_state: physicalLinkUp, link_layer: C.IBV_LINK_LAYER_INFINIBAND,
	}
	if a.State == verbs.PortDown {
		out.phys_state = physicalPolling
	}
	return 0
}

func gidEntry(gid verbs.GID, port, index C.uint32_t) C.struct_ibv_gid_entry {
	return C.struct_ibv_gid_entry{gid: gid, gid_index: index, port_num: port, gid_type: C.IBV_GID_TYPE_IB}
}

//export weft_ibv_query_gid
func weft_ibv_query_gid(c *C.struct_ibv_context, port, index C.uint32_t, out *C.struct_ibv_gid_entry) C.int {
	a, err := findPort(c, port)
	switch {
	case err != nil:
	case int(index) < len(a.GIDs):
		*out = gidEntry(a.GIDs[index], port, index)
	case index < gidTableLen:
		return C.int(syscall.ENODATA) // which a program that walks the table meets
	default:
		err = invalid("port %d has no GID at index %d; from index 0 it has %v", port, int32(index), a.GIDs)
	}
	return refuse("ibv_query_gid", err)
}

//export weft_ibv_query_gid_table
func weft_ibv_query_gid_table(c *C.struct_ibv_context, entries unsafe.Pointer, room, entrySize C.size_t, count *C.size_t) C.int {
	d := findDevice(c)
	if d == nil {
		return unknown("ibv_query_gid_table")
	}
	*count = 0
	for port := 1; port <= d.Attr().Ports; port++ {
		a, _ := d.Port(port) // it exists
		for index, gid := range a.GIDs {
			if *count == room {
				return refuse("ibv_query_gid_table", invalid("the device has more than %d GIDs", room))
			}
			*(*C.struct_ibv_gid_entry)(unsafe.Add(entries, *count*entrySize)) = gidEntry(gid, C.uint32_t(port), C.uint32_t(index))
			*count++
		}
	}
	return 0
}

//export weft_ibv_query_pkey
func weft_ibv_query_pkey(c *C.struct_ibv_context, port C.uint32_t, index C.int, out *C.__be16) C.int {
	a, err := findPort(c, port)
	if err == nil && uint(index) >= uint(len(a.PKeys)) {
		err = invalid("port %d has no P_Key at index %d; it has %d", port, index, len(a.PKeys))
	}
	if err == nil {
		*out = C.__be16(swap16(a.PKeys[index]))
	}
	return refuse("ibv_query_pkey", err)
}

//export weft_ibv_get_pkey_index
func weft_ibv_get_pkey_index(c *C.struct_ibv_context, port C.uint32_t, pkey C.__be16, index *C.int) C.int {
	a, err := findPort(c, port)
	if *index = C.int(slices.Index(a.PKeys, swap16(uint16(pkey)))); err == nil && *index < 0 {
		return decline("ibv_get_pkey_index", invalid("port %d has no P_Key %#x", port, swap16(uint16(pkey))))
	}
	return refuse("ibv_get_pkey_index", err)
}
