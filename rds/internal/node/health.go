package node

import (
	"fmt"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/rds/internal/relay"
	"github.com/weft-rdma/weft/rds/internal/session"
)

// A connection's health goes by the peer's kernel, which answers for a busy or stopped process too.

const (
	// TCP's own retries back off to minutes, so a connection that has been
	// silent this long is dropped: a fresh one notices a healed path at once.
	maxSilence = 5 * time.Second
	slowHealth = 250 * time.Millisecond

	// Where there is another route, it is tried after this long and three round
	// trips. A kernel may hold back an acknowledgement for 40 ms.
	doubtAfter  = 100 * time.Millisecond
	quickHealth = 20 * time.Millisecond
)

var errLongSilence = fmt.Errorf("the peer's host was silent for %v", maxSilence)

func (c *conn) healthEvery() time.Duration {
	if c.hasDetours {
		return quickHealth
	}
	return slowHealth
}

// watchAnswer follows a write, and makes sure that a failed path is noticed in time.
func (p *peer) watchAnswer(c *conn) {
	if p.checkAt == session.Never && (c.hasDetours || len(p.channels) > 0) {
		p.checkAt = p.burst.LastWrite() + c.healthEvery()
	}
}

// checkHealth runs on every tick, and keeps ticks coming while an answer is owed.
func (p *peer) checkHealth(now time.Duration) {
	c := p.conn
	if c.host == nil {
		if !c.isSilent(now) {
			p.contact = now // or the host would have said
		}
		return
	}
	health := c.tcp.Health()
	if !health.Owed {
		p.contact, c.owedSince = now, 0
		return
	}
	// Before now it may have had no reason to speak: what it owed at the last look
	// may be long settled, if this process has been stopped since.
	if c.owedSince == 0 || health.Acked != c.acked {
		p.contact, c.owedSince, c.acked = now, now, health.Acked
	}
	p.contact, p.checkAt = max(p.contact, now-health.Silence), now+c.healthEvery()
	silence := now - p.contact
	if silence >= maxSilence {
		c.cut(errLongSilence)
	} else if c.hasDetours && !health.WindowShut && silence >= doubtAfter+3*health.RoundTrip {
		c.doubtedUntil = max(c.doubtedUntil, now+2*quickHealth)
		p.start()
	}
	if silence >= slowHealth && now-c.silenceHeardAt >= slowHealth/2 {
		c.silenceHeardAt = now
		for _, ch := range p.channels {
			ch.guest.pipe.SendNumber(relay.Silent, ch.id, int(silence.Milliseconds()))
		}
	}
}

// silence returns for how long the peer's host has owed an answer, once that is long enough to matter.
func (p *peer) silence() time.Duration {
	if now := clock.Now(); p.conn.isSilent(now) {
		return now - p.contact
	}
	return 0
}

func (c *conn) isSilent(now time.Duration) bool {
	return c.silenceHeardAt != 0 && now-c.silenceHeardAt <= 2*slowHealth
}
