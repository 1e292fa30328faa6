// Package poller calls handlers while their descriptors are ready. It is a private
// epoll descriptor, on which one goroutine at a time, the leader, waits in Go's
// netpoller and runs the handlers.
//
// The leader is normally the poller's own goroutine. But a caller that has to
// sleep until a handler brings something takes the lead if it can. Being woken by
// another goroutine would cost the runtime a thread's wake-up each time, and
// double the latency.
package poller

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
	"github.com/weft-rdma/weft/internal/spin"
)

// An Event is what a [Poller] waits for.
type Event uint32

// Errors and hang-ups count as either event.
const (
	Readable Event = unix.EPOLLIN
	Writable Event = unix.EPOLLOUT
)

// A Poller watches descriptors for one kind of event.
type Poller struct {
	event Event
	fd    int
	file  *os.File
	raw   syscall.RawConn

	handlersMu sync.Mutex
	handlers   map[int32]func()

	lead   sync.Mutex // held to wait or to run handlers
	events [64]unix.EpollEvent
	leader *Sleeper
	serve  func(uintptr) bool

	roles
}

// New starts a poller.
func New(event Event) (*Poller, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	hosted.Mark(fd)
	_ = unix.SetNonblock(fd, true) // makes NewFile register it; cannot fail on a fresh descriptor
	p := &Poller{event: event, fd: fd, file: os.NewFile(uintptr(fd), "epoll"), handlers: map[int32]func(){}}
	if err := p.file.SetReadDeadline(time.Time{}); err != nil { // the netpoller refused it
		p.file.Close()
		return nil, err
	}
	p.raw, _ = p.file.SyscallConn() // fails only for a nil file
	p.serve = p.serveLeader
	p.startRoles()
	return p, nil
}

// Watch starts calling handle while fd is ready. A call may be spurious, and one
// may still come after Ignore.
func (p *Poller) Watch(fd int, handle func()) error {
	p.handlersMu.Lock()
	defer p.handlersMu.Unlock()
	p.handlers[int32(fd)] = handle
	event := unix.EpollEvent{Events: uint32(p.event), Fd: int32(fd)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.fd, unix.EPOLL_CTL_ADD, fd, &event))
}

// Ignore undoes Watch, if it was called. It must precede closing fd.
func (p *Poller) Ignore(fd int) {
	p.handlersMu.Lock()
	defer p.handlersMu.Unlock()
	if p.handlers[int32(fd)] != nil {
		delete(p.handlers, int32(fd))
		_ = unix.EpollCtl(p.fd, unix.EPOLL_CTL_DEL, fd, nil) // fails only if Watch did
	}
}

// Close stops the poller. Nothing may be watched any more, and every sleeper must have been woken.
func (p *Poller) Close() {
	p.stopRoles()
	p.lead.Lock()
	defer p.lead.Unlock()
	p.file.Close()
	p.fd = -1
}

// runHandlers reports whether any descriptor was ready. It needs lead.
func (p *Poller) runHandlers() bool { return p.run(p.events[:]) }

// Help runs a few handlers that are due, beside the leader, which may be waiting for
// the very processor that the caller holds. It reports whether there were any. The
// handlers must be safe for concurrent use, and Help must not overlap Close.
func (p *Poller) Help() bool {
	var events [8]unix.EpollEvent
	return p.run(events[:])
}

func (p *Poller) run(events []unix.EpollEvent) bool {
	n, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.fd),
		uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
	if errno != 0 { // closed: with no timeout there is no EINTR
		return false
	}
	for _, event := range events[:n] {
		p.handlersMu.Lock()
		handle := p.handlers[event.Fd]
		p.handlersMu.Unlock()
		if handle != nil {
			handle()
		}
	}
	return n > 0
}

// leadUntilWoken waits for events and runs their handlers until s is woken.
func (p *Poller) leadUntilWoken(s *Sleeper) {
	p.lead.Lock()
	defer p.lead.Unlock()
	p.leader = s
	s.leading.Store(p)
	for !s.woken.Load() && p.fd >= 0 {
		// Only an interruption makes this fail. One meant for an earlier leader may come late.
		if p.raw.Read(p.serve) != nil {
			_ = p.file.SetReadDeadline(time.Time{})
		}
	}
	s.leading.Store(nil)
	s.consume()
}

// serveLeader reports false to wait for the next event.
func (p *Poller) serveLeader(uintptr) bool {
	s := p.leader
	// Handlers often wake the leader itself, which needs no interruption.
	s.leading.Store(nil)
	for round := 0; !s.woken.Load() && p.runHandlers(); round++ {
		if round > 0 {
			runtime.Gosched() // the goroutines that the handlers woke may take over
		}
	}
	s.leading.Store(p)
	return s.woken.Load()
}

// A Sleeper is one goroutine's way to wait. A wake-up that comes early is kept.
type Sleeper struct {
	// A leader stores leading and then loads woken, and Wake does the reverse, so
	// one sees the other. A sleeper that does not lead waits on wake.
	woken   atomic.Bool
	wake    chan struct{}
	leading atomic.Pointer[Poller]
}

// NewSleeper returns a sleeper that has not been woken.
func NewSleeper() *Sleeper { return &Sleeper{wake: make(chan struct{}, 1)} }

// Wake ends the current or the next [Poller.Sleep].
func (s *Sleeper) Wake() {
	s.woken.Store(true)
	spin.Signal(s.wake)
	if p := s.leading.Load(); p != nil {
		_ = p.file.SetReadDeadline(time.Unix(1, 0)) // fails only once nobody can be waiting
	}
}

func (s *Sleeper) consume() {
	s.woken.Store(false)
	select {
	case <-s.wake:
	default:
	}
}
