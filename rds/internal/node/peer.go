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
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/session"
)

const (
	// TCP's own retries back off to minutes, so a connection that has been
	// silent this long is replaced: a fresh one notices a healed path at once.
	maxSilence  = 5 * time.Second
	healthEvery = 250 * time.Millisecond
)

var errLongSilence = fmt.Errorf("the peer's host was silent for %v", maxSilence)

// A peer is a session together with its connection. mu guards all that follows it.
type peer struct {
	node *Node
	addr netip.Addr
	wake chan struct{} // for its goroutine: something that it waits for has changed

	mu      spin.Mutex
	session *session.Session
	conn    *conn
	evicted bool

	running     bool        // its goroutine is
	incoming    []*sock.TCP // accepted, and waiting for conn to be read to its end
	knocked     bool        // and we have not dialled since
	redialUntil time.Duration
	brokeAt     time.Duration
	connects    uint64

	timer   *time.Timer
	timerAt time.Duration
	checkAt time.Duration // of the connection's health
	contact time.Duration // when the peer's host was last known to be there

	writer
}

func newPeer(n *Node, addr netip.Addr) *peer {
	p := &peer{
		node: n, addr: addr, wake: make(chan struct{}, 1),
		session: session.New(n, addr, rand.Uint32()), timerAt: session.Never, checkAt: session.Never,
	}
	p.timer = clock.StoppedTimer(p.tick)
	return p
}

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
	if p.conn != nil {
		p.collectTCPAcks()
		p.checkHealth(now)
	} else {
		p.checkAt = session.Never
	}
	if err := p.session.Tick(now, p.contact); err != nil {
		p.conn.cut(err)
	}
	p.settle()
}

// checkHealth goes by the peer's kernel, which answers for a busy or stopped
// process too. It runs on every tick, and keeps ticks coming while an answer is owed.
func (p *peer) checkHealth(now time.Duration) {
	silence, owed := p.conn.tcp.Silence()
	if !owed {
		p.contact, p.checkAt, p.conn.owedSince = now, session.Never, 0
		return
	}
	if p.conn.owedSince == 0 {
		p.conn.owedSince = now // before that, it had no reason to speak
	}
	p.contact, p.checkAt = max(p.contact, now-silence), now+healthEvery
	if now-max(p.contact, p.conn.owedSince) >= maxSilence {
		p.conn.cut(errLongSilence)
	}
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

func (p *peer) describe() inspect.Connection {
	d := inspect.Connection{
		Local: netip.AddrPortFrom(p.node.addr, 0), Remote: netip.AddrPortFrom(p.addr, 0), State: "down",
		Dialect: string(p.session.Dialect()), Sent: p.session.Sent, Received: p.session.Received, Connects: p.connects,
	}
	switch {
	case p.session.Up():
		d.State, d.Local, d.Remote = "up", p.conn.tcp.Local, p.conn.tcp.Remote
	case p.running:
		d.State = "connecting"
	}
	if !p.session.Up() || p.connects > 1 {
		d.LastError = p.session.Obstacle().Error()
	}
	return d
}

// Ping waits for an answer from the node of another host.
func (n *Node) Ping(ctx context.Context, addr netip.Addr, timeout time.Duration) error {
	p, err := n.hostedPeer(addr)
	if err != nil {
		return err
	}
	defer p.mu.Unlock()
	answered := make(chan struct{})
	token, err := p.session.Ping(func() { close(answered) })
	if err != nil {
		return err
	}
	p.start()
	p.checkAt = min(p.checkAt, clock.Now()+healthEvery)
	p.settle()
	p.mu.Unlock()

	expired := time.NewTimer(timeout)
	defer expired.Stop()
	n.relyOnPoller(func() {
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

// hostedPeer is lockPeer for a caller that is about to send.
func (n *Node) hostedPeer(addr netip.Addr) (*peer, error) {
	if err := n.Host(); err != nil {
		return nil, err
	}
	return n.lockPeer(addr)
}
