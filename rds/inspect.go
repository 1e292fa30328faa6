package rds

import (
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/rds/internal/node"
)

// Live sockets and flows count datagrams under locks that they hold anyway, and
// add them to these when they end.
const (
	sentCounter     = "send_queued"
	receivedCounter = "recv_delivered"
)

var (
	sentByEndedFlows        = inspect.RDSCounters.New(sentCounter)
	receivedByClosedSockets = inspect.RDSCounters.New(receivedCounter)
	refusedCongested        = inspect.RDSCounters.New("cong_send_error")
	refusedFull             = inspect.RDSCounters.New("send_queue_full")
	truncatedReads          = inspect.RDSCounters.New("recv_truncated")
)

// process answers rds-info for as long as any socket or node is open.
var process = registry{sockets: map[*Conn]struct{}{}}

type registry struct {
	mu      sync.Mutex
	sockets map[*Conn]struct{}
	users   int
	stop    func()
}

// add counts a socket, or a node if c is nil.
func (r *registry) add(c *Conn, log *slog.Logger) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.users++
	if c != nil {
		r.sockets[c] = struct{}{}
	}
	if r.stop == nil {
		var err error
		if r.stop, err = inspect.Serve(r.describe); err != nil {
			log.Warn("rds-info will not see this process", "cause", err)
		}
	}
}

func (r *registry) remove(c *Conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.sockets, c)
	if r.users--; r.users == 0 && r.stop != nil {
		r.stop()
		r.stop = nil
	}
}

func (r *registry) describe(p *inspect.Process) {
	r.mu.Lock()
	sockets := slices.Collect(maps.Keys(r.sockets))
	r.mu.Unlock()
	slices.SortFunc(sockets, func(a, b *Conn) int { return a.addr.Compare(b.addr.AddrPort) })
	p.RDS = inspect.RDS{Counters: inspect.RDSCounters.Values()}
	p.RDS.Nodes, p.RDS.Connections = node.Describe()
	for _, c := range sockets {
		socket, reads := c.describe()
		p.RDS.Sockets = append(p.RDS.Sockets, socket)
		p.RDS.Counters[receivedCounter] += reads
		for _, f := range socket.Flows {
			p.RDS.Counters[sentCounter] += f.Accepted
		}
	}
}

func (c *Conn) describe() (s inspect.Socket, reads uint64) {
	c.openMu.Lock()
	s = inspect.Socket{Addr: c.addr.AddrPort, SendBuffer: c.config.SendBuffer, ReceiveBuffer: c.config.ReceiveBuffer}
	c.openMu.Unlock()
	s.Regions = c.regions.Len()
	c.inbox.Mu.Lock()
	queued := c.inbox.Len()
	s.QueuedDatagrams, s.QueuedBytes, s.Congested, reads = queued.Records, queued.Bytes, c.inbox.Congested(), c.inbox.Reads
	c.inbox.Mu.Unlock()
	for _, f := range c.flows.all() {
		f.Mu.Lock()
		s.Flows = append(s.Flows, f.Describe())
		f.Mu.Unlock()
	}
	slices.SortFunc(s.Flows, func(a, b inspect.Flow) int { return a.Dst.Compare(b.Dst) })
	return s, reads
}
