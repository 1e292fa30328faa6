package node

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/session"
)

// As in Linux, only a connection dialled by the lower address carries data, so two that
// start at the same moment need no tie-break. The higher address dials only to knock.
//
// A connection is replaced only by one that has got through its handshake. So a false
// alarm costs nothing, and a peer whose process is stopped keeps the one that it has.

const (
	knockWait = 50 * time.Millisecond // for the call back, at least

	// Each route has this much of a head start on the next. With several, an attempt
	// that hangs is joined by another, at doubling intervals, since TCP retries a SYN after a second.
	headStart = 15 * time.Millisecond
	overlap   = 50 * time.Millisecond

	// No attempt starts while one has its TCP connection and has waited less than this for the
	// peer's process. More would only add to the load that is likely to be the cause.
	handshakePatience = time.Second

	// Better routes than the one in use are tried this often. One that has
	// failed again soon after it was returned to waits longer, up to maxHoldDown.
	probeEvery  = 500 * time.Millisecond
	maxHoldDown = 2 * time.Second

	// A higher Linux knocks only when a program sends, not for what it already
	// holds, and may reset the first calls back. So it is dialled, though slowly,
	// until it greets, with nothing to send: after a knock, and after a break.
	redialAfterKnock = time.Minute
	redialAfterLinux = time.Hour
	slowestRedial    = 2 * time.Second

	// A connection that lasted this long, or delivered anything, is redialled without a pause.
	steadyAfter = 100 * time.Millisecond

	// A guest's wish for a connection, and a peer's doubt of one, hold for this long.
	wishTime = time.Second
)

// seeker is a peer's search for a connection, or for a better one.
type seeker struct {
	seeking bool          // its goroutine runs
	rethink chan struct{} // for that: something has changed

	redialUntil time.Duration
	wishedUntil time.Duration // by a guest, or by the peer
	retryAt     time.Duration // after a connection that did not last
	retry       flow.Backoff
	knockedOn   route         // and we have not dialled since
	returnedAt  time.Duration // to a better route
	holdDown    time.Duration
	lastID      uint64

	adoptedBy *host
	adopted   uint64 // the serial number of the latest call that it took
}

func (p *peer) weDial() bool { return p.node.addr.Less(p.addr) }

func (p *peer) isAwaited() bool { return p.session.WantsConnection() || clock.Now() < p.wishedUntil }

// A need is why a peer is searching.
type need uint8

const (
	content need = iota
	unconnected
	inDoubt  // the connection's path seems to have failed
	detoured // it is not the best one
)

func (p *peer) need() need {
	switch c := p.conn; {
	case p.node.closing.Err() != nil || len(p.incoming) > 0:
	case c == nil && (p.isAwaited() || clock.Now() < p.redialUntil):
		return unconnected
	case c == nil || c.cause != nil || c.host == nil:
	case clock.Now() < c.doubtedUntil:
		return inDoubt
	case p.weDial() && routeOf(&c.Link) != (route{p.node.addr, p.addr}):
		return detoured
	}
	return content
}

// start makes the peer look at what is wanted.
func (p *peer) start() {
	if p.seeking {
		spin.Signal(p.rethink)
	} else if p.need() != content {
		p.seeking = true
		p.node.goroutines.Go(p.seek)
	}
}

func (p *peer) seek() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.need() != content {
		if h := p.node.hosting(); h != nil {
			p.search(h)
			continue
		}
		if u := p.node.uplink.Load(); u != nil {
			u.want(p.addr)
		} else {
			p.session.SetObstacle(p.node.whyNoPart())
		}
		p.pause(wishTime/4, nil)
	}
	p.seeking = false
}

// pause releases mu until d has passed, an attempt has ended, or there is something to rethink.
func (p *peer) pause(d time.Duration, ended <-chan attempt) (a attempt) {
	p.mu.Unlock()
	defer p.mu.Lock()
	select {
	case a = <-ended:
	case <-time.After(d):
	case <-p.rethink:
	case <-p.node.closing.Done():
	}
	return a
}

// A trial is the attempts on one route.
type trial struct {
	route
	dueAt   time.Duration
	running int
	backoff flow.Backoff

	greetingUntil atomic.Int64 // a time, set by an attempt that has connected
}

// An attempt ends with a handshake that lacks only its commitment, or with an error.
type attempt struct {
	trial *trial
	shake *handshake
	err   error
}

// plan lists the routes to try, with the one in doubt left out.
func (p *peer) plan(why need) []*trial {
	routes, at := p.node.routesTo(p.addr), clock.Now()
	switch why {
	case unconnected:
		at = max(at, p.retryAt)
	case inDoubt:
		routes = slices.DeleteFunc(routes, func(r route) bool { return r == routeOf(&p.conn.Link) })
	default:
		if i := slices.Index(routes, routeOf(&p.conn.Link)); i >= 0 {
			routes = routes[:i]
		}
		at += max(probeEvery, p.holdDown)
	}
	return include(nil, at, routes...)
}

