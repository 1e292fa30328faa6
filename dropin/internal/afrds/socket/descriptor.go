package socket

import (
	"crypto/rand"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
)

// A descriptor makes the program's descriptor poll as the socket should. That is one of
// a pair of Unix datagram sockets: it is readable while the engine's end has sent it a
// token, and not writable while a plug that it has sent lies unread.
type descriptor struct {
	program, engine   int // program is a copy, since the program may move its own
	readable, plugged bool
}

// A Unix socket is not writable while a quarter of its send buffer, here the smallest, is in use.
var plug [2048]byte

// open pairs fd with a new socket. It fails with EINVAL if a process that shares fd has done so.
func (d *descriptor) open(fd int) (err error) {
	if d.program, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, unix.Stderr+1); err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	if d.engine, err = unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0); err != nil {
		unix.Close(d.program)
		return os.NewSyscallError("socket", err)
	}
	hosted.MarkShared(d.program)
	hosted.Mark(d.engine)
	if err = d.pair(); err != nil {
		d.close()
	}
	return plain(err, unix.EINVAL)
}

func (d *descriptor) pair() error {
	programName, engineName := randomName(), randomName()
	if err := unix.Bind(d.program, programName); err != nil {
		return os.NewSyscallError("bind", err)
	}
	err := errors.Join(
		unix.Bind(d.engine, engineName),
		unix.Connect(d.engine, programName),
		unix.Connect(d.program, engineName),
		unix.SetsockoptInt(d.program, unix.SOL_SOCKET, unix.SO_SNDBUF, 0),
	)
	drain(d.program) // anybody could send to it until now
	drain(d.engine)
	return os.NewSyscallError("connect", err)
}

func randomName() *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: "@weft/af_rds/" + rand.Text()}
}

// isPaired reports whether any process has bound the socket behind fd.
func isPaired(fd int) bool {
	_, err := unix.Getpeername(fd)
	return err == nil
}

func (d *descriptor) close() {
	unix.Close(d.program)
	unix.Close(d.engine)
}

func (d *descriptor) setReadable(readable bool) {
	if readable != d.readable {
		d.readable = pass(readable, d.engine, d.program, plug[:1])
	}
}

func (d *descriptor) setWritable(writable bool) {
	if writable == d.plugged {
		d.plugged = pass(!writable, d.program, d.engine, plug[:])
	}
}

// pass sends a message or takes it away, and reports whether one is there.
func pass(send bool, from, to int, message []byte) bool {
	if send {
		return unix.Send(from, message, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL) == nil
	}
	take(to)
	return false
}

func take(fd int) bool {
	_, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), 0, 0, unix.MSG_DONTWAIT, 0, 0)
	return errno == 0
}

func drain(fd int) {
	for take(fd) {
		continue
	}
}
