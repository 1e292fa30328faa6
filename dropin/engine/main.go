//go:build dropin

// Engine is the Go library that the drop-in's shims load. The Makefile builds it.
package main

// #include "engine.h"
import "C"

import (
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/dropin/internal/publish"
	"github.com/weft-rdma/weft/internal/hosted"
)

func main() {}

func init() {
	hosted.Declare(C.WEFT_DESCRIPTOR_MARK, C.WEFT_SHARED_MARK)
	markNetpoller()
	publish.Start()
}

// A thread keeps its processor between calls, so each needs one, and the devices'
// goroutines need some more. How many CPUs there are is the kernel's concern.
const (
	spareProcessors = 2
	maxProcessors   = 256
)

var mostThreads int // the loader's lock guards it

//export weft_expect_threads
func weft_expect_threads(count C.int) C.int {
	if int(count) > mostThreads {
		mostThreads = int(count)
		runtime.GOMAXPROCS(min(mostThreads+spareProcessors, maxProcessors))
	}
	return 0
}

// Go knows only the environment that the process started with.
//
//export weft_read_environment
func weft_read_environment(environment **C.char) C.int {
	current := map[string]string{}
	for p := environment; p != nil && *p != nil; p = (**C.char)(unsafe.Add(unsafe.Pointer(p), unsafe.Sizeof(*p))) {
		if name, value, _ := strings.Cut(C.GoString(*p), "="); strings.HasPrefix(name, "WEFT_") {
			current[name] = value
		}
	}
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if _, kept := current[name]; !kept && strings.HasPrefix(name, "WEFT_") {
			_ = os.Unsetenv(name) // cannot fail on Linux
		}
	}
	for name, value := range current {
		if os.Getenv(name) != value {
			_ = os.Setenv(name, value) // it came from an environment
		}
	}
	return 0
}

//export weft_finish_when_asked
func weft_finish_when_asked(state *C.uint32_t) C.int {
	word := (*atomic.Uint32)(unsafe.Pointer(state))
	go func() {
		bridge.SleepWhile(word, C.WEFT_RUNNING)
		bridge.Exit()
		word.Store(C.WEFT_FINISHED)
		bridge.WakeAll(word)
	}()
	return 0
}
