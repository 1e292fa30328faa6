//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"context"
	"sync"
	"syscall"
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/verbs"
)

// Most programs never read their events. Beyond so many, new ones are dropped.
const maxAsyncEvents = 1 << 16

var eventTypes = map[verbs.EventKind]uint32{
	verbs.EventCQOverflow:     C.IBV_EVENT_CQ_ERR,
	verbs.EventQPFatal:        C.IBV_EVENT_QP_FATAL,
	verbs.EventQPRequestError: C.IBV_EVENT_QP_REQ_ERR,
	verbs.EventQPAccessError:  C.IBV_EVENT_QP_ACCESS_ERR,
	verbs.EventEstablished:    C.IBV_EVENT_COMM_EST,
	verbs.EventSQDrained:      C.IBV_EVENT_SQ_DRAINED,
	verbs.EventSRQLimit:       C.IBV_EVENT_SRQ_LIMIT_REACHED,
	verbs.EventLastWQE:        C.IBV_EVENT_QP_LAST_WQE_REACHED,
	verbs.EventPortError:      C.IBV_EVENT_PORT_ERR,
	verbs.EventPortActive:     C.IBV_EVENT_PORT_ACTIVE,
}

// A subject is an object that events can concern.
type subject struct {
	element  uintptr // its C structure
	receipts bridge.Receipts
	events   bridge.Backlog[asyncEvent]
}

type asyncEvent struct {
	typ     uint32
	subject *subject // nil for a port
	port    int
}

// asyncEvents passes a device's events to its async_fd.
type asyncEvents struct {
	queue   *bridge.Queue[asyncEvent]
	ofPorts bridge.Backlog[asyncEvent]

	mu       sync.Mutex
	subjects map[any]*subject // by their objects of package verbs
}

func (e *asyncEvents) start(device *verbs.Device) (err error) {
	if e.queue, err = bridge.NewQueue[asyncEvent](); err != nil {
		return err
	}
	e.subjects = map[any]*subject{}
	go func() {
		for {
			event, err := device.NextEvent(context.Background())
			if err != nil {
				return
			}
			logMisuse(event)
			e.pass(event)
		}
	}()
	return nil
}

func logMisuse(event verbs.Event) {
	switch event.Kind {
	case verbs.EventQPRequestError, verbs.EventQPAccessError:
		bridge.Report("the peer's ibv_post_send", event.Err)
	case verbs.EventCQOverflow:
		for cq := range completionQueues.All() {
			if cq.CQ == event.CQ {
				cq.refuse(event.Err)
			}
		}
	default:
		decline("ibv_get_async_event", event.Err)
	}
}

func (e *asyncEvents) pass(event verbs.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	passed := asyncEvent{typ: eventTypes[event.Kind], port: event.Port}
	switch {
	case event.QP != nil:
		passed.subject = e.subjects[event.QP]
	case event.CQ != nil:
		passed.subject = e.subjects[event.CQ]
	case event.SRQ != nil:
		passed.subject = e.subjects[event.SRQ]
	}
	if passed.subject == nil && event.Port == 0 || e.queue.Len() >= maxAsyncEvents {
		return
	}
	backlog := &e.ofPorts
	if passed.subject != nil {
		backlog = &passed.subject.events
	}
	e.queue.Push(backlog, passed)
}

func (e *asyncEvents) watch(object any, s *subject, c unsafe.Pointer) {
	e.mu.Lock()
	defer e.mu.Unlock()
	s.element, e.subjects[object] = uintptr(c), s
}

// forget drops the events of an object that has been closed.
func (e *asyncEvents) forget(object any) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if s := e.subjects[object]; s != nil {
		e.queue.Discard(&s.events, nil)
	}
	delete(e.subjects, object)
}

//export weft_ibv_get_async_event
func weft_ibv_get_async_event(c *C.struct_ibv_context, out *C.struct_ibv_async_event) C.int {
	d := findDevice(c)
	if d == nil {
		return unknown("ibv_get_async_event")
	} else if out == nil {
		return 0
	}
	d.events.mu.Lock()
	defer d.events.mu.Unlock()
	event, ok := d.events.queue.Pop(nil)
	if !ok {
		return C.int(syscall.EAGAIN)
	}
	element := uintptr(event.port)
	if s := event.subject; s != nil {
		s.receipts.Expect()
		element = s.element
	}
	out.event_type, *(*uintptr)(unsafe.Pointer(&out.element)) = event.typ, element
	return 0
}

//export weft_ibv_ack_async_event
func weft_ibv_ack_async_event(event *C.struct_ibv_async_event) C.int {
	var s *subject
	switch element := unsafe.Pointer(&event.element); event.event_type {
	case C.IBV_EVENT_PORT_ERR, C.IBV_EVENT_PORT_ACTIVE:
		return 0
	case C.IBV_EVENT_CQ_ERR:
		if cq := findCQ(*(**C.struct_ibv_cq)(element)); cq != nil {
			s = &cq.subject
		}
	case C.IBV_EVENT_SRQ_LIMIT_REACHED:
		if srq := findSRQ(*(**C.struct_ibv_srq)(element)); srq != nil {
			s = &srq.subject
		}
	default:
		if qp := findQP(*(**C.struct_ibv_qp)(element)); qp != nil {
			s = &qp.subject
		}
	}
	if s == nil {
		return unknown("ibv_ack_async_event")
	}
	s.receipts.Acknowledge(1)
	return 0
}
