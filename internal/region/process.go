package region

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
)

// MaxParts is the most buffers that one system call copies.
const MaxParts = 32

// A process is copied to and from by process_vm_writev and process_vm_readv.
type process struct {
	usable atomic.Bool
	pid    int
	pidfd  int
	socket int
}

// open probes, since Yama, seccomp and a process that is not dumpable all forbid the calls.
func (p *process) open(config PeerConfig) {
	p.pid, p.socket = config.PID, config.Socket
	var err error
	if p.pidfd, err = unix.PidfdOpen(p.pid, 0); err != nil {
		p.pidfd = -1
		return
	}
	hosted.Mark(p.pidfd)
	identity := make([]byte, 8)
	p.usable.Store(p.copy(false, [][]byte{identity}, config.BoardAddress) &&
		binary.NativeEndian.Uint64(identity) == config.Identity)
}

func (p *process) close() {
	if p.pidfd >= 0 {
		unix.Close(p.pidfd)
	}
}

// alive guards against a process ID that has passed to another process or program.
func (p *process) alive() bool {
	fds := [...]unix.PollFd{{Fd: int32(p.pidfd), Events: unix.POLLIN}, {Fd: int32(p.socket), Events: unix.POLLRDHUP}}
	var now unix.Timespec
	ready, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&fds)), uintptr(len(fds)), uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return ready == 0 || errno == unix.EINTR // a signal is noticed only if nothing is ready
}

func (p *process) copy(write bool, parts [][]byte, address uint64) bool {
	var local [MaxParts]unix.Iovec
	total := 0
	for i, part := range parts {
		local[i] = unix.Iovec{Base: unsafe.SliceData(part), Len: uint64(len(part))}
		total += len(part)
	}
	remote, count := [2]unix.RemoteIovec{{Base: uintptr(address), Len: total}}, 1
	call := uintptr(unix.SYS_PROCESS_VM_READV)
	if write {
		call = unix.SYS_PROCESS_VM_WRITEV
	}
	if write && total > tailLen {
		remote[0].Len -= tailLen
		remote[1], count = unix.RemoteIovec{Base: uintptr(address) + uintptr(total-tailLen), Len: tailLen}, 2
	}
	if !p.alive() {
		return false
	}
	n, _, errno := unix.Syscall6(call, uintptr(p.pid), uintptr(unsafe.Pointer(&local)), uintptr(len(parts)),
		uintptr(unsafe.Pointer(&remote)), uintptr(count), 0)
	if errno == unix.EPERM || errno == unix.ENOSYS {
		p.usable.Store(false)
	}
	return errno == 0 && int(n) == total
}
