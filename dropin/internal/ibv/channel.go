//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/spin"
)

// A program whose last event was found by polling in ibv_get_cq_event is trusted to come
// back there for so many armings. If it sleeps elsewhere, those events can be 2 ms late.
const trustedArmings = 4

type completionChannel struct {
	queue *bridge.Queue[*completionQueue]
	c     *C.struct_weft_channel

	mu sync.Mutex // guards c's refcnt

	armed     [2]atomic.Pointer[completionQueue] // the latest, as a rule one for sends and one for receives
	trust     atomic.Int32
	attending sync.Mutex
	waiter    spin.Waiter
}

var completionChannels bridge.Table[completionChannel]

func findChannel(c *C.struct_ibv_comp_channel) *completionChannel {
	if c == nil {
		return nil
	}
	return completionChannels.Get(uint32((*C.struct_weft_channel)(unsafe.Pointer(c)).handle), unsafe.Pointer(c))
}

//export weft_ibv_create_comp_channel
func weft_ibv_create_comp_channel(c *C.struct_ibv_context, out **C.struct_ibv_comp_channel) C.int {
	if findDevice(c) == nil {
		return unknown("ibv_create_comp_channel")
	}
	queue, err := bridge.NewQueue[*completionQueue]()
	if err != nil {
		return refuse("ibv_create_comp_channel", err)
	}
	ch := &completionChannel{queue: queue, c: allocate[C.struct_weft_channel]()}
	ch.c.channel.context, ch.c.channel.fd, ch.c.handle = c, C.int(queue.FD()), enter(&completionChannels, ch.c, ch)
	*out = &ch.c.channel
	return 0
}

func (ch *completionChannel) addUsers(count C.int) C.int {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.c.channel.refcnt += count
	return ch.c.channel.refcnt
}

//export weft_ibv_destroy_comp_channel
func weft_ibv_destroy_comp_channel(c *C.struct_ibv_comp_channel) C.int {
	ch := findChannel(c)
	if ch == nil {
		return unknown("ibv_destroy_comp_channel")
	}
	if users := ch.addUsers(0); users > 0 {
		return refuse("ibv_destroy_comp_channel", provider.Errorf(syscall.EBUSY, "the channel is still used by %d CQ(s), which must be destroyed first", users))
	}
	ch.queue.Close()
	release(&completionChannels, ch.c.handle, ch.c)
	return 0
}

//export weft_ibv_get_cq_event
func weft_ibv_get_cq_event(c *C.struct_ibv_comp_channel, out **C.struct_ibv_cq) C.int {
	ch := findChannel(c)
	if ch == nil {
		return unknown("ibv_get_cq_event")
	} else if out == nil {
		ch.attend()
		return 0
	}
	cq, ok := ch.queue.Pop(func(cq *completionQueue) { cq.notifications.Expect() })
	if !ok {
		return C.int(syscall.EAGAIN)
	}
	*out = (*C.struct_ibv_cq)(unsafe.Pointer(cq.c))
	return 0
}

//export weft_ibv_ack_cq_events
func weft_ibv_ack_cq_events(c *C.struct_ibv_cq, count C.uint) C.int {
	cq := findCQ(c)
	if cq == nil {
		return unknown("ibv_ack_cq_events")
	}
	cq.notifications.Acknowledge(int(count))
	return 0
}

//export weft_ibv_req_notify_cq
func weft_ibv_req_notify_cq(c *C.struct_ibv_cq, solicitedOnly C.int) C.int {
	cq := findCQ(c)
	if cq == nil {
		return unknown("ibv_req_notify_cq")
	}
	// The standard would have Arm, but UCX polls, arms and sleeps, as Mellanox's adapters allow.
	if err := cq.impl.Watch(solicitedOnly != 0); err != nil {
		return cq.refuse(err)
	}
	if cq.channel == nil || !cq.channel.willAttend(cq) {
		cq.impl.Rest()
	}
	return 0
}

// willAttend reports whether attend is likely to come next.
func (ch *completionChannel) willAttend(cq *completionQueue) bool {
	if latest := ch.armed[0].Load(); latest != cq {
		ch.armed[0].Store(cq)
		if dropped := ch.armed[1].Swap(latest); dropped != nil && dropped != cq {
			dropped.impl.Rest()
		}
	}
	return ch.trust.Load() > 0 && ch.trust.Add(-1) >= 0
}

// attend polls briefly for a caller that is about to sleep, as CQ.Wait does. An event that
// the device's goroutine brings takes two wake-ups, which is over ten times as long.
func (ch *completionChannel) attend() {
	if ch.queue.Len() > 0 || !ch.attending.TryLock() {
		return
	}
	defer ch.attending.Unlock()
	eachArmed := func(do func(provider.CQ)) {
		for i := range ch.armed {
			if cq := ch.armed[i].Load(); cq != nil {
				do(cq.impl)
			}
		}
	}
	poll := func() bool {
		eachArmed(func(cq provider.CQ) { _, _ = cq.Poll(nil) }) // its error is for ibv_poll_cq
		return ch.queue.Len() > 0
	}
	if flags, _ := unix.FcntlInt(uintptr(ch.queue.FD()), unix.F_GETFL, 0); flags&unix.O_NONBLOCK == 0 && ch.waiter.Wait(poll) {
		ch.trust.Store(trustedArmings)
		return
	}
	ch.trust.Store(0)
	eachArmed(provider.CQ.Rest)
}
