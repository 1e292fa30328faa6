//go:build interop

package rdsagent

import (
	"context"
	"fmt"
	"net/netip"
	"net/rpc"
	"os"
	"testing"
	"time"

	"github.com/weft-rdma/weft/test/interop/lab"
)

// An Agent is the test's handle on an agent process. Its methods, and those of
// its sockets, fail the test on any error and belong to the test's goroutine.
type Agent struct {
	*lab.Process
	Stack Stack
	IP    netip.Addr

	t      testing.TB
	client *rpc.Client
}

// Start runs an agent on h, until the test ends, whose sockets have address ip.
func Start(t testing.TB, h *lab.Host, stack Stack, ip netip.Addr) *Agent {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	l := h.Listen(t)
	process := lab.Start(t, h.Command(context.Background(), self, agentArg, string(stack), l.Addr().String()))
	if err := l.SetDeadline(time.Now().Add(lab.Patience)); err != nil {
		t.Fatal(err)
	}
	conn, err := l.Accept()
	if err != nil {
		t.Fatalf("the agent on %v did not call: %v", h, err)
	}
	client := rpc.NewClient(conn)
	t.Cleanup(func() {
		_ = client.Close()
		if stack == Linux {
			process.Wait(t) // the next test needs its ports, and a kill is slow to reach the guest
		}
	})
	return &Agent{Process: process, Stack: stack, IP: ip, t: t, client: client}
}

// A Socket is an RDS socket in an agent.
type Socket struct {
	Addr  netip.AddrPort
	agent *Agent
}

// Bind opens a socket on port.
func (a *Agent) Bind(port uint16, opts Options) *Socket {
	a.t.Helper()
	s := &Socket{Addr: netip.AddrPortFrom(a.IP, port), agent: a}
	s.start("Bind", Request{Options: opts}).Wait()
	return s
}

func (s *Socket) String() string { return fmt.Sprint(s.agent.Stack, " ", s.Addr) }

// Close closes the socket.
func (s *Socket) Close() *Call { return s.start("Close", Request{}) }

// Ping makes one round trip to the RDS stack at ip.
func (s *Socket) Ping(ip netip.Addr) *Call {
	return s.start("Ping", Request{Peer: netip.AddrPortFrom(ip, 0)})
}

// Send writes the stream to dst, blocking as need be. Count is how many
// datagrams were accepted.
func (s *Socket) Send(dst *Socket, stream Stream) *Call {
	return s.start("Send", Request{Peer: dst.Addr, Stream: stream})
}

// Flush waits until Weft has delivered all that it accepted. On Linux it does nothing.
func (s *Socket) Flush() *Call { return s.start("Flush", Request{}) }

// Congest writes to dst without blocking until it gets ENOBUFS, and fails if the
// stream ends first. Count is how many datagrams were accepted.
func (s *Socket) Congest(dst *Socket, stream Stream) *Call {
	return s.start("Congest", Request{Peer: dst.Addr, Stream: stream})
}

// WaitCleared waits for the congestion monitor. Groups is 0 if it stayed quiet.
func (s *Socket) WaitCleared(wait time.Duration) *Call {
	return s.start("WaitCleared", Request{Wait: wait})
}

// Receive fails unless the next datagrams to arrive are the stream, from src.
func (s *Socket) Receive(src *Socket, stream Stream) *Call {
	return s.start("Receive", Request{Peer: src.Addr, Stream: stream})
}

// ReceiveUntilEmpty is Receive for a stream that an empty datagram may end at
// any point. Count is how many came before that one.
func (s *Socket) ReceiveUntilEmpty(src *Socket, stream Stream) *Call {
	return s.start("ReceiveUntilEmpty", Request{Peer: src.Addr, Stream: stream})
}

// A Call is a request that an agent is working on. Calls run concurrently.
type Call struct {
	socket *Socket
	method string
	done   chan struct{}
	result Result // set before done is closed, as is err
	err    error
}

func (s *Socket) start(method string, req Request) *Call {
	req.Local = s.Addr
	c := &Call{socket: s, method: method, done: make(chan struct{})}
	go func() {
		c.err = s.agent.client.Call("Agent."+method, req, &c.result)
		close(c.done)
	}()
	return c
}

// Done reports whether the call has ended.
func (c *Call) Done() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// Wait returns the call's result. A delivery report fails the test.
func (c *Call) Wait() Result {
	t := c.socket.agent.t
	t.Helper()
	res := c.WaitReport()
	if res.Report != nil {
		t.Fatalf("%v: %s: %s", c.socket, c.method, res.Report.Text)
	}
	return res
}

// WaitReport is Wait for a call that may end with a delivery report.
func (c *Call) WaitReport() Result {
	t := c.socket.agent.t
	t.Helper()
	select {
	case <-c.done:
	case <-time.After(lab.Patience):
		t.Fatalf("%v: %s has not ended after %v", c.socket, c.method, lab.Patience)
	}
	if c.err != nil {
		t.Fatalf("%v: %s: %v", c.socket, c.method, c.err)
	}
	return c.result
}
