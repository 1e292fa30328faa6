package node

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/relay"
	"github.com/weft-rdma/weft/rds/internal/session"
)

// A peer is a session together with its connection. mu guards all that follows it.
type peer struct {
	node *Node
	addr netip.Addr
	wake chan struct{} // for its goroutine: something that it waits for has changed

	mu      spin.Mutex
	session *session.Session
	conn    *conn
	evicted bool

	running  bool    // its goroutine is
	incoming []*link // waiting for conn to be read to its end
	connects uint64
	seeker

	channels map[*guest]*channel // on conn
	wishing  map[*guest]struct{} // for one

	timer   *time.Timer
	timerAt time.Duration
	checkAt time.Duration // of the connection's health
	contact time.Duration // when the peer's host was last known to be there

	writer
}

func newPeer(n *Node, addr netip.Addr) *peer {
	p := &peer{node: n, addr: addr, wake: make(chan struct{}, 1), timerAt: session.Never, checkAt: session.Never}
	p.rethink = make(chan struct{}, 1)
	p.session = session.New(p, addr, rand.Uint32())
	p.timer = clock.StoppedTimer(p.tick)
	return p
}

// Inbox implements [session.Host].
func (p *peer) Inbox(port uint16) *inbox.Inbox {
	in := p.node.inbox(port)
	if c := p.conn; in == nil && c != nil && c.host != nil && c.Linux {
		return c.host.proxyFor(port)
	}
	return in
}

// BoundElsewhere implements [session.Host].
func (p *peer) BoundElsewhere(port uint16) bool { return p.node.boundElsewhere(port) }

// MarkCongested implements [session.Host].
func (p *peer) MarkCongested(m *wire.CongestionMap) { p.node.markCongested(m) }

// settle does what the session needs after any call. It may release mu for a while.
func (p *peer) settle() {
	if p.session.Urgent() {
		p.write()
	}
	p.schedule()
}

func (p *peer) schedule() {
	if due := min(p.session.Due(), p.checkAt); due < p.timerAt {
		p.timerAt = due
		p.timer.Reset(due - clock.Now())
	}
}

func (p *peer) tick() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.timerAt = session.Never
	if p.node.closing.Err() != nil {
		return
	}
	now := clock.Now()
	p.checkAt = session.Never
	if p.conn != nil {
		p.collectTCPAcks()
		p.checkHealth(now)
	}
	if err := p.session.Tick(now, p.contact); err != nil {
		p.conn.cut(err)
	}
	p.settle()
}

// collectTCPAcks reports whether TCP has acknowledged more datagrams for Linux.
func (p *peer) collectTCPAcks() bool {
	if !p.session.AwaitsTCP() {
		return false
	}
	// A write that is under way only makes this an underestimate.
	unacknowledged, err := p.conn.tcp.Unacknowledged()
	return err == nil && p.session.Acknowledged(unacknowledged)
}

// rouse makes sure that the peer's goroutine runs, and looks at its connections.
func (p *peer) rouse() {
	if p.running {
		spin.Signal(p.wake)
		return
	}
	p.running = true
	p.node.goroutines.Go(p.run)
}

// run serves one connection after another, doing the writing that callers leave to it.
func (p *peer) run() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.conn != nil || len(p.incoming) > 0 {
		switch c := p.conn; {
		case c != nil && c.finished:
			p.disconnect(c)
		case c != nil:
			p.scheduled = false
			p.write()
			p.schedule()
			p.mu.Unlock()
			<-p.wake
			p.mu.Lock()
		case p.session.Barred():
			p.mu.Unlock()
			select {
			case <-p.wake:
			case <-time.After(flow.MaxRetryDelay):
			}
			p.mu.Lock()
		default:
			p.connectNext()
		}
	}
	p.running = false
}

// setObstacle records why there is no connection, and tells the guests that wish for one.
func (p *peer) setObstacle(err error) {
	p.session.SetObstacle(err)
	for g := range p.wishing {
		g.pipe.SendValue(relay.Obstacle, 0, relay.Trouble{Peer: p.addr, Cause: brief(err)})
	}
	if clock.Now() >= p.wishedUntil {
		clear(p.wishing)
	}
}

// brief makes a cause fit a message.
func brief(err error) string { return fmt.Sprintf("%.1000v", err) }

func (p *peer) describe() inspect.Connection {
	d := inspect.Connection{
		Peer: p.addr, Local: netip.AddrPortFrom(p.node.addr, 0), Remote: netip.AddrPortFrom(p.addr, 0), State: "down",
		Dialect: string(p.session.Dialect()), Sent: p.session.Sent, Received: p.session.Received, Connects: p.connects,
		Relayed: p.node.host.Load() == nil, TLS: p.node.terms.Load().HasTLS(),
	}
	for _, r := range p.node.routesTo(p.addr) {
		d.Routes = append(d.Routes, inspect.Route{Local: r.local, Remote: r.remote})
	}
	switch {
	case p.conn != nil:
		d.State, d.Local, d.Remote, d.Silent = "up", p.conn.Local, p.conn.Remote, p.silence()
	case p.seeking:
		d.State = "connecting"
	}
	if p.conn == nil || p.connects > 1 {
		d.LastError = p.session.Obstacle().Error()
	}
	return d
}

// Ping waits for an answer from the node of another host. port is the asking socket's.
func (n *Node) Ping(ctx context.Context, port uint16, addr netip.Addr, timeout time.Duration) error {
	p, err := n.lockPeerToSend(addr)
	if err != nil {
		return err
	}
	defer p.mu.Unlock()
	answered := make(chan struct{})
	token, err := p.session.Ping(port, func() { close(answered) })
	if err != nil {
		return err
	}
	p.start()
	p.checkAt = min(p.checkAt, clock.Now()+slowHealth)
	p.settle()
	p.mu.Unlock()

	expired := time.NewTimer(timeout)
	defer expired.Stop()
	n.RelyOnPoller(func() {
		select {
		case <-answered:
		case <-ctx.Done():
		case <-expired.C:
		}
	})

	p.mu.Lock()
	select {
	case <-answered:
		return nil
	default:
	}
	p.session.ForgetPing(token)
	obstacle := p.session.Obstacle()
	if p.session.Up() {
		obstacle = errors.New("the peer has not answered")
	}
	if ctx.Err() != nil {
		return fmt.Errorf("%w: %w", context.Cause(ctx), obstacle)
	}
	return flow.GaveUp(timeout, obstacle)
}
