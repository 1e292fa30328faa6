//go:build interop

package rdsagent

import (
	"context"
	"fmt"
	"net/netip"
	"net/rpc"
	"os"
	"os/exec"
	"strconv"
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
	return start(t, h, stack, ip, h.Command(context.Background(), self))
}

// StartAs is [Start] for a Weft agent that runs as another user, in a namespace.
func StartAs(t testing.TB, h *lab.Host, uid int, ip netip.Addr) *Agent {
	t.Helper()
	// The program comes as a descriptor, since its user may not enter the folder that it is in.
	self, err := os.Open("/proc/self/exe")
	if err != nil {
		t.Fatal(err)
	}
	defer self.Close()
	id := strconv.Itoa(uid)
	cmd := h.Command(context.Background(), "setpriv", "--reuid", id, "--regid", id, "--clear-groups", "/proc/self/fd/3")
	cmd.ExtraFiles = []*os.File{self}
	return start(t, h, Weft, ip, cmd)
}

func start(t testing.TB, h *lab.Host, stack Stack, ip netip.Addr, self *exec.Cmd) *Agent {
	t.Helper()
	l := h.Listen(t)
	self.Args = append(self.Args, agentArg, string(stack), l.Addr().String())
	process := lab.Start(t, self)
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

// ReceiveNothing fails if a datagram is there, or arrives during the wait.
func (s *Socket) ReceiveNothing(wait time.Duration) *Call {
	return s.start("ReceiveNothing", Request{Wait: wait})
}

// Meet sends a stream like this one to each of the others, receives one from
// each, and flushes. A socket's share must fit in its receive buffer.
func (s *Socket) Meet(all []*Socket, stream Stream) *Call {
	req := Request{Stream: stream}
	for _, other := range all {
		if other != s {
			req.Peers = append(req.Peers, other.Addr)
		}
	}
	return s.start("Meet", req)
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
	res := c.wait()
	if res.Refusal != nil {
		t.Fatalf("%v: %s: %s", c.socket, c.method, res.Refusal.Text)
	}
	return res
}

// WaitRefusal fails the test unless the call ends with an error that matches
// cause, which is [rds.ErrNodeTaken] or EOPNOTSUPP.
func (c *Call) WaitRefusal(cause error) {
	t := c.socket.agent.t
	t.Helper()
	if res := c.wait(); res.Refusal == nil || res.Refusal.Cause != cause.Error() {
		t.Fatalf("%v: %s: got refusal %+v and report %+v, want %q", c.socket, c.method, res.Refusal, res.Report, cause)
	}
}

func (c *Call) wait() Result {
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
