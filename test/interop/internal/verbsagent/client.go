//go:build interop

package verbsagent

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weft-rdma/weft/test/interop/lab"
	"github.com/weft-rdma/weft/verbs"
)

// MemorySize is the size of an agent's region: 1 MiB, and room on each side.
const MemorySize = 1<<20 + 8<<10

// An Agent is the test's handle on an agent process. Its methods fail the test on
// any error that they do not return, and belong to the test's goroutine.
type Agent struct {
	IsWeft bool
	IP     netip.Addr
	Region Remote // its first byte

	t       testing.TB
	conn    net.Conn
	answers *bufio.Reader
	asked   string
}

// A Remote is how a peer names a place in an agent's region.
type Remote struct {
	Addr uint64
	RKey uint32
}

// Plus returns a later place.
func (r Remote) Plus(offset int) Remote { return Remote{r.Addr + uint64(offset), r.RKey} }

// StartWeft runs an agent on h, until the test ends, that listens on ip. env holds settings such as "WEFT_SHM=off".
func StartWeft(t testing.TB, h *lab.Host, ip netip.Addr, env ...string) *Agent {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	l := h.Listen(t)
	cmd := h.Command(context.Background(), self, agentArg, l.Addr().String())
	cmd.Env = append(os.Environ(), env...)
	lab.Start(t, cmd)
	return attach(&Agent{IsWeft: true, IP: ip, t: t}, l)
}

// BuildSiw compiles the program for [StartSiw].
func BuildSiw(t testing.TB) string {
	t.Helper()
	return lab.BuildC(t, "test/interop/internal/verbsagent/testdata/agent.c", "-lrdmacm", "-libverbs")
}

// StartSiw runs an agent in the guest, until the test ends, on its device siw0.
func StartSiw(t testing.TB, guest *lab.Host, ip netip.Addr, program string) *Agent {
	t.Helper()
	l := guest.Listen(t)
	test := l.Addr().(*net.TCPAddr)
	lab.Start(t, guest.Command(context.Background(), program, test.IP.String(), strconv.Itoa(test.Port), strconv.Itoa(MemorySize)))
	return attach(&Agent{IP: ip, t: t}, l)
}

func attach(a *Agent, l *net.TCPListener) *Agent {
	a.t.Helper()
	a.asked = "start"
	a.must(l.SetDeadline(time.Now().Add(lab.Patience)))
	var err error
	a.conn, err = l.Accept()
	a.must(err)
	a.t.Cleanup(func() { _ = a.conn.Close() })
	a.answers = bufio.NewReader(a.conn)
	a.ask("region").wait(&a.Region.Addr, &a.Region.RKey)
	return a
}

func (a *Agent) String() string {
	if a.IsWeft {
		return "Weft"
	}
	return "siw"
}

func (a *Agent) must(err error) {
	a.t.Helper()
	if err != nil {
		a.t.Fatalf("%v at %v: %.100s: %v", a, a.IP, a.asked, err)
	}
}

func (a *Agent) ask(words ...any) *Agent {
	a.t.Helper()
	a.asked = strings.TrimSpace(fmt.Sprintln(words...))
	a.must(a.conn.SetDeadline(time.Now().Add(lab.Patience)))
	_, err := fmt.Fprintln(a.conn, a.asked)
	a.must(err)
	return a
}

// answer returns the agent's error, if it sent one.
func (a *Agent) answer(values ...any) error {
	a.t.Helper()
	line, err := a.answers.ReadString('\n')
	a.must(err)
	if text, failed := strings.CutPrefix(line, "error "); failed {
		return errors.New(strings.TrimSpace(text))
	}
	_, err = fmt.Sscan(strings.TrimPrefix(line, "ok"), values...)
	a.must(err)
	return nil
}

func (a *Agent) wait(values ...any) {
	a.t.Helper()
	a.must(a.answer(values...))
}

// Store sets the whole region.
func (a *Agent) Store(memory []byte) {
	a.t.Helper()
	_, err := a.ask("store").conn.Write(memory)
	a.must(err)
	a.wait()
}

// Load returns the whole region.
func (a *Agent) Load() []byte {
	a.t.Helper()
	a.ask("load").wait()
	memory := make([]byte, MemorySize)
	_, err := io.ReadFull(a.answers, memory)
	a.must(err)
	return memory
}

// An Offer is one end's terms for a connection.
type Offer struct {
	IRD, ORD    int
	PrivateData []byte
}

