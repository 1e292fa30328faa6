package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/relay"
)

// The host is whoever holds the node's abstract name, which the kernel frees when that
// process ends, however it does. All its guests then try for the name at once.

const (
	// A host that is ending lets go of its name and its ports at slightly different
	// times. So a failure counts only once it has lasted, and longer if there are flows to lose.
	firstGrace = 50 * time.Millisecond
	laterGrace = 2 * time.Second

	slowestCandidacy = 500 * time.Millisecond

	// When a standalone node takes over, the others leave the name to it for this long.
	yieldTime = 500 * time.Millisecond
)

// ErrTaken means that this process cannot reach other hosts from an address.
var ErrTaken = errors.New("another process hosts this address's node")

var (
	errNoCertificate = errors.New("this address's node is down, and this process has no certificate to host it with; start `weft node`")
	errYielding      = errors.New("a standalone node is taking over this address")
	errNoPart        = errors.New("the process that hosts this address's node has not answered")
)

// candidacy is guarded by Node.mu.
type candidacy struct {
	asked       relay.Terms // by this process's sockets together
	standalones int
	yieldUntil  time.Duration
	obstacle    error         // why the process has no part
	changed     chan struct{} // closed and replaced when that or the part does
}

// taken returns why the node cannot send, if waiting is unlikely to help.
func (n *Node) taken() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if errors.Is(n.obstacle, ErrTaken) || errors.Is(n.obstacle, relay.ErrSettings) {
		return n.obstacle
	}
	return nil
}

// isPassing reports whether an obstacle is that of a host that is ending, starting or full.
func isPassing(err error) bool {
	_, refused := errors.AsType[*shm.RefusedError](err)
	return refused || isAbandoned(err) || errors.Is(err, errYielding) || errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.EAGAIN)
}

func (n *Node) whyNoPart() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.obstacle != nil {
		return n.obstacle
	}
	return errNoPart
}

// setObstacle needs mu.
func (n *Node) setObstacle(err error) {
	close(n.changed)
	n.obstacle, n.changed = err, make(chan struct{})
}

// takePart hosts the node or attaches to it, again and again until it closes.
func (n *Node) takePart() {
	defer n.stopRemembering()
	var backoff flow.Backoff
	for graceUntil := clock.Now() + firstGrace; n.closing.Err() == nil; {
		err := n.serveTerm()
		if err == nil {
			backoff, graceUntil = flow.Backoff{}, clock.Now()+laterGrace
			continue
		}
		pause := backoff.Next(slowestCandidacy)
		if clock.Now() < graceUntil && !errors.Is(err, relay.ErrSettings) {
			pause = min(pause, firstGrace/4)
		} else {
			n.mu.Lock()
			n.setObstacle(err)
			n.mu.Unlock()
		}
		select {
		case <-time.After(pause):
		case <-n.closing.Done():
		}
	}
}

// serveTerm returns nil after a time as the host or as a guest.
func (n *Node) serveTerm() error {
	bar := n.whyNotHost()
	if bar == nil {
		n.stopRemembering()
		if claim, err := relay.Claim(n.addr); err == nil {
			return n.serveAsHost(claim)
		} else if !errors.Is(err, syscall.EADDRINUSE) {
			return err
		}
	}
	c, err := relay.Call(n.addr)
	if err != nil {
		if errors.Is(bar, errNoCertificate) && n.stopMemory == nil {
			n.stopMemory = relay.Remember(n.addr, n.terms.Load().Incarnation)
		}
		return cmp.Or(bar, fmt.Errorf("cannot reach the process that hosts %v: %w", n.addr, err))
	}
	pipe, err := n.attach(c)
	if err != nil {
		return err
	}
	n.stopRemembering()
	n.serveAsGuest(pipe)
	return nil
}

func (n *Node) stopRemembering() {
	if n.stopMemory != nil {
		n.stopMemory()
		n.stopMemory = nil
	}
}

func (n *Node) hasCertificate() bool { return !n.terms.Load().HasTLS() || n.identity.Load() != nil }

func (n *Node) whyNotHost() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case !n.hasCertificate():
		return errNoCertificate
	case n.standalones == 0 && clock.Now() < n.yieldUntil:
		return errYielding
	}
	return nil
}

func (n *Node) yield() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.yieldUntil = clock.Now() + yieldTime
}

// isTrusted reports whether a user may see all of this process's traffic.
func isTrusted(uid uint32) bool { return uid == 0 || int(uid) == os.Geteuid() }

