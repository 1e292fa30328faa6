package pingpong

import (
	"fmt"
	"slices"
	"time"

	"github.com/weft-rdma/weft/verbs"
)

// DefaultPort is the TCP port of the control connection.
const DefaultPort = 18515

// Limits on [Options].
const (
	MaxSize       = 1 << 30
	MaxQueuePairs = sharedRecords - 1
)

// Options are one end's settings. They do not travel, so the user gives both ends
// the same Type, Shared, QueuePairs, Size and Iterations.
type Options struct {
	Type       verbs.QPType
	Shared     bool // receives come from a shared receive queue
	QueuePairs int  // 1 unless Shared

	Device   string
	Port     int // of the device
	GIDIndex int // of the GID to tell the peer; negative for none
	MTU      int

	Size       int
	Iterations int // on all queue pairs together
	RecvDepth  int

	Events  bool          // sleep on the CQ's notifications
	Check   bool          // check the data of every message
	Timeout time.Duration // how long the peer may stay silent

	// ShowLocal and ShowRemote, unless nil, get each end's queue pairs as soon as they are known.
	ShowLocal, ShowRemote func([]verbs.Endpoint)
}

// Validate finds what is wrong with the options, so that nobody waits for a peer
// first. It makes the objects of a run on trial, since the device has limits too.
func (o Options) Validate() error {
	switch {
	case o.Size > MaxSize:
		return fmt.Errorf("the size (-s) is %d; the limit is %d", o.Size, MaxSize)
	case o.Iterations < 1:
		return fmt.Errorf("the number of iterations (-n) is %d; give at least 1", o.Iterations)
	case o.QueuePairs < 1 || o.QueuePairs > MaxQueuePairs:
		return fmt.Errorf("the number of queue pairs (-q) is %d; choose from 1 to %d", o.QueuePairs, MaxQueuePairs)
	case o.RecvDepth < o.QueuePairs:
		return fmt.Errorf("the receive depth (-r) is %d; give at least %d, one for each queue pair", o.RecvDepth, o.QueuePairs)
	case !slices.Contains([]int{256, 512, 1024, 2048, 4096}, o.MTU):
		return fmt.Errorf("the MTU (-m) is %d; choose 256, 512, 1024, 2048 or 4096", o.MTU)
	}
	q, err := openQueues(o, verbs.Config{})
	if err != nil {
		return err
	}
	return q.close()
}

// suit checks the options against the device and its port.
func (o Options) suit(device verbs.DeviceAttr, port verbs.PortAttr) error {
	switch {
	case o.GIDIndex >= len(port.GIDs):
		return fmt.Errorf("the GID index (-g) is %d; the last of %s is %d", o.GIDIndex, device.Name, len(port.GIDs)-1)
	case o.Type == verbs.UD && o.Size > port.MTU:
		return fmt.Errorf("the size (-s) is %d; a datagram holds at most the port's MTU, %d", o.Size, port.MTU)
	case o.RecvDepth > device.MaxWR:
		return fmt.Errorf("the receive depth (-r) is %d; the limit of %s is %d", o.RecvDepth, device.Name, device.MaxWR)
	}
	return nil
}

// records returns how many records each end sends.
func (o Options) records() int {
	if o.Shared {
		return sharedRecords
	}
	return 1
}

// headroom returns how far into a receive its message lands.
func (o Options) headroom() int {
	if o.Type == verbs.UD {
		return verbs.GRHLen
	}
	return 0
}
