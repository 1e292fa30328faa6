package udp

import (
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/wire/datagram"
)

// Flow control, without clock or socket. A sender follows each half of its window with a
// probe. A socket keeps order, so when the receiver reads the probe, all that came before
// has left its buffer or was lost, and it grants a window from there. Any grant thus makes
// up for every earlier loss, and neither end needs to remember the other.
const (
	// A sender that is held probes this often, and after so many goes on without credit.
	probeEvery = 50 * time.Millisecond
	maxProbes  = 5

	// A sender that pauses for this long starts afresh, and one that does not probes at least this often.
	lease = time.Second

	maxSenders = 32 // that a receiver tells apart; by then each share is minWindow
)

var (
	minWindow     = datagram.Cost(datagram.MaxLen)
	initialWindow = 3 * minWindow // needs no grant
)

// A credit is what a sender knows of one receiver. Amounts are sums of [datagram.Cost].
type credit struct {
	sent, probed, drained uint64
	window                uint64
	usedAt, probedAt      time.Duration

	held   bool
	probes int  // since it was first held
	silent bool // the receiver does not answer, so nothing waits for it
}

func (c *credit) lapsed(now time.Duration) bool { return c.window == 0 || now-c.usedAt >= lease }

// admits reports whether a datagram may go. If not, the caller asks again after a grant or probeEvery.
func (c *credit) admits(cost uint64, now time.Duration) bool {
	if c.lapsed(now) {
		*c = credit{sent: c.sent, probed: c.sent, drained: c.sent, window: initialWindow, probedAt: now}
	}
	c.usedAt = now
	switch {
	case c.silent || c.sent+cost <= c.drained+c.window:
		c.held, c.probes = false, 0
	case c.probes >= maxProbes && now-c.probedAt >= probeEvery:
		c.held, c.probes, c.silent = false, 0, true
	case !c.held && c.probed == c.sent:
		c.held, c.probes = true, 1 // the one that is on its way
	default:
		c.held = true
	}
	return !c.held
}

func (c *credit) spend(cost uint64) { c.sent += cost }

// probeDue says whether a probe should follow the datagram that was last admitted or refused.
func (c *credit) probeDue() bool {
	switch quiet := c.usedAt - c.probedAt; {
	case c.silent:
		return quiet >= probeEvery
	case c.held:
		return c.probed != c.sent || quiet >= probeEvery
	default:
		return c.sent-c.probed >= c.window/2 || quiet >= lease
	}
}

func (c *credit) probe() datagram.Control {
	if c.probed, c.probedAt = c.sent, c.usedAt; c.held {
		c.probes++
	}
	return datagram.Control{Kind: datagram.Probe, Position: c.sent}
}

// accept ignores a grant that was overtaken, or that answers no probe.
func (c *credit) accept(grant datagram.Control) bool {
	if grant.Position < c.drained || grant.Position > c.probed {
		return false
	}
	c.drained, c.window, c.silent = grant.Position, max(uint64(grant.Window), minWindow), false
	return true
}

// A ledger shares a receiver's budget among its senders. What they may have in
// its socket is at most the budget, and initialWindow for each.
type ledger struct {
	budget   uint64
	accounts [maxSenders]account
}

type account struct {
	sender   netip.AddrPort
	position uint64
	promised uint64 // beyond position, by any grant
	expires  time.Duration
}

func (l *ledger) grant(sender netip.AddrPort, position uint64, now time.Duration) datagram.Control {
	var own, vacant *account
	senders, free := uint64(1), l.budget
	for i := range l.accounts {
		switch a := &l.accounts[i]; {
		case now >= a.expires:
			vacant = a
		case a.sender == sender:
			own = a
		default:
			senders++
			free -= min(free, a.promised)
		}
	}
	window := minWindow
	if own == nil && vacant != nil {
		own = vacant
		*own = account{sender: sender, promised: initialWindow}
	}
	if own != nil {
		// Windows grow by steps, so that the first of several senders does not get everything.
		window = max(minWindow, min(l.budget/senders, max(free, initialWindow), 2*own.promised))
		unused := own.promised - min(own.promised, position-own.position)
		own.position, own.promised, own.expires = position, max(window, unused), now+2*lease
	}
	return datagram.Control{Kind: datagram.Grant, Window: uint32(window), Position: position}
}
