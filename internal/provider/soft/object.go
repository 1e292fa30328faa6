package soft

import (
	"errors"
	"net"
	"syscall"

	"github.com/weft-rdma/weft/internal/provider"
)

type kind uint8

const (
	kindPD kind = iota
	kindCQ
	kindSRQ
	kindQP
	kindAH
	kindMR
	kindMW
	kinds
)

var (
	kindNames  = [kinds]string{"PD", "CQ", "SRQ", "queue pair", "address handle", "region", "window"}
	kindLimits = [kinds]int{maxPD, maxObjects, maxObjects, maxQP, maxObjects, maxObjects, maxObjects}
)

// An object knows what it depends on, and what depends on it. The device's lock guards that.
type object struct {
	device  *device
	kind    kind
	closed  bool
	parents []*object
	users   [kinds]int32
}

// admit counts a new object, which keeps its parents open. It needs the device's lock.
func (d *device) admit(o *object, k kind, parents ...*object) error {
	if d.closed {
		return errClosed("device")
	}
	for _, parent := range parents {
		if parent.device != d {
			return invalid("the %s belongs to another opened device", kindNames[parent.kind])
		} else if parent.closed {
			return errClosed(kindNames[parent.kind])
		}
	}
	if d.counts[k] == kindLimits[k] {
		return full("the device has its limit of %d %ss", kindLimits[k], kindNames[k])
	}
	d.counts[k]++
	*o = object{device: d, kind: k, parents: parents}
	for _, parent := range parents {
		parent.users[k]++
	}
	return nil
}

func (d *device) open(o *object, k kind, parents ...*object) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.admit(o, k, parents...)
}

// beginClose marks the object closed, if nothing uses it. finishClose must follow.
func (o *object) beginClose() error {
	o.device.mu.Lock()
	defer o.device.mu.Unlock()
	if o.closed {
		return errClosed(kindNames[o.kind])
	}
	for k, count := range o.users {
		if count > 0 {
			return busy("the %s is still used by %d %s(s), which must be closed first", kindNames[o.kind], count, kindNames[k])
		}
	}
	o.closed = true
	return nil
}

func (o *object) isClosed() bool {
	o.device.mu.Lock()
	defer o.device.mu.Unlock()
	return o.closed
}

// finishClose lets the object's parents be closed.
func (o *object) finishClose() {
	o.device.mu.Lock()
	defer o.device.mu.Unlock()
	o.device.counts[o.kind]--
	for _, parent := range o.parents {
		parent.users[o.kind]--
	}
}

func (o *object) close() error {
	err := o.beginClose()
	if err == nil {
		o.finishClose()
	}
	return err
}

func refused(kind error, format string, args ...any) error {
	return provider.Errorf(kind, "verbs: "+format, args...)
}

func invalid(format string, args ...any) error { return refused(syscall.EINVAL, format, args...) }
func busy(format string, args ...any) error    { return refused(syscall.EBUSY, format, args...) }
func full(format string, args ...any) error    { return refused(syscall.ENOMEM, format, args...) }
func errClosed(what string) error              { return refused(net.ErrClosed, "the %s is closed", what) }

func unsupported(format string, args ...any) error {
	return refused(errors.ErrUnsupported, format, args...)
}

// inRange checks a size or a count that a caller gave.
func inRange(name string, value, least, most int) error {
	if value < least || value > most {
		return invalid("%s is %d; it must be from %d to %d", name, value, least, most)
	}
	return nil
}
