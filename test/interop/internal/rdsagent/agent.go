//go:build interop

// Package rdsagent lets one test drive RDS sockets on several hosts.
//
// An agent is the test binary run again on a [lab.Host], where it opens either
// Weft's sockets or the kernel's. Both kinds answer the same requests, so a
// test is written once and run in each direction. TestMain calls [Main] first;
// tests call [Start] and [Agent.Bind].
package rdsagent

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"
	"net/rpc"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/testcert"
	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/test/interop/lab"
)

// A Stack is an implementation of RDS.
type Stack string

// The stacks that an agent can use.
const (
	Weft  Stack = "weft"
	Linux Stack = "linux"
)

// Options are the settings of a socket. Zero values mean Weft's defaults.
type Options struct {
	ReceiveBuffer int            // unread bytes above which the port is congested
	Timeout       time.Duration  // rds.Config.Timeout; Linux never gives up
	Paths         []netip.Addr   // rds.Config.Paths
	TLS           testcert.Files // none for plain text
}

// A socket is what the two stacks have in common.
type socket interface {
	write(p []byte, dst netip.AddrPort) error
	tryWrite(p []byte, dst netip.AddrPort) error
	read(p []byte, wait time.Duration) (int, netip.AddrPort, error)
	flush() error
	ping(addr netip.Addr) error
	waitCleared(wait time.Duration) (groups uint64, err error) // 0 if none cleared
	close() error
}

const (
	agentArg = "rds-agent"

	// stall is how long an agent waits for the network. It gives up before
	// the test does, because it can say how far it got.
	stall = lab.Patience / 2
)

// Main returns at once in a test process. In an agent it serves the test's
// requests and then exits.
func Main() {
	if len(os.Args) != 4 || os.Args[1] != agentArg {
		return
	}
	var dialer net.Dialer
	conn, err := dialer.DialContext(context.Background(), "tcp", os.Args[3])
	if err == nil {
		err = rpc.RegisterName("Agent", &server{stack: Stack(os.Args[2])})
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	rpc.ServeConn(lifeline{conn})
	os.Exit(1)
}

// A lifeline ends the agent as soon as the test hangs up. Left to itself,
// net/rpc would wait for calls that may never return.
type lifeline struct{ net.Conn }

func (l lifeline) Read(p []byte) (int, error) {
	n, err := l.Conn.Read(p)
	if err != nil {
		os.Exit(0)
	}
	return n, nil
}

// A Request holds the arguments of any call. It is exported for net/rpc.
type Request struct {
	Local, Peer netip.AddrPort
	Peers       []netip.AddrPort
	Options     Options
	Stream      Stream
	Wait        time.Duration
}

// A Result says how a request ended.
type Result struct {
	Count   int           // datagrams sent or received
	Groups  uint64        // port groups that cleared
	Stall   time.Duration // an exchange's longest wait for a reply
	Events  []Event
	Process inspect.Process
	Bytes   uint64
	Report  *Report  // set if Weft gave up on a flow
	Refusal *Refusal // set if Weft would not do it
}

// A Refusal is an error that matches one of refusals, and can travel between processes.
type Refusal struct{ Cause, Text string }

var refusals = []error{rds.ErrNodeTaken, syscall.EOPNOTSUPP}

// A Report is an [rds.DeliveryError] that can travel between processes.
type Report struct {
	Dst                   netip.AddrPort
	NotDelivered, InDoubt int
	Text                  string
}

// keepReport moves a delivery error or a refusal into r, and passes any other error on.
func (r *Result) keepReport(err error) error {
	for _, cause := range refusals {
		if errors.Is(err, cause) {
			r.Refusal = &Refusal{Cause: cause.Error(), Text: err.Error()}
			return nil
		}
	}
	e, ok := errors.AsType[*rds.DeliveryError](err)
	if !ok {
		return err
	}
	r.Report = &Report{Dst: e.Dst, NotDelivered: e.NotDelivered, InDoubt: e.InDoubt, Text: err.Error()}
	return nil
}

// A server is the agent's side of the calls that [Socket] documents.
type server struct {
	stack   Stack
	sockets sync.Map // netip.AddrPort to socket
}

func (s *server) socket(req Request) socket {
	sock, _ := s.sockets.Load(req.Local)
	return sock.(socket)
}

func (s *server) Bind(req Request, _ *Result) error {
	bind := bindWeft
	if s.stack == Linux {
		bind = bindLinux
	}
	sock, err := bind(req.Local, req.Options)
	if err == nil {
		s.sockets.Store(req.Local, sock)
	}
	return err
}

func (s *server) Close(req Request, _ *Result) error { return s.socket(req).close() }

func (s *server) Ping(req Request, _ *Result) error { return s.socket(req).ping(req.Peer.Addr()) }

func (s *server) WaitCleared(req Request, res *Result) (err error) {
	res.Groups, err = s.socket(req).waitCleared(req.Wait)
	return err
}

func (s *server) Flush(req Request, res *Result) error {
	return res.keepReport(s.socket(req).flush())
}

func (s *server) Send(req Request, res *Result) error {
	sock := s.socket(req)
	var buf []byte
	for ; res.Count < req.Stream.Count; res.Count++ {
		buf = req.Stream.datagram(buf, res.Count)
		if err := sock.write(buf, req.Peer); err != nil {
			return res.keepReport(fmt.Errorf("datagram %d: %w", req.Stream.First+res.Count, err))
		}
	}
	return nil
}

func (s *server) Congest(req Request, res *Result) error {
	sock := s.socket(req)
	var buf []byte
	for deadline := time.Now().Add(stall); res.Count < req.Stream.Count && time.Now().Before(deadline); {
		buf = req.Stream.datagram(buf, res.Count)
		switch err := sock.tryWrite(buf, req.Peer); {
		case err == nil:
			res.Count++
		case errors.Is(err, syscall.EAGAIN):
			time.Sleep(time.Millisecond) // the send queue is full, which is not congestion
		case errors.Is(err, syscall.ENOBUFS):
			return nil
		default:
			return err
		}
	}
	return fmt.Errorf("no ENOBUFS after %d datagrams", res.Count)
}

func (s *server) ReceiveNothing(req Request, _ *Result) error {
	n, from, err := s.socket(req).read(make([]byte, rds.MaxDatagram), req.Wait)
	switch {
	case err == nil:
		return fmt.Errorf("got %d bytes from %v, want nothing", n, from)
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, syscall.ETIMEDOUT):
		return nil
	}
	return err
}

