// Package shm lets two processes of one host find each other and share memory.
//
// They meet at an abstract Unix socket, pass a sealed memfd over it, wake each
// other through it, and learn of each other's death from it. Nothing touches
// the file system or outlives a SIGKILL, and process IDs play no part.
package shm

import (
	"errors"
	"net"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/hosted"
)

// Prefix starts every name, as /proc/net/unix shows it.
const Prefix = "@weft/"

const network = "unixpacket"

// Listen claims name in this network namespace. It fails with EADDRINUSE if
// the name is taken.
func Listen(name string) (*net.UnixListener, error) {
	return hosted.Marked(net.ListenUnix(network, &net.UnixAddr{Name: Prefix + name}))
}

// Dial connects to the holder of name without waiting for it to accept. It
// fails with ECONNREFUSED if nobody holds the name.
func Dial(name string) (*net.UnixConn, error) {
	return hosted.Marked(net.DialUnix(network, nil, &net.UnixAddr{Name: Prefix + name}))
}

// Peer returns the kernel's record of who is at the other end of c.
func Peer(c *net.UnixConn) (unix.Ucred, error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return unix.Ucred{}, err
	}
	var cred *unix.Ucred
	var credErr error
	err = raw.Control(func(fd uintptr) {
		cred, credErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	if err = errors.Join(err, credErr); err != nil {
		return unix.Ucred{}, err
	}
	return *cred, nil
}

// Holder returns the kernel's record of the process that holds name.
func Holder(name string) (unix.Ucred, error) {
	c, err := Dial(name)
	if err != nil {
		return unix.Ucred{}, err
	}
	defer c.Close()
	return Peer(c)
}

// A Doorbell is a connection whose only messages are wake-ups.
type Doorbell struct {
	conn  *net.UnixConn
	raw   syscall.RawConn
	heard [1]byte
}

// NewDoorbell takes over c.
func NewDoorbell(c *net.UnixConn) *Doorbell {
	raw, _ := c.SyscallConn() // fails only for a nil connection
	return &Doorbell{conn: c, raw: raw}
}

var chime = []byte{0}

// Ring wakes the peer and never blocks. Failure needs no handling: a full
// socket already holds a wake-up, and Wait reports a dead peer.
func (d *Doorbell) Ring() {
	_ = d.raw.Control(func(fd uintptr) {
		_ = unix.Send(int(fd), chime, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	})
}

// Wait parks until the peer rings. It reports false once either end has closed.
func (d *Doorbell) Wait() bool {
	_, err := d.conn.Read(d.heard[:])
	return err == nil
}

// Close ends Wait at both ends.
func (d *Doorbell) Close() {
	_ = d.conn.CloseRead() // takes effect even while a child that is being started holds a copy
	d.conn.Close()
}
