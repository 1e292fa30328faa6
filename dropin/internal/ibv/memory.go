//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

type domain struct {
	*verbs.PD
	owned
	c *C.struct_ibv_pd
}

type memoryRegion struct {
	*verbs.MR
	owned
	c      *C.struct_ibv_mr
	access C.uint
}

var (
	domains bridge.Table[domain]
	regions bridge.Table[memoryRegion]
)

func findPD(c *C.struct_ibv_pd) *domain {
	if c == nil {
		return nil
	}
	return domains.Get(uint32(c.handle), unsafe.Pointer(c))
}

func findMR(c *C.struct_ibv_mr) *memoryRegion {
	if c == nil {
		return nil
	}
	return regions.Get(uint32(c.handle), unsafe.Pointer(c))
}

//export weft_ibv_alloc_pd
func weft_ibv_alloc_pd(c *C.struct_ibv_context, out **C.struct_ibv_pd) C.int {
	d := findDevice(c)
	if d == nil {
		return unknown("ibv_alloc_pd")
	}
	made, err := d.NewPD()
	if err != nil {
		return refuse("ibv_alloc_pd", err)
	}
	pd := &domain{made, owned{d}, allocate[C.struct_ibv_pd]()}
	pd.c.context, pd.c.handle = c, enter(&domains, pd.c, pd)
	*out = pd.c
	return 0
}

//export weft_ibv_dealloc_pd
func weft_ibv_dealloc_pd(c *C.struct_ibv_pd) C.int {
	pd := findPD(c)
	if pd == nil {
		return unknown("ibv_dealloc_pd")
	}
	err := pd.Close()
	if err == nil {
		release(&domains, c.handle, c)
	}
	return refuse("ibv_dealloc_pd", err)
}

func (pd *domain) abandon() error { return abandon(&domains, pd.c.handle, pd.c, pd.Close()) }

// Go must not hold a pointer into the first page, or outside any address space.
const (
	firstAddress = 4096
	endOfMemory  = 1 << 56
)

func addressable(address, length uint64) bool {
	return address-firstAddress < endOfMemory && length < endOfMemory
}

// memory returns the program's bytes, which are addressable, and perhaps not mapped.
func memory(address, length uint64) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&address)), length)
}

// shifts knows the regions that have an address of their own, which local requests use too.
type shifts struct {
	count atomic.Int32
	byKey sync.Map // what to add to such an address
}

func (s *shifts) translate(lkey uint32, address uint64) uint64 {
	if s.count.Load() != 0 {
		address += s.find(lkey)
	}
	return address
}

func (s *shifts) find(lkey uint32) uint64 {
	shift, _ := s.byKey.Load(lkey)
	offset, _ := shift.(uint64)
	return offset
}

// set notes a region's offset, in place of any that its key had.
func (s *shifts) set(lkey uint32, offset uint64) {
	if offset == 0 {
		if _, had := s.byKey.LoadAndDelete(lkey); had {
			s.count.Add(-1)
		}
	} else if _, had := s.byKey.Swap(lkey, offset); !had {
		s.count.Add(1)
	}
}

// register makes a region, which replaces old unless that is nil.
func (pd *domain) register(old *verbs.MR, address, length, iova uint64, access C.uint) (mr *verbs.MR, err error) {
	// HUGETLB is a hint. The optional bits are defined as ones that a device may ignore.
	const ignored = C.IBV_ACCESS_OPTIONAL_RANGE | C.IBV_ACCESS_HUGETLB | C.IBV_ACCESS_ZERO_BASED
	var buf []byte
	switch {
	case access&C.IBV_ACCESS_ON_DEMAND != 0:
		return nil, unsupported("the device has no on-demand paging")
	case length == 0:
	case !addressable(address, length):
		return nil, provider.Errorf(syscall.EFAULT, "there are no %d bytes at %#x", length, address)
	default:
		buf = memory(address, length)
	}
	if access&C.IBV_ACCESS_ZERO_BASED != 0 {
		iova = 0
	}
	if rights := verbs.Access(access &^ ignored); old == nil {
		mr, err = pd.RegisterAt(buf, iova, rights)
	} else {
		mr, err = pd.Reregister(old, buf, iova, rights)
	}
	if err == nil {
		pd.device.shifts.set(mr.LKey(), address-iova)
	}
	return mr, err
}

func (mr *memoryRegion) describe(pd *domain, address C.uintptr_t, length C.size_t) {
	c := mr.c
	c.context, c.pd, c.length, c.lkey, c.rkey = pd.c.context, pd.c, length, C.uint32_t(mr.LKey()), C.uint32_t(mr.RKey())
	*(*C.uintptr_t)(unsafe.Pointer(&c.addr)) = address
}

//export weft_ibv_reg_mr
func weft_ibv_reg_mr(c *C.struct_ibv_pd, address C.uintptr_t, length C.size_t, iova C.uint64_t, access C.uint, out **C.struct_ibv_mr) C.int {
	pd := findPD(c)
	if pd == nil {
		return unknown("ibv_reg_mr")
	}
	made, err := pd.register(nil, uint64(address), uint64(length), uint64(iova), access)
	if err != nil {
		return refuse("ibv_reg_mr", err)
	}
	mr := &memoryRegion{made, pd.owned, allocate[C.struct_ibv_mr](), access}
	mr.describe(pd, address, length)
	mr.c.handle = enter(&regions, mr.c, mr)
	*out = mr.c
	return 0
}

// The region keeps its keys, as on Mellanox's adapters: programs rely on that.
//
//export weft_ibv_rereg_mr
func weft_ibv_rereg_mr(c *C.struct_ibv_mr, flags C.int, newPD *C.struct_ibv_pd, address C.uintptr_t, length C.size_t, access C.uint) C.int {
	const call = "ibv_rereg_mr"
	mr := findMR(c)
	if mr == nil {
		return unknown(call)
	}
	if flags&^C.IBV_REREG_MR_FLAGS_SUPPORTED != 0 {
		return refuse(call, invalid("the flags %#x are unknown", flags))
	}
	iova := uint64(address)
	if flags&C.IBV_REREG_MR_CHANGE_TRANSLATION == 0 {
		address, length, iova = *(*C.uintptr_t)(unsafe.Pointer(&c.addr)), c.length, mr.Addr()
	}
	if flags&C.IBV_REREG_MR_CHANGE_ACCESS == 0 {
		access = mr.access
	}
	if flags&C.IBV_REREG_MR_CHANGE_PD == 0 {
		newPD = c.pd
	}
	pd := findPD(newPD)
	if pd == nil || pd.device != mr.device {
		return refuse(call, invalid("the PD is not one of the region's context"))
	}
	made, err := pd.register(mr.MR, uint64(address), uint64(length), iova, access)
	if err != nil {
		return refuse(call, err)
	}
	mr.MR, mr.access = made, access
	mr.describe(pd, address, length)
	return 0
}

//export weft_ibv_dereg_mr
func weft_ibv_dereg_mr(c *C.struct_ibv_mr) C.int {
	mr := findMR(c)
	if mr == nil {
		return unknown("ibv_dereg_mr")
	}
	err := mr.Deregister()
	if err == nil {
		mr.device.shifts.set(mr.LKey(), 0)
		release(&regions, c.handle, c)
	}
	return refuse("ibv_dereg_mr", err)
}

func (mr *memoryRegion) abandon() error { return abandon(&regions, mr.c.handle, mr.c, mr.Deregister()) }
