package bridge

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/settings"
)

// A program that retries in a loop gets no more than so many lines about one call.
const maxLines = 10

// ErrUnknownObject is the error of a structure that a [Table] lacks.
var ErrUnknownObject = provider.Errorf(syscall.EBADF, "the object is NULL, has been destroyed, or was inherited over fork")

// Errno returns the errno that stands for err, which may be nil.
func Errno(err error) syscall.Errno {
	var errno syscall.Errno
	switch {
	case err == nil, errors.As(err, &errno):
		return errno
	case errors.Is(err, errors.ErrUnsupported):
		return syscall.EOPNOTSUPP
	case errors.Is(err, net.ErrClosed):
		return syscall.EBADF
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		return syscall.ETIMEDOUT
	}
	return syscall.EIO
}

// Refuse returns the errno of a call that has failed with err, which may be nil, and
// logs the cause. Asking for what is absent is how programs probe, and is no misuse.
func Refuse(call string, err error) syscall.Errno {
	errno := Errno(err)
	if errno == syscall.EOPNOTSUPP {
		return Decline(call, err)
	}
	if errno != 0 {
		Report(call, err)
	}
	return errno
}

// Decline is Refuse for what a correct program may well meet. It logs only under WEFT_LOG=debug.
func Decline(call string, err error) syscall.Errno {
	if err != nil && strings.EqualFold(settings.Text("WEFT_LOG"), "debug") {
		Report(call, err)
	}
	return Errno(err)
}

// Report writes one line to standard error, unless WEFT_LOG is off.
func Report(call string, cause error) { standardError.report(call, cause) }

var standardError = reporter{out: os.Stderr}

type reporter struct {
	out io.Writer

	mu    sync.Mutex
	lines map[string]int
}

func (r *reporter) report(call string, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.lines[call] == maxLines || strings.EqualFold(settings.Text("WEFT_LOG"), "off") {
		return
	}
	if r.lines == nil {
		r.lines = map[string]int{}
	}
	text := strings.TrimPrefix(cause.Error(), "verbs: ")
	if r.lines[call]++; r.lines[call] == maxLines {
		text += " (no more will be logged for this call)"
	}
	fmt.Fprintf(r.out, "weft: %s: %s\n", call, text)
}
