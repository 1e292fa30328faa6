package soft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/provider/link/iwarp"
	"github.com/weft-rdma/weft/internal/wire/hello"
)

// Queue pairs on different hosts that are connected by hand get a TCP connection
// each. The lower one dials its peer's device on entering RTR, and that holds the
// call until its own queue pair names the caller.

const (
	handshakeTimeout = 5 * time.Second
	maxHandshakes    = 2 * maxQP

	firstRedial = 10 * time.Millisecond
	maxRedial   = time.Second

	// However short its timeout, a request waits this long for TCP, which may have lost a SYN.
	minConnectPatience = 3 * time.Second
)

// A pendingLink is a connection that a queue pair is waiting for.
type pendingLink struct {
	stop    context.CancelFunc // ends the dialling, if this end dials
	lastErr error
}

func (p *pendingLink) cancel() {
	if p != nil && p.stop != nil {
		p.stop()
	}
}

// awaitLink starts to connect. It is called on the way to RTR.
func (q *qp) awaitLink(ip netip.Addr, destQPN uint32) {
	d, to := q.device, netip.AddrPortFrom(ip, portOf(destQPN))
	q.peerIP, q.peer, q.pending = ip, to.String(), new(pendingLink)
	q.traits = link.Traits{Name: "iwarp", Native: true}
	q.announceChange()
	switch cmp.Or(d.self.ip.Compare(ip), cmp.Compare(q.num, destQPN)) {
	case 0:
		q.attachChannel(destQPN) // it talks to itself, which one connection cannot do
		q.pending = nil
	case -1:
		ctx, cancel := context.WithCancel(context.Background())
		pending, greeting := q.pending, hello.Hello{Type: uint8(q.typ), QPN: q.num, DestQPN: destQPN}
		pending.stop = cancel
		d.engine.Running.Go(func() { q.dialByHand(ctx, pending, to, greeting) })
	}
}

func (q *qp) dialByHand(ctx context.Context, pending *pendingLink, to netip.AddrPort, greeting hello.Hello) {
	offer := provider.Offer{PrivateData: greeting.Append(nil)}
	for pause := firstRedial; ; pause = min(2*pause, maxRedial) {
		c, err := iwarp.Dial(ctx, q.device.self.ip, to, provider.SpaceIB, 2, offer)
		if err == nil {
			q.adopt(pending, c)
			return
		}
		if !q.dialFailed(pending, err) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// dialFailed reports whether to try again.
func (q *qp) dialFailed(pending *pendingLink, err error) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	var rejected *provider.RejectError
	switch {
	case q.pending != pending:
		return false
	case errors.As(err, &rejected) && len(rejected.PrivateData) == 1:
		fault := link.Fault(rejected.PrivateData[0])
		if err = fault.Err(); fault == link.NotReady {
			break
		}
		q.lose(&link.Break{Status: provider.StatusRetryExceeded, Cause: err.Error() + q.addressHint()})
		return false
	case errors.Is(err, syscall.ECONNREFUSED):
		q.lose(&link.Break{Status: provider.StatusRetryExceeded, Cause: "nothing listens there; its process has probably exited, or lacks WEFT_ADDR"})
		return false
	}
	pending.lastErr = err
	return true
}

// adopt makes c the link, if the queue pair still waits for it.
func (q *qp) adopt(pending *pendingLink, c *iwarp.Conn) {
	q.mu.Lock()
	if q.pending != pending {
		q.mu.Unlock()
		c.Close()
		return
	}
	pending.cancel()
	q.pending = nil
	q.stopTimer()
	l, err := c.NewLink(q.device.engine, q, false)
	if err != nil {
		q.lose(&link.Break{Status: provider.StatusRetryExceeded, Cause: err.Error()})
		q.mu.Unlock()
		return
	}
	q.attach(l)
	q.mu.Unlock()
	l.Start()
	q.Resume()
}

// awaitConnection bounds how long a request waits for the link.
func (q *qp) awaitConnection() {
	if q.dueAt == 0 && q.pending != nil && (q.patience() != 0 || q.typ == provider.UC) {
		q.setTimer(max(q.patience(), minConnectPatience))
	}
}

func (q *qp) giveUpConnecting() {
	cause := fmt.Sprintf("no connection has come from there; the peer is not in RTR, is connected to another, has exited, or cannot reach TCP port %v", q.device.addr())
	if q.attr.DestQPN == provider.ManagedQPN {
		cause = "the connection manager has not connected it; the peer has not confirmed, or the queue pair was not named on accepting or connecting"
	}
	if q.pending.stop != nil {
		cause = "it has not answered; the peer is not in RTR, or its TCP port is blocked"
	}
	if q.pending.lastErr != nil {
		cause = "cannot connect: " + q.pending.lastErr.Error()
	}
	q.lose(&link.Break{Status: provider.StatusRetryExceeded, Cause: cause + q.addressHint()})
}

// addressHint is for two hosts without WEFT_ADDR, each of which takes the other's LID for its own.
func (q *qp) addressHint() string {
	if !q.peerIP.IsLoopback() || q.attr.DestQPN == provider.ManagedQPN {
		return ""
	}
	return "; if the peer is on another host, set WEFT_ADDR at both ends"
}

func (d *device) serveByHand() {
	d.serveHandshakes(d.life, d.listener, provider.SpaceIB, maxHandshakes, d.answerByHand)
}

func (d *device) answerByHand(ctx context.Context, c *iwarp.Conn) {
	greeting, err := hello.Parse(c.Peer.Offer.PrivateData)
	fault := link.Gone
	if q := d.find(greeting.DestQPN); err == nil && q != nil {
		var pending *pendingLink
		if pending, fault = q.awaitCall(ctx, c.Peer.Remote.Addr(), greeting); fault == 0 {
			if c.Accept(provider.Offer{}) == nil {
				q.adopt(pending, c)
			} else {
				c.Close()
			}
			return
		}
	}
	_ = c.Reject([]byte{byte(fault)}) // a caller that has gone needs no answer
}

// awaitCall waits until the queue pair expects this caller, or says why it does not.
func (q *qp) awaitCall(ctx context.Context, from netip.Addr, caller hello.Hello) (*pendingLink, link.Fault) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.attr.State < provider.StateRTR && !q.destroyed && ctx.Err() == nil {
		if q.changed == nil {
			q.changed = make(chan struct{})
		}
		changed := q.changed
		q.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		q.mu.Lock()
	}
	switch {
	case q.destroyed || q.attr.State == provider.StateError:
		return nil, link.Gone
	case q.pending == nil || q.peerIP != from || q.attr.DestQPN != caller.QPN || uint8(q.typ) != caller.Type:
		return nil, link.NotReady
	}
	return q.pending, 0
}

// announceChange wakes awaitCall.
func (q *qp) announceChange() {
	if q.changed != nil {
		close(q.changed)
		q.changed = nil
	}
}
