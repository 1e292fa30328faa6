package sock

import (
	"os"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// An Event is what a [Poller] waits for.
type Event uint32

// Errors and hang-ups count as either event.
const (
	Readable Event = unix.EPOLLIN
	Writable Event = unix.EPOLLOUT
)

// A Poller calls handlers, on one goroutine, for as long as their sockets are
// ready. It is a private epoll descriptor on which Go's netpoller waits.
type Poller struct {
	event Event
	fd    int
	file  *os.File
	done  chan struct{}

	mu       sync.Mutex
	handlers map[int32]func()
}

// NewPoller starts a poller for one kind of event.
func NewPoller(event Event) (*Poller, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	_ = unix.SetNonblock(fd, true) // makes NewFile register it; cannot fail on a fresh descriptor
	p := &Poller{
		event: event, fd: fd, file: os.NewFile(uintptr(fd), "epoll"),
		done: make(chan struct{}), handlers: map[int32]func(){},
	}
	go p.run()
	return p, nil
}

// Watch starts calling handle while t is ready. A call may be spurious, and one
// may still come after Ignore.
func (p *Poller) Watch(t *TCP, handle func()) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.handlers[int32(t.fd)] = handle
	event := unix.EpollEvent{Events: uint32(p.event), Fd: int32(t.fd)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.fd, unix.EPOLL_CTL_ADD, t.fd, &event))
}

// Ignore undoes Watch, if it was called. It must precede closing t.
func (p *Poller) Ignore(t *TCP) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.handlers[int32(t.fd)] != nil {
		delete(p.handlers, int32(t.fd))
		_ = unix.EpollCtl(p.fd, unix.EPOLL_CTL_DEL, t.fd, nil) // fails only if Watch did
	}
}

// Close stops the poller and waits for its goroutine.
func (p *Poller) Close() {
	p.file.Close()
	<-p.done
}

func (p *Poller) run() {
	defer close(p.done)
	raw, _ := p.file.SyscallConn() // fails only for a nil file
	events := make([]unix.EpollEvent, 64)
	// The callback never reports success, so Read returns only after Close.
	_ = raw.Read(func(fd uintptr) bool {
		for round := 0; ; round++ {
			n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, fd,
				uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
			if errno != 0 || n == 0 { // with no timeout there is no EINTR
				return false
			}
			if round > 0 {
				runtime.Gosched() // the goroutines that the handlers woke may take over
			}
			for _, event := range events[:n] {
				p.dispatch(event.Fd)
			}
		}
	})
}

func (p *Poller) dispatch(fd int32) {
	p.mu.Lock()
	handle := p.handlers[fd]
	p.mu.Unlock()
	if handle != nil {
		handle()
	}
}
