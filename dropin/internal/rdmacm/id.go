//go:build dropin

// Package rdmacm is librdmacm on package cmid: it translates C's structures.
package rdmacm

// #include "engine.h"
import "C"

import (
	"errors"
	"syscall"
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/dropin/internal/cmid"
	"github.com/weft-rdma/weft/dropin/internal/ibv"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

// An identifier joins the program's structure and the state behind it.
type identifier struct {
	*cmid.ID
	c        *C.struct_weft_cm_id
	receipts bridge.Receipts
}

var identifiers bridge.Table[identifier]

func register(c *C.struct_weft_cm_id, state *cmid.ID) *identifier {
	id := &identifier{ID: state, c: c}
	state.Owner = id
	c.handle = C.uint32_t(identifiers.Add(unsafe.Pointer(c), id))
	return id
}

// QP implements [cmid.Owner]. Some programs set the field themselves.
func (id *identifier) QP() *verbs.QP {
	if id.c.id.qp == nil {
		return nil
	}
	return ibv.QP(unsafe.Pointer(id.c.id.qp))
}

// FindQP implements [cmid.Owner].
func (*identifier) FindQP(num uint32) *verbs.QP { return ibv.QPByNumber(num) }

// ShowQPState implements [cmid.Owner]. It does for the queue pair's structure what ibv_modify_qp would have.
func (id *identifier) ShowQPState() {
	if qp := id.QP(); qp != nil {
		id.c.id.qp.state = uint32(qp.Attr().State)
	}
}

// ForgetQP implements [cmid.Owner].
func (id *identifier) ForgetQP() { id.c.id.qp = nil }

// onID does the work of a call, and returns its errno.
func onID(call string, c *C.struct_weft_cm_id, work func(*identifier) error) C.int {
	if c != nil {
		if id := identifiers.Get(uint32(c.handle), unsafe.Pointer(c)); id != nil {
			return refuse(call, work(id))
		}
	}
	return refuse(call, bridge.ErrUnknownObject)
}

func refuse(call string, err error) C.int {
	// Programs look for a port or an address by trying, and disconnect whatever they clean up.
	for _, ordinary := range []error{syscall.EADDRINUSE, syscall.EADDRNOTAVAIL, syscall.EISCONN, cmid.ErrNotConnected} {
		if errors.Is(err, ordinary) {
			return C.int(bridge.Decline(call, err))
		}
	}
	return C.int(bridge.Refuse(call, err))
}

func invalid(format string, args ...any) error {
	return provider.Errorf(syscall.EINVAL, format, args...)
}

//export weft_rdma_report
func weft_rdma_report(call, cause *C.char) C.int {
	bridge.Report(C.GoString(call), errors.New(C.GoString(cause)))
	return 0
}

func spaceOf(id *C.struct_rdma_cm_id) (provider.PortSpace, error) {
	switch {
	case id.ps != C.RDMA_PS_TCP && id.ps != C.RDMA_PS_UDP && id.ps != C.RDMA_PS_IPOIB && id.ps != C.RDMA_PS_IB:
		return 0, invalid("there is no port space %#x", id.ps)
	case id.qp_type == C.IBV_QPT_UD:
		return provider.SpaceUDP, nil
	case id.ps == C.RDMA_PS_IB:
		return provider.SpaceIB, nil
	}
	return provider.SpaceTCP, nil
}

//export weft_rdma_create_id
func weft_rdma_create_id(c *C.struct_weft_cm_id) C.int {
	return onChannel("rdma_create_id", (*C.struct_weft_cm_channel)(unsafe.Pointer(c.id.channel)), func(channel *cmid.Channel) error {
		space, err := spaceOf(&c.id)
		if err != nil {
			return err
		}
		device := ibv.Device(unsafe.Pointer(c.default_pd.context))
		if device == nil {
			return invalid("the program has closed the device context, which is librdmacm's")
		}
		register(c, cmid.New(device, channel, space))
		return nil
	})
}

//export weft_rdma_destroy_id
func weft_rdma_destroy_id(c *C.struct_weft_cm_id) C.int {
	return onID("rdma_destroy_id", c, func(id *identifier) error {
		id.Destroy()
		id.receipts.Await("rdma_destroy_id", "rdma_ack_cm_event")
		if !identifiers.Remove(uint32(c.handle), unsafe.Pointer(c)) {
			return bridge.ErrUnknownObject
		}
		return nil
	})
}

//export weft_rdma_set_option
func weft_rdma_set_option(c *C.struct_weft_cm_id, level, name C.int, value unsafe.Pointer, length C.size_t) C.int {
	return onID("rdma_set_option", c, func(id *identifier) error {
		size := C.size_t(C.sizeof_int)
		if name == C.RDMA_OPTION_ID_TOS || name == C.RDMA_OPTION_ID_ACK_TIMEOUT {
			size = 1
		}
		switch {
		case level == C.RDMA_OPTION_IB && name == C.RDMA_OPTION_IB_PATH:
			return provider.Errorf(syscall.EOPNOTSUPP, "there is one path, which rdma_resolve_route finds")
		case level != C.RDMA_OPTION_ID || name < 0 || name > C.RDMA_OPTION_ID_ACK_TIMEOUT:
			return provider.Errorf(syscall.ENOSYS, "there is no option %d at level %d", name, level)
		case value == nil || length != size:
			return invalid("option %d takes %d bytes, and was given %d at %p", name, size, length, value)
		case name == C.RDMA_OPTION_ID_REUSEADDR:
			return id.SetReuseAddr(*(*C.int)(value) != 0)
		case name == C.RDMA_OPTION_ID_AFONLY:
			return id.SetV6Only(*(*C.int)(value) != 0)
		case name == C.RDMA_OPTION_ID_ACK_TIMEOUT:
			return id.SetAckTimeout(*(*uint8)(value))
		}
		id.SetTOS(*(*uint8)(value))
		return nil
	})
}
