package sock

import (
	"errors"
	"net"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
)

const acceptRetry = 20 * time.Millisecond

// Serve passes each connection to handle, until accept fails with
// net.ErrClosed. It outlasts a shortage of descriptors.
func Serve[Conn any](accept func() (Conn, error), handle func(Conn)) {
	spare.keep()
	for {
		switch c, err := hosted.Marked(accept()); {
		case err == nil:
			handle(c)
		case errors.Is(err, net.ErrClosed):
			return
		case !errors.Is(err, syscall.EMFILE) || !spare.lend():
			time.Sleep(acceptRetry)
		}
	}
}

// A caller that is never accepted cannot tell a process with no descriptor left
// from a stopped one, and would wait for ever. So the process keeps one in
// reserve, with which to accept the caller and turn it away.
var spare reserve

type reserve struct {
	mu   sync.Mutex
	fd   int
	held bool
}

func (r *reserve) keep() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.held {
		var err error
		r.fd, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
		if r.held = err == nil; errors.Is(err, syscall.EMFILE) {
			time.AfterFunc(acceptRetry, r.keep)
		}
		hosted.Mark(r.fd)
	}
}

// lend frees the descriptor for a moment, and reports whether there was one.
func (r *reserve) lend() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.held {
		return false
	}
	r.held = false
	unix.Close(r.fd)
	time.AfterFunc(acceptRetry, r.keep)
	return true
}
