//go:build interop

package interop

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/testcert"
	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/test/interop/internal/rdsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
)

func TestTrafficSurvivesLinkFailuresAndKills(t *testing.T) {
	soak(t, newTwoPaths(t, lab.Order{HostLower: true}, lab.Join), 100, 20)
}

func TestTrafficSurvivesLinkFailuresAndKillsWithTLS(t *testing.T) {
	n := newTwoPaths(t, lab.Order{IPv6: true}, lab.Join)
	ca := testcert.NewCA(t)
	for _, s := range n.sites() {
		s.opts.TLS = ca.Issue(s.ip()).Write(t.TempDir(), "node")
	}
	soak(t, n, 16, 8)
}

func soak(t *testing.T, n twoPaths, linkFailures, kills int) {
	n.throttle(t, 200)
	c := &cluster{
		twoPaths: n, t: t, weft: lab.Build(t, "cmd/weft"),
		members: map[*site][]*member{}, stalls: map[string][]time.Duration{},
	}
	defer c.logStalls()
	for range membersPerSite {
		c.join(n.near)
		c.join(n.far)
	}
	c.advance()
	for range 5 {
		time.Sleep(100 * time.Millisecond)
		c.measure("no fault")
	}
	for kill := range kills {
		for c.linkFailures < linkFailures*(kill+1)/kills {
			c.failLinkInUse()
		}
		victim := n.sites()[kill%2]
		switch kill / 2 % 4 {
		case 0:
			c.killHost(victim, "kill")
		case 2:
			c.killStandaloneNode(victim)
		default:
			c.killHostWithPrimaryDown(victim, []linkFault{linkDown, silentDrop}[kill/4%2])
		}
	}
	c.stop()
}

const membersPerSite = 3

// A member is a process of a cluster.
type member struct {
	*rdsagent.Agent
	watcher  *rdsagent.Socket // only collects events
	lastPort uint16
}

// A cluster keeps an exchange going between each process of one site and each
// of the other. So whichever is killed, some exchanges live across its death.
type cluster struct {
	twoPaths
	t    *testing.T
	weft string

	members   map[*site][]*member
	exchanges []*rdsagent.Exchange

	joined, linkFailures int
	stalls               map[string][]time.Duration // by kind of fault
}

func (c *cluster) opposite(s *site) *site {
	if s == c.near {
		return c.far
	}
	return c.near
}

func (c *cluster) join(s *site) {
	c.joined++
	m := &member{lastPort: uint16(1000 * c.joined)}
	m.Agent, m.watcher = s.start(c.t, m.lastPort)
	m.watcher.Watch()
	c.members[s] = append(c.members[s], m)
	bind := func(m *member, on *site) *rdsagent.Socket {
		m.lastPort++
		return m.Bind(m.lastPort, on.opts)
	}
	for i, partner := range c.members[c.opposite(s)] {
		client, server := bind(m, s), bind(partner, c.opposite(s))
		if (c.joined+i)%2 == 0 {
			client, server = server, client
		}
		c.exchanges = append(c.exchanges, rdsagent.StartExchange(client, server))
	}
}

func (c *cluster) advance() time.Duration {
	c.t.Helper()
	return rdsagent.Advance(c.exchanges...)
}

// measure waits for all traffic to move, and puts its longest stall down to a kind of fault.
func (c *cluster) measure(kind string) {
	c.t.Helper()
	c.record(kind, c.advance())
}

func (c *cluster) record(kind string, stall time.Duration) {
	c.t.Helper()
	c.stalls[kind] = append(c.stalls[kind], stall)
	if stall > maxStall {
		c.t.Errorf("%s, after %d link failures: traffic stalled for %v", kind, c.linkFailures, stall)
	}
}

func (c *cluster) observer() *rdsagent.Agent { return c.members[c.near][0].Agent }

// failLinkInUse fails the paths in turn, so that each kind of fault meets each path from each end.
func (c *cluster) failLinkInUse() {
	p, round := path(c.linkFailures%2), c.linkFailures/2
	fault, from := linkFaults[round%len(linkFaults)], c.sites()[round/len(linkFaults)%2]
	// Traffic goes back to a healed primary path when it likes, and so may escape a fault on the other.
	for range 20 {
		if p == primary {
			c.awaitPath(c.t, c.observer(), primary)
			c.measure("between faults")
		} else if !c.uses(c.observer(), backup) {
			heal := c.fail(c.t, primary, linkReset, from)
			c.awaitPath(c.t, c.observer(), backup)
			c.measure("between faults")
			heal()
			continue
		}
		heal := c.fail(c.t, p, fault, from)
		stall := c.advance()
		c.awaitPath(c.t, c.observer(), p.other())
		if heal() {
			c.linkFailures++
			c.record(fault.name+", "+p.String(), stall)
			return
		}
	}
	c.t.Fatalf("no %s caught traffic on the %v path", fault.name, p)
}