func (s *server) Receive(req Request, res *Result) error { return s.receive(req, res, false) }

func (s *server) ReceiveUntilEmpty(req Request, res *Result) error { return s.receive(req, res, true) }

func (s *server) receive(req Request, res *Result, untilEmpty bool) error {
	sock := s.socket(req)
	got := make([]byte, rds.MaxDatagram+1)
	for ; untilEmpty || res.Count < req.Stream.Count; res.Count++ {
		number := req.Stream.First + res.Count
		n, from, err := sock.read(got, stall)
		switch {
		case err != nil:
			return fmt.Errorf("waiting for datagram %d: %w", number, err)
		case from != req.Peer:
			return fmt.Errorf("got %d bytes from %v, want datagram %d from %v", n, from, number, req.Peer)
		case untilEmpty && n == 0:
			return nil
		}
		if err := req.Stream.check(got[:n], res.Count); err != nil {
			return err
		}
	}
	return nil
}

func (s *server) Meet(req Request, res *Result) error {
	sock := s.socket(req)
	// Each pair has its own numbers, so that a datagram for another socket shows.
	between := func(from, to netip.AddrPort) Stream {
		return req.Stream.Part(int(crc32.ChecksumIEEE(fmt.Append(nil, from, to))), req.Stream.Count)
	}
	var buf []byte
	received := make(map[netip.AddrPort]int)
	for _, peer := range req.Peers {
		received[peer] = 0
		stream := between(req.Local, peer)
		for i := range stream.Count {
			buf = stream.datagram(buf, i)
			if err := sock.write(buf, peer); err != nil {
				return err
			}
		}
	}
	got := make([]byte, slices.Max(req.Stream.Sizes))
	for ; res.Count < len(req.Peers)*req.Stream.Count; res.Count++ {
		n, from, err := sock.read(got, stall)
		if err != nil {
			return fmt.Errorf("after %v: %w", received, err)
		}
		i, expected := received[from]
		if !expected || i == req.Stream.Count {
			return fmt.Errorf("got %d bytes from %v, which owes none", n, from)
		}
		received[from]++
		if err := between(from, req.Local).check(got[:n], i); err != nil {
			return fmt.Errorf("from %v: %w", from, err)
		}
	}
	return sock.flush()
}
