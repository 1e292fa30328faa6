package perf

import (
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// More context switches than one in this time mean that two spinning processes share a CPU.
const stackedSwitchTime = 100 * time.Microsecond

// KeepApart runs work, which polls for another process. Linux can leave the two on one
// CPU for 100 ms while another idles, which makes a short measurement ten times
// slower. If that seems so, the calling thread is moved once, and then is free again.
func KeepApart(work func()) {
	before, start := preemptions(), time.Now()
	work()
	if time.Duration(preemptions()-before)*stackedSwitchTime < time.Since(start) {
		return
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var allowed unix.CPUSet
	var cpu uint32
	if _, _, errno := unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&cpu)), 0, 0); errno != 0 || unix.SchedGetaffinity(0, &allowed) != nil {
		return
	}
	others := allowed
	if others.Clear(int(cpu)); unix.SchedSetaffinity(0, &others) == nil { // fails if there is no other
		_ = unix.SchedSetaffinity(0, &allowed) // it was valid a moment ago
	}
}

func preemptions() int64 {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage) // the arguments are valid
	return usage.Nivcsw
}
