//go:build interop

package rdsagent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/rds"
)

// An Event is an [rds.PeerEvent] that can travel between processes.
type Event struct {
	Kind                rds.PeerEventKind
	Peer, Local, Remote netip.Addr
	Why                 string // for PeerLost
}

func (e Event) String() string {
	return fmt.Sprintf("{%v %v: %v to %v %s}", e.Peer, e.Kind, e.Local, e.Remote, e.Why)
}

// Watch subscribes a Weft socket to peer events, and returns it. Its node then sends heartbeats.
func (s *Socket) Watch() *Socket {
	s.agent.t.Helper()
	s.start("Watch", Request{}).Wait()
	return s
}

// Events returns all that the socket has been told since [Socket.Watch].
func (s *Socket) Events() []Event {
	s.agent.t.Helper()
	return s.start("Events", Request{}).Wait().Events
}

// Inspect returns what a Weft agent with a socket says about itself.
func (a *Agent) Inspect() inspect.RDS {
	a.t.Helper()
	return a.call("Inspect").Process.RDS
}

// Hosts reports whether the agent hosts the node of its address.
func (a *Agent) Hosts() bool {
	a.t.Helper()
	return slices.ContainsFunc(a.Inspect().Nodes, func(n inspect.Node) bool { return n.Role == "host" })
}

// Connection returns the agent's view of its node's connection to a peer, which is zero if it has none.
func (a *Agent) Connection(peer netip.Addr) inspect.Connection {
	a.t.Helper()
	for _, c := range a.Inspect().Connections {
		if c.Peer == peer {
			return c
		}
	}
	return inspect.Connection{}
}

// LiveMemory collects the agent's garbage, and returns the bytes of heap and stacks that remain.
func (a *Agent) LiveMemory() int64 {
	a.t.Helper()
	return int64(a.call("LiveMemory").Bytes)
}

// call makes a request that concerns no socket.
func (a *Agent) call(method string) Result {
	a.t.Helper()
	return (&Socket{Addr: netip.AddrPortFrom(a.IP, 0), agent: a}).start(method, Request{}).Wait()
}

type eventLog struct {
	mu     sync.Mutex
	events []Event
}

func (l *eventLog) record(events <-chan rds.PeerEvent) {
	for e := range events {
		event := Event{Kind: e.Kind, Peer: e.Peer, Local: e.Local, Remote: e.Remote}
		if e.Err != nil {
			event.Why = e.Err.Error()
		}
		l.mu.Lock()
		l.events = append(l.events, event)
		l.mu.Unlock()
	}
}

func (s *server) Watch(req Request, _ *Result) error {
	sock := s.weft(req)
	go sock.events.record(sock.conn.PeerEvents(context.Background()))
	return nil
}

func (s *server) Events(req Request, res *Result) error {
	log := &s.weft(req).events
	log.mu.Lock()
	defer log.mu.Unlock()
	res.Events = slices.Clone(log.events)
	return nil
}

func (*server) Inspect(_ Request, res *Result) error {
	processes, err := inspect.Collect(context.Background())
	for _, p := range processes {
		if p.PID == os.Getpid() {
			res.Process = p
			return nil // whatever kept the others from answering
		}
	}
	return errors.Join(errors.New("the agent did not describe itself"), err)
}

func (*server) LiveMemory(_ Request, res *Result) error {
	runtime.GC()
	runtime.GC() // the first only ages what pools hold
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	res.Bytes = stats.HeapAlloc + stats.StackInuse
	return nil
}
