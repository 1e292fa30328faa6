// Package publish shows a process's traffic to others: in the counters of the device's
// sysfs tree, and to the weft run --stats above it.
package publish

import (
	"sync"
	"time"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/settings"
	"github.com/weft-rdma/weft/internal/sysfs"
	"github.com/weft-rdma/weft/internal/tally"
)

// A process that is killed takes the traffic of its last interval with it.
const (
	statsInterval = 100 * time.Millisecond
	sysfsInterval = time.Second
)

// Start publishes now and then, and at exit.
func Start() {
	p := newPublisher(settings.Text(sysfs.Variable), settings.Text(tally.StatsVariable), bridge.Totals)
	interval := sysfsInterval
	switch {
	case p.stats != nil:
		interval = statsInterval
	case p.port == nil:
		return
	}
	p.publish()
	bridge.OnExit(p.publish)
	go func() {
		for range time.Tick(interval) {
			p.publish()
		}
	}()
}

type publisher struct {
	totals func() bridge.Counters

	mu          sync.Mutex
	last        *bridge.Counters   // nil until it has been published whole
	stats, port *tally.Contributor // nil if nobody asked
}

func newPublisher(sysfsRoot, statsDir string, totals func() bridge.Counters) *publisher {
	p := &publisher{totals: totals}
	if sysfsRoot != "" {
		p.port = sysfs.PortDir(sysfsRoot).NewContributor()
	}
	if statsDir != "" {
		p.stats = tally.Dir(statsDir).NewContributor()
	}
	return p
}

// publish is silent about failure: a process may outlive its weft run, or become another user.
func (p *publisher) publish() {
	p.mu.Lock()
	defer p.mu.Unlock()
	totals := p.totals()
	if p.last != nil && *p.last == totals {
		return
	}
	p.last = new(totals)
	counts := statsOf(totals)
	if p.stats != nil && p.stats.Publish(counts) != nil {
		p.last = nil
	}
	if p.port != nil && p.port.Publish(sysfs.PortCounts(counts)) != nil {
		p.last = nil
	}
}

func statsOf(c bridge.Counters) tally.Counts {
	return tally.Counts{
		tally.Processes:         1,
		tally.Sends:             c.Verbs.Sends,
		tally.Receives:          c.Verbs.Receives,
		tally.Writes:            c.Verbs.Writes,
		tally.Reads:             c.Verbs.Reads,
		tally.Atomics:           c.Verbs.Atomics,
		tally.DatagramsSent:     c.DatagramsSent,
		tally.DatagramsReceived: c.DatagramsReceived,
		tally.BytesSent:         c.Verbs.BytesPosted + c.DatagramBytesSent,
		tally.BytesReceived:     c.Verbs.BytesReceived + c.DatagramBytesReceived,
		tally.Errors:            c.Verbs.Errors,
	}
}
