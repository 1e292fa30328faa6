//go:build dropin

// Package afrds exports AF_RDS sockets to the shim. Package socket has their behaviour.
package afrds

// #include "engine.h"
import "C"

import (
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/dropin/internal/afrds/socket"
	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/settings"
	"github.com/weft-rdma/weft/verbs"
)

// These compile only while the two languages agree.
var (
	_ [C.sizeof_struct_weft_rds_shared - unsafe.Sizeof(socket.Shared{})]byte
	_ [0]byte = [unsafe.Offsetof(C.struct_weft_rds_shared{}.twin) - unsafe.Offsetof(socket.Shared{}.Twin)]byte{}
	_ [0]byte = [C.WEFT_RDS_WAIT - socket.ErrWait]byte{}
)

var (
	sockets  bridge.Table[socket.Socket]
	attachMu sync.Mutex

	finishAtExit = sync.OnceFunc(func() {
		bridge.OnExit(func() { socket.Finish(slices.Collect(sockets.All())) })
	})
)

func find(c *C.struct_weft_rds_socket) *socket.Socket {
	return sockets.Get(uint32(c.handle), unsafe.Pointer(c))
}

// result logs an error only if it says more than its errno does.
func result(call string, err error) C.int {
	if errno, isBare := err.(syscall.Errno); isBare || err == nil { //nolint:errorlint // a wrapped one is not bare
		return C.int(errno)
	}
	return C.int(bridge.Refuse(call, err))
}

func with(call string, c *C.struct_weft_rds_socket, do func(*socket.Socket) error) C.int {
	if s := find(c); s != nil {
		return result(call, do(s))
	}
	return result(call, bridge.ErrUnknownObject)
}

// withInput also views a buffer of the program's.
func withInput(call string, c *C.struct_weft_rds_socket, p unsafe.Pointer, length C.socklen_t, do func(*socket.Socket, []byte) error) C.int {
	return with(call, c, func(s *socket.Socket) error {
		if length > math.MaxInt32 {
			return unix.EINVAL
		}
		buf, err := socket.View(p, uint64(length))
		if err != nil {
			return err
		}
		return do(s, buf)
	})
}

// withOutput also sets the buffer's length.
func withOutput(call string, c *C.struct_weft_rds_socket, p unsafe.Pointer, length *C.socklen_t, do func(*socket.Socket, []byte) (int, error)) C.int {
	if length == nil {
		return C.EFAULT
	}
	return withInput(call, c, p, *length, func(s *socket.Socket, buf []byte) error {
		n, err := do(s, buf)
		if err == nil {
			*length = C.socklen_t(n)
		}
		return err
	})
}

var warnOfFaults = sync.OnceFunc(func() {
	if faults, err := verbs.ParseFaults(settings.Text("WEFT_FAULT")); err == nil && faults != (verbs.Faults{}) {
		bridge.Report("socket", errors.New("--fault and WEFT_FAULT do not apply to AF_RDS sockets"))
	}
})

//export weft_rds_attach
func weft_rds_attach(c *C.struct_weft_rds_socket) C.int {
	warnOfFaults()
	finishAtExit()
	attachMu.Lock()
	defer attachMu.Unlock()
	if c.attached != 0 {
		return 0
	}
	s, err := socket.New((*socket.Shared)(unsafe.Pointer(&c.shared)))
	if err == nil {
		c.handle = C.uint32_t(sockets.Add(unsafe.Pointer(c), s))
		atomic.StoreUint32((*uint32)(&c.attached), 1)
	}
	return result("socket", err)
}

//export weft_rds_bind
func weft_rds_bind(c *C.struct_weft_rds_socket, fd C.int, name unsafe.Pointer, length C.socklen_t) C.int {
	return withInput("bind", c, name, length, func(s *socket.Socket, name []byte) error { return s.Bind(int(fd), name) })
}

//export weft_rds_connect
func weft_rds_connect(c *C.struct_weft_rds_socket, name unsafe.Pointer, length C.socklen_t) C.int {
	return withInput("connect", c, name, length, (*socket.Socket).Connect)
}

//export weft_rds_getname
func weft_rds_getname(c *C.struct_weft_rds_socket, ofPeer C.int, name unsafe.Pointer, length *C.socklen_t) C.int {
	return withOutput("getsockname", c, name, length, func(s *socket.Socket, name []byte) (int, error) {
		return s.Name(name, ofPeer != 0)
	})
}

//export weft_rds_setsockopt
func weft_rds_setsockopt(c *C.struct_weft_rds_socket, level, option C.int, value unsafe.Pointer, length C.socklen_t) C.int {
	return withInput("setsockopt", c, value, length, func(s *socket.Socket, value []byte) error {
		return s.SetOption(int(level), int(option), value)
	})
}

//export weft_rds_getsockopt
func weft_rds_getsockopt(c *C.struct_weft_rds_socket, level, option C.int, value unsafe.Pointer, length *C.socklen_t) C.int {
	return withOutput("getsockopt", c, value, length, func(s *socket.Socket, value []byte) (int, error) {
		return s.Option(int(level), int(option), value)
	})
}

//export weft_rds_settos
func weft_rds_settos(c *C.struct_weft_rds_socket) C.int {
	return with("ioctl", c, (*socket.Socket).SetTOS)
}

func messageOf(call *C.struct_weft_rds_call) *unix.Msghdr {
	return (*unix.Msghdr)(unsafe.Pointer(call.message))
}

func waitOf(call *C.struct_weft_rds_call) *socket.Wait {
	return (*socket.Wait)(unsafe.Pointer(&call.timeout))
}

//export weft_rds_sendmsg
func weft_rds_sendmsg(c *C.struct_weft_rds_socket, call *C.struct_weft_rds_call) C.int {
	s := find(c)
	if s == nil {
		return result("sendmsg", bridge.ErrUnknownObject)
	}
	n, err := s.Send(messageOf(call), int(call.flags), waitOf(call))
	call.length = C.int64_t(n)
	return result("sendmsg", err)
}

//export weft_rds_recvmsg
func weft_rds_recvmsg(c *C.struct_weft_rds_socket, call *C.struct_weft_rds_call) C.int {
	s := find(c)
	if s == nil {
		return result("recvmsg", bridge.ErrUnknownObject)
	}
	n, err := s.Receive(int(call.fd), messageOf(call), int(call.flags), waitOf(call))
	call.length = C.int64_t(n)
	return result("recvmsg", err)
}

//export weft_rds_poll
func weft_rds_poll(c *C.struct_weft_rds_socket) C.int {
	if s := find(c); s != nil {
		s.Steer()
	}
	return 0
}

//export weft_rds_close
func weft_rds_close(c *C.struct_weft_rds_socket) C.int {
	if s := find(c); s != nil && sockets.Remove(uint32(c.handle), unsafe.Pointer(c)) {
		s.Close()
	}
	return 0
}
