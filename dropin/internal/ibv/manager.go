//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"sync"
	"unsafe"

	"github.com/weft-rdma/weft/verbs"
)

var numbered sync.Map // of *verbs.QP, by Num

// QPByNumber returns a queue pair of any context, or nil.
func QPByNumber(num uint32) *verbs.QP {
	if qp, ok := numbered.Load(num); ok {
		return qp.(*verbs.QP)
	}
	return nil
}

// PutQPAttr fills in a struct ibv_qp_attr, but for its ah_attr, and returns the mask for ibv_modify_qp.
func PutQPAttr(c unsafe.Pointer, attr verbs.QPAttr, mask verbs.AttrMask) (bits int) {
	*(*C.struct_ibv_qp_attr)(c) = encodeAttr(attr)
	for bit, selected := range attributeBits {
		if mask&selected != 0 {
			bits |= int(bit)
		}
	}
	return bits
}
