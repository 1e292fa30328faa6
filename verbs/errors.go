package verbs

import (
	"net"
	"syscall"

	"github.com/weft-rdma/weft/internal/provider"
)

// Errors to test for with errors.Is.
var (
	// ErrQueueFull means that a queue has no room until a completion frees some,
	// or that the device has its limit of some object.
	ErrQueueFull error = syscall.ENOMEM

	// ErrBusy means that an object cannot be closed while another uses it.
	ErrBusy error = syscall.EBUSY

	// ErrClosed means that the object has been closed.
	ErrClosed = net.ErrClosed
)

func invalid(format string, args ...any) error {
	return provider.Errorf(syscall.EINVAL, "verbs: "+format, args...)
}