// awaitHost returns the member that hosts a site's node.
func (c *cluster) awaitHost(s *site) *member {
	var hosts []*member
	lab.Await(c.t, "exactly one process to host the node", func() bool {
		hosts = slices.DeleteFunc(slices.Clone(c.members[s]), func(m *member) bool { return !m.Hosts() })
		return len(hosts) == 1
	})
	return hosts[0]
}

// killHost kills the member that hosts the node, and replaces it once the others have recovered.
func (c *cluster) killHost(s *site, kind string) {
	victim := c.awaitHost(s)
	c.checkEvents(victim)
	c.measure("between faults")
	victim.Kill()

	c.members[s] = slices.DeleteFunc(c.members[s], func(m *member) bool { return m == victim })
	var bereaved []*rdsagent.Socket
	c.exchanges = slices.DeleteFunc(c.exchanges, func(e *rdsagent.Exchange) bool {
		if e.Involves(victim.Agent) {
			bereaved = append(bereaved, e.Survivor(victim.Agent))
		}
		return e.Involves(victim.Agent)
	})
	c.measure(kind)
	c.awaitHost(s)
	for _, socket := range bereaved {
		socket.Abort().Wait()
	}
	c.join(s)
}

// The successor can reach the peer only if it knows the peer's paths.
func (c *cluster) killHostWithPrimaryDown(s *site, fault linkFault) {
	heal := c.fail(c.t, primary, fault, s)
	c.awaitPath(c.t, c.observer(), backup)
	c.measure(fault.name + ", before a kill")
	c.killHost(s, "kill during "+fault.name)
	c.awaitPath(c.t, c.observer(), backup)
	heal()
}

// killStandaloneNode has `weft node` take the node from a member and carry it over each path, and kills it.
func (c *cluster) killStandaloneNode(s *site) {
	argv := []string{c.weft, "node", s.ip().String(), "--path", s.addrs[backup].String()}
	if s.opts.TLS != (testcert.Files{}) {
		argv = append(argv, s.opts.TLS.Flags()...)
	}
	before := c.awaitHost(s)
	c.measure("between faults")
	node := lab.Start(c.t, s.host().Command(c.t.Context(), argv...))
	lab.Await(c.t, "`weft node` to take over", func() bool { return !before.Hosts() })
	c.measure("handover to weft node")
	c.failLinkInUse()
	c.failLinkInUse()
	c.measure("between faults")
	if slices.ContainsFunc(c.members[s], (*member).Hosts) {
		c.t.Fatal("a member hosts the node beside `weft node`")
	}
	node.Kill()
	c.measure("kill of weft node")
	c.awaitHost(s)
}

// checkEvents fails if a member has been told of anything but its peer's paths.
func (c *cluster) checkEvents(m *member) {
	events := m.watcher.Events()
	for i, e := range events {
		if want := []rds.PeerEventKind{rds.PeerUp, rds.PeerPathChanged}[min(i, 1)]; e.Kind != want {
			c.t.Errorf("event %d of %v is %v, want %v", i, m.watcher, e, want)
		}
	}
	if len(events) == 0 {
		c.t.Errorf("%v had no event", m.watcher)
	}
}

func (c *cluster) stop() {
	c.awaitPath(c.t, c.observer(), primary)
	c.measure("between faults")
	c.awaitOneConnection(c.t, primary)
	requests := 0
	for _, e := range c.exchanges {
		requests += e.Stop()
	}
	for _, m := range slices.Concat(c.members[c.near], c.members[c.far]) {
		c.checkEvents(m)
	}
	c.t.Logf("%d link failures; the last %d exchanges completed %d requests", c.linkFailures, len(c.exchanges), requests)
}

func (c *cluster) logStalls() {
	const target = 250 * time.Millisecond
	for _, kind := range slices.Sorted(maps.Keys(c.stalls)) {
		stalls := slices.Sorted(slices.Values(c.stalls[kind]))
		inTime, _ := slices.BinarySearch(stalls, target)
		c.t.Logf("%-26s %3d times: median stall %4d ms, longest %4d ms, %d over %v", kind, len(stalls),
			stalls[len(stalls)/2].Milliseconds(), stalls[len(stalls)-1].Milliseconds(), len(stalls)-inTime, target)
	}
}
