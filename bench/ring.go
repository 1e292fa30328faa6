package main

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/ring"
)

const ringBytes = ring.ControlSize + ring.MaxSize

// A ringEnd is the floor for two copies between two cores: a bare ring each way,
// with no lock, address, wake-up or account, and a CPU that does nothing but poll.
type ringEnd struct {
	inbound *os.File
	in      ring.Reader
	out     ring.Writer
}

func openRing(spec) (endpoint, error) {
	fd, err := unix.MemfdCreate("ring", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	e := &ringEnd{inbound: os.NewFile(uintptr(fd), "ring")}
	if err := e.inbound.Truncate(ringBytes); err != nil {
		return nil, err
	}
	mem, err := mapRing(e.Addr())
	if err != nil {
		return nil, err
	}
	e.in, err = ring.NewReader(mem)
	return e, err
}

func mapRing(path string) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	mem, err := unix.Mmap(int(f.Fd()), 0, ringBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return mem, errors.Join(err, f.Close())
}

func (e *ringEnd) Addr() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), e.inbound.Fd()) }

func (e *ringEnd) Connect(peer string) error {
	mem, err := mapRing(peer)
	if err == nil {
		e.out, err = ring.NewWriter(mem)
	}
	return err
}

func (e *ringEnd) Send(p []byte) error {
	for done := e.out.PutSmall(p); !done; {
		n, ok := e.out.Put(p)
		p, done = p[n:], ok && n == len(p)
	}
	return nil
}

func (e *ringEnd) Recv(p []byte) (int, error) {
	filled, done := e.in.TakeSmall(p)
	for !done {
		if remaining, ok := e.in.Peek(); ok {
			n, _ := e.in.Take(p[filled:], remaining)
			filled, done = filled+n, n == remaining
		}
	}
	return filled, nil
}

func (e *ringEnd) Close() error { return e.inbound.Close() }
