//go:build dropin

package main

import (
	"time"
	_ "unsafe" // for linkname

	"github.com/weft-rdma/weft/internal/hosted"
)

// Go keeps this name reachable for runc, which has the same need.
//
//go:linkname isPollDescriptor internal/poll.IsPollDescriptor
func isPollDescriptor(fd uintptr) bool

// markNetpoller marks the runtime's own epoll and eventfd.
func markNetpoller() {
	const descriptors, beyondAny = 2, 1 << 20
	time.AfterFunc(time.Hour, func() {}).Stop() // the first timer opens them
	for fd, found := 0, 0; found < descriptors && fd < beyondAny; fd++ {
		if isPollDescriptor(uintptr(fd)) {
			hosted.Mark(fd)
			found++
		}
	}
}