// search dials until it has a connection, or the need changes.
func (p *peer) search(h *host) {
	ctx, cancel := context.WithCancel(h.ending)
	defer cancel()
	why, conn, ended := p.need(), p.conn, make(chan attempt)
	trials, patience := p.plan(why), time.Duration(0)
	for ctx.Err() == nil && p.need() == why && p.conn == conn {
		now := clock.Now()
		if why == unconnected {
			trials = include(trials, now, p.node.routesTo(p.addr)...) // a guest may have told of more
		}
		if p.knockedOn != (route{}) {
			trials = include(trials, now, p.knockedOn)
			trials[slices.IndexFunc(trials, func(t *trial) bool { return t.route == p.knockedOn })].dueAt = now
			p.knockedOn = route{}
		}
		wakeAt, heldUntil := now+flow.MaxRetryDelay, time.Duration(0)
		for _, t := range trials {
			heldUntil = max(heldUntil, time.Duration(t.greetingUntil.Load()))
		}
		for _, t := range trials {
			if t.running == 0 && why != detoured && p.weDial() && p.isAwaited() {
				t.dueAt = min(t.dueAt, now+flow.MaxRetryDelay)
			}
			if now >= max(t.dueAt, heldUntil) {
				p.launch(ctx, t, ended)
				t.dueAt = t.nextAttempt(now, why, len(trials))
			}
			wakeAt = min(wakeAt, max(t.dueAt, heldUntil))
		}
		if a := p.pause(wakeAt-now, ended); a.trial != nil {
			p.conclude(a, why, ctx.Err() == nil && p.need() == why && p.conn == conn)
			if errors.Is(a.err, errKnocked) {
				// The lower node takes it from here, on all its routes.
				patience = min(max(2*patience, knockWait), wishTime)
				for _, t := range trials {
					t.dueAt = clock.Now() + patience
				}
				a.trial.dueAt -= headStart
			}
		}
	}
}

// include adds the routes that are new, each with a head start on the next.
func include(trials []*trial, from time.Duration, routes ...route) []*trial {
	for i, r := range routes {
		if !slices.ContainsFunc(trials, func(t *trial) bool { return t.route == r }) {
			trials = append(trials, &trial{route: r, dueAt: from + time.Duration(i)*headStart})
		}
	}
	return trials
}

// nextAttempt returns when to try again even if the attempts that are running have not ended.
func (t *trial) nextAttempt(now time.Duration, why need, routes int) time.Duration {
	switch {
	case why == detoured:
		return now + probeEvery
	case why == unconnected && routes == 1:
		return session.Never
	}
	return now + overlap<<min(t.running-1, 8)
}

func (p *peer) launch(ctx context.Context, t *trial, ended chan<- attempt) {
	t.running++
	id := p.lastID
	if p.weDial() {
		id = rand.Uint64() | 1
	}
	p.node.goroutines.Go(func() {
		shake, err := p.dial(ctx, t, id)
		select {
		case ended <- attempt{t, shake, err}:
		case <-ctx.Done():
			if shake != nil {
				shake.close()
			}
		}
	})
}

func (p *peer) conclude(a attempt, why need, stillWanted bool) {
	t, err := a.trial, a.err
	t.running--
	t.greetingUntil.Store(0)
	if err == nil && stillWanted {
		if err = a.shake.commit(); err == nil {
			err = p.adopt(a.shake)
		}
		if err == nil {
			p.noteMove(why)
		}
	}
	if a.shake != nil {
		a.shake.close()
	}
	if err == nil || !stillWanted {
		return
	}
	p.node.log.Debug("no connection yet", "peer", p.addr, "from", t.local, "to", t.remote, "cause", err)
	expected := errors.Is(err, errKnocked) && t.backoff == flow.Backoff{} // so it must not hide why the last connection ended
	if errors.Is(err, errWrongNode) && t.remote == p.addr {
		p.redialUntil, p.wishedUntil = 0, 0 // what passed for a knock came from another node's path
	}
	switch now := clock.Now(); {
	case why == detoured:
	case p.weDial():
		t.dueAt = min(t.dueAt, now+t.backoff.Next(slowestRedial))
	default:
		t.dueAt = min(t.dueAt, now+max(t.backoff.Next(flow.MaxRetryDelay), knockWait))
	}
	if why == unconnected && !expected {
		p.setObstacle(err)
	}
}

func (p *peer) noteMove(why need) {
	switch now := clock.Now(); {
	case why == detoured:
		p.returnedAt = now
	case p.returnedAt != 0 && now-p.returnedAt < maxHoldDown:
		p.holdDown, p.returnedAt = min(2*max(p.holdDown, probeEvery), maxHoldDown), 0
	default:
		p.holdDown = 0
	}
}

// planRedial follows the end of a connection.
func (p *peer) planRedial(c *conn) {
	now := clock.Now()
	p.redialUntil, p.retryAt = 0, now // Weft knocks for as long as it needs to
	if p.weDial() && c.Linux && c.host != nil {
		p.redialUntil = now + redialAfterLinux
	}
	switch {
	case now-c.since >= steadyAfter || p.session.Progress() != c.progress:
		p.retry = flow.Backoff{}
	case p.weDial():
		p.retryAt += p.retry.Next(slowestRedial)
	default:
		p.retryAt += p.retry.Next(flow.MaxRetryDelay)
	}
}
