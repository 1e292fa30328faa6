package node

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/session"
)

// As in Linux, only a connection dialled by the lower address carries data, so
// two that start at the same moment need no tie-break. The higher address dials
// only to knock: it hangs up at once, and the lower one dials back.

const (
	dialTimeout = 2500 * time.Millisecond // past the second retransmission of a SYN
	knockWait   = 50 * time.Millisecond   // for the call back, at least
	maxIncoming = 8

	// A higher Linux knocks only when a program sends, not for what it already
	// holds, and may reset the first calls back. So it is dialled, though slowly,
	// until it greets, with nothing to send: after a knock, and after a break.
	redialAfterKnock = time.Minute
	redialAfterLinux = time.Hour
	slowestRedial    = 2 * time.Second

	// A connection that lasted this long is redialled without a pause.
	steadyAfter = 100 * time.Millisecond
)

var (
	connections = inspect.RDSCounters.New("conn_established")
	breaks      = inspect.RDSCounters.New("conn_reset")
	knocks      = inspect.RDSCounters.New("conn_knock_received")
)

var errSuperseded = errors.New("the peer made a new connection")

func (p *peer) weDial() bool { return p.node.addr.Less(p.addr) }

func (n *Node) accepted(tcp *sock.TCP) {
	// Linux may send data at once, so only a connection that cannot be kept is closed unread.
	if tcp.Remote.Addr() == n.addr || tcp.Remote.Addr().Zone() != "" {
		tcp.Abort()
		return
	}
	p, err := n.lockPeer(tcp.Remote.Addr())
	if err != nil {
		n.log.Warn("connection refused", "peer", tcp.Remote, "cause", err)
		tcp.Abort()
		return
	}
	defer p.mu.Unlock()
	if p.weDial() {
		tcp.Abort()
		knocks.Add(1)
		p.knocked, p.redialUntil = true, max(p.redialUntil, clock.Now()+redialAfterKnock)
		// The peer thinks that there is no connection. If we have one, test it.
		p.session.Heartbeat()
		p.checkAt = min(p.checkAt, clock.Now()+healthEvery)
	} else {
		if len(p.incoming) == maxIncoming {
			p.incoming[0].Abort()
			p.incoming = p.incoming[1:]
		}
		p.incoming = append(p.incoming, tcp)
		p.conn.cut(errSuperseded)
	}
	p.start()
	p.settle()
}

// start makes sure that the peer's goroutine runs, and looks at what is wanted.
func (p *peer) start() {
	if !p.running {
		p.running = true
		p.node.goroutines.Go(p.run)
	} else if p.conn == nil {
		spin.Signal(p.wake)
	}
}

// run makes and serves one connection after another, for as long as any is wanted.
func (p *peer) run() {
	p.mu.Lock()
	defer p.mu.Unlock()
	var backoff flow.Backoff
	var retryAt time.Duration
	for p.node.closing.Err() == nil && p.wanted() {
		now := clock.Now()
		switch {
		case p.session.Barred():
			p.pause(flow.MaxRetryDelay)
			continue
		case len(p.incoming) > 0:
			tcp := p.incoming[0]
			p.incoming = p.incoming[1:]
			p.serve(tcp)
		case now < retryAt && !p.knocked:
			p.pause(min(retryAt-now, flow.MaxRetryDelay))
			if p.session.WantsConnection() {
				retryAt = min(retryAt, now+flow.MaxRetryDelay)
			}
			continue
		default:
			if tcp := p.dial(); tcp != nil {
				now = clock.Now()
				p.serve(tcp)
			}
		}
		retryAt = clock.Now()
		switch {
		case p.brokeAt-now >= steadyAfter:
			backoff = flow.Backoff{}
		case p.weDial():
			retryAt += backoff.Next(slowestRedial)
		default:
			retryAt += max(backoff.Next(flow.MaxRetryDelay), knockWait)
		}
	}
	for _, tcp := range p.incoming {
		tcp.Abort()
	}
	p.running, p.incoming = false, nil
	if p.node.closing.Err() != nil {
		p.timer.Stop()
	}
}

func (p *peer) wanted() bool {
	return p.session.WantsConnection() || p.knocked || len(p.incoming) > 0 || clock.Now() < p.redialUntil
}

// planRedial follows the end of a connection on which the peer greeted.
func (p *peer) planRedial() {
	p.redialUntil = 0 // Weft knocks for as long as it needs to
	if p.weDial() && p.session.Dialect() == session.Linux {
		p.redialUntil = clock.Now() + redialAfterLinux
	}
}

// pause releases mu for d, or until the peer is woken or the node closes.
func (p *peer) pause(d time.Duration) {
	p.mu.Unlock()
	defer p.mu.Lock()
	select {
	case <-time.After(d):
	case <-p.wake:
	case <-p.node.closing.Done():
	}
}

// dial returns a connection to serve, or nil after a failure or a knock. It releases mu meanwhile.
func (p *peer) dial() *sock.TCP {
	p.knocked = false
	p.mu.Unlock()
	ctx, cancel := context.WithTimeout(p.node.closing, dialTimeout)
	tcp, err := sock.Dial(ctx, p.node.addr, netip.AddrPortFrom(p.addr, wire.Port))
	cancel()
	p.mu.Lock()
	switch {
	case errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded):
		// Not wrapped: it would pass for the caller's own deadline.
		err = fmt.Errorf("no answer from TCP %v", netip.AddrPortFrom(p.addr, wire.Port))
	case err == nil && p.weDial():
		return tcp
	case err == nil:
		tcp.Close()
		err = fmt.Errorf("the peer takes connections but has not dialled back; let it reach TCP %v",
			netip.AddrPortFrom(p.node.addr, wire.Port))
	}
	p.node.log.Debug("no connection yet", "peer", p.addr, "cause", err)
	p.session.SetObstacle(err)
	return nil
}
