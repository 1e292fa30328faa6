//go:build dropin

package ibv

// #include "engine.h"
import "C"

import (
	"cmp"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/hosted"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

// An openDevice is an ibv_context.
type openDevice struct {
	*verbs.Device
	c      *C.struct_weft_context
	retire func()
	events asyncEvents
	shifts shifts

	commandFD int // takes no commands, but programs duplicate it and set its flags
}

var openDevices bridge.Table[openDevice]

func init() {
	bridge.OnExit(func() {
		for d := range openDevices.All() {
			provider.Unwrap(d.Device).Flush()
		}
	})
}

func findDevice(c *C.struct_ibv_context) *openDevice {
	if c == nil {
		return nil
	}
	var whole *C.struct_weft_context
	offset := unsafe.Offsetof(whole.verbs) + unsafe.Offsetof(whole.verbs.context)
	whole = (*C.struct_weft_context)(unsafe.Add(unsafe.Pointer(c), -int(offset)))
	return openDevices.Get(uint32(whole.handle), unsafe.Pointer(whole))
}

// Device returns the device of a struct ibv_context, or nil.
func Device(context unsafe.Pointer) *verbs.Device {
	if d := findDevice((*C.struct_ibv_context)(context)); d != nil {
		return d.Device
	}
	return nil
}

// This is never freed, so a program may keep a device after freeing its list, as many do.
// It is a global because leak checkers look at those, and not at Go's heap.
var deviceStorage []C.struct_weft_device

var listedDevices = sync.OnceValue(func() (list []*C.struct_ibv_device) {
	names := verbs.Devices()
	deviceStorage = allocateArray[C.struct_weft_device](len(names))
	for i, name := range names {
		c := &deviceStorage[i].device
		c.node_type, c.transport_type = C.IBV_NODE_CA, C.IBV_TRANSPORT_IB
		node := fmt.Sprint("uverbs", i)
		setText(c.name[:], name)
		setText(c.dev_name[:], node)
		setText(c.dev_path[:], "/sys/class/infiniband_verbs/"+node)
		setText(c.ibdev_path[:], "/sys/class/infiniband/"+name)
		list = append(list, c)
	}
	return list
})

//export weft_ibv_get_device_list
func weft_ibv_get_device_list(list ***C.struct_ibv_device, count *C.int) C.int {
	devices := listedDevices()
	terminated := allocateArray[*C.struct_ibv_device](len(devices) + 1)
	*list, *count = &terminated[0], C.int(copy(terminated, devices))
	return 0
}

func open(device *C.struct_ibv_device) (*verbs.Device, error) {
	if device == nil {
		return nil, bridge.ErrUnknownObject
	}
	return verbs.Open(C.GoString(&device.name[0]))
}

//export weft_ibv_get_device_guid
func weft_ibv_get_device_guid(device *C.struct_ibv_device, guid *C.__be64) C.int {
	d, err := open(device)
	if err == nil {
		*guid = C.__be64(swap64(d.Attr().GUID))
		err = d.Close()
	}
	return refuse("ibv_get_device_guid", err)
}

//export weft_ibv_open_device
func weft_ibv_open_device(device *C.struct_ibv_device, out **C.struct_weft_context) C.int {
	opened, err := open(device)
	if err != nil {
		return refuse("ibv_open_device", err)
	}
	d := &openDevice{Device: opened}
	if err := d.openDescriptors(); err != nil {
		_ = opened.Close() // nothing can be using it
		return refuse("ibv_open_device", err)
	}
	d.retire = bridge.Count(func() bridge.Counters { return bridge.Counters{Verbs: opened.Counters()} })
	d.c = allocate[C.struct_weft_context]()
	c := &d.c.verbs.context
	c.device, c.cmd_fd, c.async_fd, c.num_comp_vectors = device, C.int(d.commandFD), C.int(d.events.queue.FD()), completionVectors
	d.c.handle = enter(&openDevices, d.c, d)
	*out = d.c
	return 0
}

func (d *openDevice) openDescriptors() (err error) {
	if d.commandFD, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return os.NewSyscallError("eventfd", err)
	}
	hosted.MarkShared(d.commandFD)
	if err = d.events.start(d.Device); err != nil {
		unix.Close(d.commandFD)
	}
	return err
}

// As the kernel does, this destroys whatever the program has left.
//
//export weft_ibv_close_device
func weft_ibv_close_device(c *C.struct_ibv_context) C.int {
	d := findDevice(c)
	if d == nil {
		return unknown("ibv_close_device")
	}
	if err := d.closeLeftovers(); err != nil {
		return refuse("ibv_close_device", err)
	}
	if err := d.Close(); err != nil {
		return refuse("ibv_close_device", err)
	}
	d.retire()
	d.events.queue.Close()
	unix.Close(d.commandFD)
	release(&openDevices, d.c.handle, d.c)
	return 0
}

// A child is an object that belongs to an opened device.
type child[T any] interface {
	*T
	belongsTo(*openDevice) bool
	abandon() error
}

// owned is embedded in each child.
type owned struct{ device *openDevice }

func (o *owned) belongsTo(d *openDevice) bool { return o.device == d }

// abandonAll closes the objects, and leaves their structures allocated, as libibverbs does.
func abandonAll[T any, P child[T]](d *openDevice, table *bridge.Table[T]) error {
	for object := range table.All() {
		if P(object).belongsTo(d) {
			if err := P(object).abandon(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (d *openDevice) closeLeftovers() error {
	return cmp.Or(
		abandonAll(d, &queuePairs), abandonAll(d, &windows), abandonAll(d, &regions), abandonAll(d, &addressHandles),
		abandonAll(d, &sharedQueues), abandonAll(d, &completionQueues), abandonAll(d, &domains),
	)
}
