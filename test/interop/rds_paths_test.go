//go:build interop

package interop

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/test/interop/internal/rdsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
)

// A path is one of the two links between a pair of sites.
type path int

const (
	primary path = iota
	backup
)

func (p path) other() path { return 1 - p }

func (p path) String() string { return [...]string{"primary", "backup"}[p] }

// A site is a namespace with a link and an address on each path. Its node has the primary address.
type site struct {
	ends  [2]*lab.Host
	addrs [2]netip.Addr
	opts  rdsagent.Options // for all of its sockets
}

func (s *site) host() *lab.Host { return s.ends[primary] }
func (s *site) ip() netip.Addr  { return s.addrs[primary] }

// start runs a process on the site and binds a socket in it.
func (s *site) start(t *testing.T, port uint16) (*rdsagent.Agent, *rdsagent.Socket) {
	t.Helper()
	agent := rdsagent.Start(t, s.host(), rdsagent.Weft, s.ip())
	return agent, agent.Bind(port, s.opts)
}

// A twoPaths is two sites joined by two links.
type twoPaths struct{ near, far *site }

type joinFunc func(t testing.TB, a, b *lab.Host) (aEnd, bEnd *lab.Host)

// newTwoPaths orders the near site's node against the far one's as given. The
// backup addresses have the opposite order, which must not matter.
func newTwoPaths(t *testing.T, order lab.Order, join joinFunc) twoPaths {
	t.Helper()
	subnets := [2]string{"192.0.2.0/24", "198.51.100.0/24"}
	if order.IPv6 {
		subnets = [2]string{"2001:db8::/64", "2001:db8:1::/64"}
	}
	n := twoPaths{new(site), new(site)}
	near, far := lab.Alone(t), lab.Alone(t)
	for _, p := range []path{primary, backup} {
		n.near.ends[p], n.far.ends[p] = join(t, near, far)
		lowFirst := n.sites()
		if order.HostLower != (p == primary) {
			slices.Reverse(lowFirst)
		}
		subnet := netip.MustParsePrefix(subnets[p])
		addr := subnet.Addr()
		for _, s := range lowFirst {
			addr = addr.Next()
			s.addrs[p] = addr
			s.ends[p].AddAddr(t, netip.PrefixFrom(addr, subnet.Bits()))
		}
		n.awaitReach(t, p)
	}
	for _, s := range n.sites() {
		s.opts.Paths = s.addrs[backup:]
	}
	return n
}

func (n twoPaths) sites() []*site { return []*site{n.near, n.far} }

// throttle keeps data in flight on both paths, and spares the processors.
func (n twoPaths) throttle(t *testing.T, megabitsPerSecond int) {
	t.Helper()
	for _, end := range slices.Concat(n.near.ends[:], n.far.ends[:]) {
		end.Throttle(t, megabitsPerSecond)
	}
}

func (n twoPaths) awaitReach(t *testing.T, p path) {
	t.Helper()
	n.near.ends[p].AwaitReach(t, n.far.ends[p], n.far.addrs[p])
	n.far.ends[p].AwaitReach(t, n.near.ends[p], n.near.addrs[p])
}

// uses reports whether the node of an agent on the near site is connected over p.
func (n twoPaths) uses(near *rdsagent.Agent, p path) bool {
	c := near.Connection(n.far.ip())
	return c.State == "up" && c.Local.Addr() == n.near.addrs[p] && c.Remote.Addr() == n.far.addrs[p]
}

func (n twoPaths) awaitPath(t *testing.T, near *rdsagent.Agent, p path) {
	t.Helper()
	lab.Await(t, "the connection to be on the "+p.String()+" path", func() bool { return n.uses(near, p) })
}

// awaitOneConnection asks the kernels: each site must come down to one connection, over p.
func (n twoPaths) awaitOneConnection(t *testing.T, p path) {
	t.Helper()
	near, far := n.near.addrs[p], n.far.addrs[p]
	for _, s := range n.sites() {
		lab.Await(t, "one connection to remain, on the "+p.String()+" path", func() bool {
			out := s.host().TCPConns(t, near, netip.AddrPortFrom(far, rds.NodePort))
			in := s.host().TCPConns(t, far, netip.AddrPortFrom(near, rds.NodePort))
			return len(out)+len(in) == 1 && len(s.host().TCPConnsOfPort(t, rds.NodePort)) == 1
		})
	}
}

// A linkFault fails a link, working from its end a. Heal says whether traffic ran into it.
type linkFault struct {
	name  string
	start func(t *testing.T, a, b *lab.Host) (heal func() (felt bool))
}

var (
	linkDown = linkFault{"link down", func(t *testing.T, a, _ *lab.Host) func() bool {
		a.SetLink(t, false)
		return func() bool { a.SetLink(t, true); return true }
	}}
	linkReset = linkFault{"reset", func(t *testing.T, a, _ *lab.Host) func() bool {
		heal := a.Filter(t, lab.Reset)
		return func() bool { return heal() > 0 }
	}}
	silentDrop = linkFault{"silent drop", func(t *testing.T, a, b *lab.Host) func() bool {
		healA, healB := a.Filter(t, lab.Drop), b.Filter(t, lab.Drop)
		return func() bool { return healA()+healB() > 0 }
	}}
	oneWayDrop = linkFault{"one-way drop", func(t *testing.T, a, _ *lab.Host) func() bool {
		heal := a.Filter(t, lab.Drop)
		return func() bool { return heal() > 0 }
	}}
	linkFaults = []linkFault{linkDown, linkReset, silentDrop, oneWayDrop}
)

// fail starts a fault on p, working from one of the sites. Once heal returns, the link carries packets.
func (n twoPaths) fail(t *testing.T, p path, f linkFault, from *site) (heal func() (felt bool)) {
	t.Helper()
	a, b := n.near.ends[p], n.far.ends[p]
	if from == n.far {
		a, b = b, a
	}
	undo := f.start(t, a, b)
	return func() bool {
		t.Helper()
		felt := undo()
		n.awaitReach(t, p)
		return felt
	}
}

// maxStall is far above the 250 ms that failover aims for, as the machine may
// be busy, and far below the wait for a timeout.
const maxStall = 5 * time.Second

// awaitEvents waits for the socket to have had as many events as want, and compares their kinds.
func awaitEvents(t *testing.T, s *rdsagent.Socket, want ...rds.PeerEventKind) []rdsagent.Event {
	t.Helper()
	events := s.Events()
	for deadline := time.Now().Add(lab.Patience / 2); len(events) < len(want) && time.Now().Before(deadline); events = s.Events() {
		time.Sleep(10 * time.Millisecond)
	}
	if !slices.EqualFunc(events, want, func(e rdsagent.Event, kind rds.PeerEventKind) bool { return e.Kind == kind }) {
		t.Fatalf("%v had events %v, want %v", s, events, want)
	}
	return events
}
