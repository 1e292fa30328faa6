//go:build dropin

package rdmacm

// #include <stdlib.h>
// #include "engine.h"
import "C"

import (
	"syscall"
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/dropin/internal/cmid"
)

var channels bridge.Table[cmid.Channel]

// onChannel does the work of a call, and returns its errno.
func onChannel(call string, c *C.struct_weft_cm_channel, work func(*cmid.Channel) error) C.int {
	if c != nil {
		if channel := channels.Get(uint32(c.handle), unsafe.Pointer(c)); channel != nil {
			return refuse(call, work(channel))
		}
	}
	return refuse(call, bridge.ErrUnknownObject)
}

//export weft_rdma_create_event_channel
func weft_rdma_create_event_channel(c *C.struct_weft_cm_channel) C.int {
	channel, err := cmid.NewChannel()
	if err == nil {
		c.channel.fd, c.handle = C.int(channel.FD()), C.uint32_t(channels.Add(unsafe.Pointer(c), channel))
	}
	return refuse("rdma_create_event_channel", err)
}

//export weft_rdma_destroy_event_channel
func weft_rdma_destroy_event_channel(c *C.struct_weft_cm_channel) C.int {
	return onChannel("rdma_destroy_event_channel", c, func(channel *cmid.Channel) error {
		channels.Remove(uint32(c.handle), unsafe.Pointer(c))
		channel.Close()
		return nil
	})
}

//export weft_rdma_migrate_id
func weft_rdma_migrate_id(c *C.struct_weft_cm_id, to *C.struct_weft_cm_channel) C.int {
	const call = "rdma_migrate_id"
	var channel *cmid.Channel
	if errno := onChannel(call, to, func(found *cmid.Channel) error { channel = found; return nil }); errno != 0 {
		return errno
	}
	return onID(call, c, func(id *identifier) error {
		c.id.channel = &to.channel
		id.Migrate(channel)
		id.receipts.Await(call, "rdma_ack_cm_event")
		return nil
	})
}

//export weft_rdma_write_cm_event
func weft_rdma_write_cm_event(c *C.struct_weft_cm_id, kind, status C.int, argument C.uint64_t) C.int {
	return onID("rdma_write_cm_event", c, func(id *identifier) error {
		id.Post(cmid.Kind(kind), int(status), uint64(argument))
		return nil
	})
}

//export weft_rdma_get_cm_event
func weft_rdma_get_cm_event(c *C.struct_weft_cm_channel, handle C.uint32_t, out *C.struct_weft_cm_event) C.int {
	channel := channels.Get(uint32(handle), unsafe.Pointer(c))
	if channel == nil {
		return C.int(syscall.EBADF) // the shim says why, unless the program exits first
	} else if out == nil {
		return 0
	}
	return C.int(bridge.Errno(channel.Take(func(event *cmid.Event) {
		recipient := event.Recipient().Owner.(*identifier)
		recipient.receipts.Expect()
		id := recipient
		if event.Kind == cmid.ConnectRequest {
			id = register(newRequest(recipient.c, c), event.ID)
			out.event.listen_id = &recipient.c.id
			id.ShowRoute(event.Route)
		}
		out.recipient = recipient.c
		out.event.id, out.event.event, out.event.status = &id.c.id, uint32(event.Kind), C.int(event.Status)
		showParams(out, event)
	})))
}

//export weft_rdma_ack_cm_event
func weft_rdma_ack_cm_event(recipient *C.struct_weft_cm_id) C.int {
	return onID("rdma_ack_cm_event", recipient, func(id *identifier) error { id.receipts.Acknowledge(1); return nil })
}

func newRequest(listener *C.struct_weft_cm_id, channel *C.struct_weft_cm_channel) *C.struct_weft_cm_id {
	c := (*C.struct_weft_cm_id)(C.malloc(C.sizeof_struct_weft_cm_id))
	clear(unsafe.Slice((*byte)(unsafe.Pointer(c)), C.sizeof_struct_weft_cm_id))
	c.id.channel, c.default_pd = &channel.channel, listener.default_pd
	// The context may be a small number, which Go does not tolerate in a pointer.
	*(*uintptr)(unsafe.Pointer(&c.id.context)) = *(*uintptr)(unsafe.Pointer(&listener.id.context))
	c.id.ps, c.id.qp_type = listener.id.ps, listener.id.qp_type
	return c
}

func showParams(out *C.struct_weft_cm_event, event *cmid.Event) {
	param := unsafe.Pointer(&out.event.param)
	conn, ud := (*C.struct_rdma_conn_param)(param), (*C.struct_rdma_ud_param)(param)
	switch event.Kind {
	case cmid.ConnectRequest, cmid.ConnectResponse, cmid.Established, cmid.Rejected, cmid.Unreachable:
		// The two structures begin alike.
		room := unsafe.Slice((*byte)(&out.private_data[0]), C.UINT8_MAX)
		conn.private_data, conn.private_data_len = unsafe.Pointer(&room[0]), C.uint8_t(copy(room, event.PrivateData))
	default:
		*(*uint64)(param) = event.Cookie // a join's private_data, or the argument of rdma_write_cm_event
	}
	if out.event.id.qp_type == C.IBV_QPT_UD {
		if event.Dest.LID != 0 {
			ud.ah_attr, ud.qp_num, ud.qkey = ahAttr(event.Route.Source, event.Dest), C.uint32_t(event.QPN), C.uint32_t(event.QKey)
		}
		return
	}
	conn.responder_resources, conn.initiator_depth = C.uint8_t(event.IRD), C.uint8_t(event.ORD)
	conn.retry_count, conn.rnr_retry_count, conn.qp_num = C.uint8_t(event.RetryCount), C.uint8_t(event.RNRRetry), C.uint32_t(event.QPN)
}