// servesUser reports whether a host takes a user's processes, which then speak under its
// certificate. Root lends that to everyone only on the terms of a standalone node, which is there for it.
func servesUser(terms *relay.Terms, host, guest uint32) bool {
	return guest == host || guest == 0 || host == 0 && (terms.Lent || !terms.HasTLS())
}

// termsFor tells a user that is not served no more than why.
func (n *Node) termsFor(uid uint32) relay.Terms {
	n.mu.Lock()
	defer n.mu.Unlock()
	terms := *n.terms.Load()
	if terms.Standalone = n.standalones > 0; !servesUser(&terms, uint32(os.Geteuid()), uid) {
		return relay.Terms{Authorities: terms.Authorities}
	}
	return terms
}

// attach has no time limit: a process that holds the name is alive. It closes c.
func (n *Node) attach(c *net.UnixConn) (*relay.Pipe, error) {
	defer c.Close()
	defer context.AfterFunc(n.closing, func() { _ = c.CloseRead() })()
	owner, err := shm.Peer(c)
	if err != nil {
		return nil, err
	}
	taken := func(why string) error {
		return fmt.Errorf("%w, as user %d, %s; run `weft node %v` as root, or bind to another address", ErrTaken, owner.Uid, why, n.addr)
	}
	if !isTrusted(owner.Uid) {
		return nil, taken("who would see this one's traffic")
	}
	terms, err := relay.Hear[relay.Terms](c)
	if err == nil && !servesUser(&terms, owner.Uid, uint32(os.Geteuid())) {
		return nil, taken("with a certificate that is not for other users")
	}
	if err == nil {
		err = n.adopt(terms)
	}
	if err == nil {
		err = relay.Say(c, relay.Request{})
	}
	if err != nil {
		return nil, err
	}
	return relay.Accept(c)
}

// adopt takes on a host's terms. Only a standalone node may change what another one lent.
func (n *Node) adopt(terms relay.Terms) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	needed := n.asked
	if !terms.Standalone {
		needed = *n.terms.Load()
	}
	err := terms.Accept(needed)
	if err == nil {
		n.terms.Store(&terms)
	}
	return err
}

// runningPaths returns those of the address's node, if there is one.
func runningPaths(addr netip.Addr) []netip.Addr {
	c, err := relay.Call(addr)
	if err != nil {
		return nil
	}
	defer c.Close()
	_ = c.SetDeadline(time.Now().Add(joinPatience))
	terms, _ := relay.Hear[relay.Terms](c)
	return terms.Paths
}

// askToYield has the host, if there is one, give way to a standalone node, which carries on its incarnation.
func askToYield(addr netip.Addr, terms *relay.Terms) error {
	c, err := relay.Call(addr)
	if errors.Is(err, syscall.ECONNREFUSED) {
		return nil
	} else if err != nil {
		return err
	}
	defer c.Close()
	_ = c.SetDeadline(time.Now().Add(joinPatience))
	theirs, err := relay.Hear[relay.Terms](c)
	if err == nil {
		err = relay.Say(c, relay.Request{TakeOver: terms})
	}
	var refusal yieldRefusal
	if err == nil {
		refusal, err = relay.Hear[yieldRefusal](c)
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("%w, and does not answer", ErrTaken)
	case err != nil:
		return nil // it has gone by itself
	case refusal.Settings:
		return fmt.Errorf("%w: %s", relay.ErrSettings, refusal.Reason)
	case refusal.Reason != "":
		return fmt.Errorf("%w: %s", ErrTaken, refusal.Reason)
	}
	terms.Incarnation = theirs.Incarnation
	return nil
}

// A yieldRefusal is empty if the host has given way.
type yieldRefusal struct {
	Reason   string
	Settings bool
}

func (n *Node) whyNotYield(uid uint32, terms *relay.Terms) yieldRefusal {
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case n.standalones > 0:
		return yieldRefusal{Reason: fmt.Sprintf("process %d is a standalone node already", os.Getpid())}
	case !isTrusted(uid):
		return yieldRefusal{Reason: fmt.Sprintf("process %d gives way only to its own user or root", os.Getpid())}
	}
	if err := terms.Accept(n.asked); err != nil {
		return yieldRefusal{Settings: true, Reason: fmt.Sprintf("process %d has sockets there, which would refuse this node (%v)", os.Getpid(), err)}
	}
	return yieldRefusal{}
}