// An Outcome is how a dial ended.
type Outcome string

// Only the first two have private data.
const (
	Accepted Outcome = "accepted"
	Rejected Outcome = "rejected"
	Refused  Outcome = "refused"
)

// Listen listens on a port of the agent's address.
func (a *Agent) Listen(port uint16) {
	a.t.Helper()
	a.ask("listen", a.IP, port).wait()
}

// Next waits for a request, and returns its private data.
func (a *Agent) Next() (privateData []byte) {
	a.t.Helper()
	a.ask("next").wait((*private)(&privateData))
	return privateData
}

// Accept accepts the request from Next.
func (a *Agent) Accept(o Offer) {
	a.t.Helper()
	a.ask("accept", o.IRD, o.ORD, private(o.PrivateData)).wait()
}

// Reject rejects the request from Next.
func (a *Agent) Reject(privateData []byte) {
	a.t.Helper()
	a.ask("reject", private(privateData)).wait()
}

// Dial starts to connect. The agent takes no other request until wait has been called.
func (a *Agent) Dial(ip netip.Addr, port uint16, o Offer) (wait func() (Outcome, []byte)) {
	a.t.Helper()
	a.ask("dial", o.IRD, o.ORD, private(o.PrivateData), ip, port)
	return func() (outcome Outcome, privateData []byte) {
		a.t.Helper()
		a.wait(&outcome, (*private)(&privateData))
		return outcome, privateData
	}
}

// Query returns the State, IRD and ORD of a queue pair that has been connected.
func (a *Agent) Query() (attr verbs.QPAttr) {
	a.t.Helper()
	a.ask("query").wait(&attr.State, &attr.IRD, &attr.ORD)
	return attr
}

// Disconnect ends the connection.
func (a *Agent) Disconnect() {
	a.t.Helper()
	a.ask("disconnect").wait()
}

// End waits for the connection to end. Only Weft says whether that was asked for, and why it ended.
func (a *Agent) End() (orderly bool, cause string) {
	a.t.Helper()
	a.ask("end").wait(&orderly, (*quoted)(&cause))
	return orderly, cause
}

// Receive posts a receive for part of the region.
func (a *Agent) Receive(offset, length int) {
	a.t.Helper()
	a.ask("receive", offset, length).wait()
}

// A Request is a signalled work request for part of the region.
type Request struct {
	Op          verbs.Opcode
	Offset, Len int
	Remote      Remote
	Repeats     int // further requests, posted with it, each for the next Len bytes at both ends
}

// TryPost returns the error if Weft refuses the request.
func (a *Agent) TryPost(r Request) error {
	a.t.Helper()
	return a.ask("post", r.Offset, r.Len, r.Remote.Addr, r.Remote.RKey, 1+r.Repeats, quoted(r.Op.String())).answer()
}

// Post posts a request.
func (a *Agent) Post(r Request) {
	a.t.Helper()
	a.must(a.TryPost(r))
}

// A Completion is the outcome of a request or a receive.
type Completion struct {
	Status verbs.Status
	Len    int
	Cause  string
}

// Poll waits for a completion.
func (a *Agent) Poll() (c Completion) {
	a.t.Helper()
	a.ask("poll").wait(&c.Status, &c.Len, (*quoted)(&c.Cause))
	return c
}

// Complete waits for a completion that must be a success, and returns its length.
func (a *Agent) Complete() int {
	a.t.Helper()
	c := a.Poll()
	if c.Status != verbs.StatusSuccess {
		a.must(errors.New(c.Cause))
	}
	return c.Len
}

// RNRNaks returns how often Weft has been told that its peer had no receive posted.
func (a *Agent) RNRNaks() (n int) {
	a.t.Helper()
	a.ask("rnr-naks").wait(&n)
	return n
}

// A Destination is a UD queue pair or a multicast group.
type Destination struct {
	GID string
	QPN uint32
}

// OpenDatagram gives Weft's agent a UD queue pair that is attached to a group.
func (a *Agent) OpenDatagram(group string) (d Destination) {
	a.t.Helper()
	a.ask("datagram", group).wait(&d.GID, &d.QPN)
	return d
}

// Aim sets where the UD queue pair's Sends go.
func (a *Agent) Aim(d Destination) {
	a.t.Helper()
	a.ask("aim", d.GID, d.QPN).wait()
}
