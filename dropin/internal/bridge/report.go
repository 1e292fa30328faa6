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
	"time"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/settings"
)

// A program that retries in a loop gets no more than so many lines about one call.
const maxLines = 10

// maxQueued bounds the lines that wait for a standard error that takes none.
const maxQueued = 256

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

// ReportLater is Report for a caller that must not block. [Exit] waits for the line.
func ReportLater(call string, cause error) { standardError.reportLater(call, cause) }

var standardError = reporter{out: settings.Stderr}

type reporter struct {
	out io.Writer

	mu      sync.Mutex // never held while writing
	lines   map[string]int
	queued  []string
	dropped int
	written chan struct{} // closed when the queue has been written; nil if it was already
}

func (r *reporter) report(call string, cause error) {
	if line := r.admit(call, cause); line != "" {
		fmt.Fprint(r.out, line)
	}
}

// admit returns the line to write, if there is to be one.
func (r *reporter) admit(call string, cause error) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.lines[call] == maxLines || strings.EqualFold(settings.Text("WEFT_LOG"), "off") {
		return ""
	}
	if r.lines == nil {
		r.lines = map[string]int{}
	}
	text := strings.TrimPrefix(cause.Error(), "verbs: ")
	if r.lines[call]++; r.lines[call] == maxLines {
		text += " (no more will be logged for this call)"
	}
	return fmt.Sprintf("weft: %s: %s\n", call, text)
}

func (r *reporter) reportLater(call string, cause error) {
	line := r.admit(call, cause)
	if line == "" {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.queued) == maxQueued {
		r.dropped++
		return
	}
	r.queued = append(r.queued, line)
	if r.written == nil {
		r.written = make(chan struct{})
		go r.writeQueued()
	}
}

func (r *reporter) writeQueued() {
	for lines := r.takeQueued(); lines != nil; lines = r.takeQueued() {
		for _, line := range lines {
			fmt.Fprint(r.out, line)
		}
	}
}

func (r *reporter) takeQueued() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	lines := r.queued
	if r.dropped > 0 {
		lines = append(lines, fmt.Sprintf("weft: %d more lines were dropped, since standard error was full\n", r.dropped))
	}
	if r.queued, r.dropped = nil, 0; lines == nil {
		close(r.written)
		r.written = nil
	}
	return lines
}

// flush waits for the queued lines.
func (r *reporter) flush(limit time.Duration) {
	r.mu.Lock()
	written := r.written
	r.mu.Unlock()
	if written != nil {
		select {
		case <-written:
		case <-time.After(limit):
		}
	}
}
