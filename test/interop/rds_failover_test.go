//go:build interop

package interop

import (
	"net/netip"
	"testing"
	"time"

	"github.com/weft-rdma/weft/rds"
	"github.com/weft-rdma/weft/test/interop/internal/rdsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
)

// bothOrders has each order of addresses, and each family, once.
var bothOrders = []lab.Order{{HostLower: true}, {IPv6: true}}

// eachTwoPaths runs test on a network of its own for each order. Subtests are named for the near site.
func eachTwoPaths(t *testing.T, orders []lab.Order, test func(t *testing.T, n twoPaths)) {
	for _, order := range orders {
		t.Run(order.String(), func(t *testing.T) {
			t.Parallel()
			n := newTwoPaths(t, order, lab.Join)
			n.throttle(t, 100)
			test(t, n)
		})
	}
}

// A conversation is an exchange each way between a process on each site.
type conversation struct {
	near, far *rdsagent.Agent
	exchanges []*rdsagent.Exchange
}

func (n twoPaths) converse(t *testing.T) conversation {
	t.Helper()
	near, nearClient := n.near.start(t, 4000)
	far, farServer := n.far.start(t, 5000)
	c := conversation{near, far, []*rdsagent.Exchange{
		rdsagent.StartExchange(nearClient, farServer),
		rdsagent.StartExchange(far.Bind(5001, n.far.opts), near.Bind(4001, n.near.opts)),
	}}
	c.advance()
	// On a busy machine, the first connection to be made may be on the backup path.
	n.awaitPath(t, near, primary)
	n.awaitOneConnection(t, primary)
	for _, e := range c.exchanges {
		awaitEvents(t, e.Client.Watch(), rds.PeerUp)
	}
	return c
}

func (c conversation) advance() time.Duration { return rdsagent.Advance(c.exchanges...) }

// stop ends the conversation, and checks that each site had exactly these events.
func (c conversation) stop(t *testing.T, events ...rds.PeerEventKind) {
	t.Helper()
	for _, e := range c.exchanges {
		e.Stop()
		awaitEvents(t, e.Client, events...)
	}
}

func checkStall(t *testing.T, after string, stall time.Duration) {
	t.Helper()
	t.Logf("%s: stalled for %v", after, stall.Round(time.Millisecond))
	if stall > maxStall {
		t.Errorf("that is more than %v", maxStall)
	}
}

func TestFailoverReturnsToHealedPrimary(t *testing.T) {
	eachTwoPaths(t, lab.Orders, func(t *testing.T, n twoPaths) {
		c := n.converse(t)
		events := []rds.PeerEventKind{rds.PeerUp}
		for _, fault := range []linkFault{linkDown, silentDrop} {
			heal := n.fail(t, primary, fault, n.near)
			checkStall(t, fault.name, c.advance())
			n.awaitPath(t, c.near, backup)
			n.awaitOneConnection(t, backup)

			heal()
			healed := time.Now()
			n.awaitPath(t, c.near, primary)
			t.Logf("back on the primary path %v after it healed", time.Since(healed).Round(time.Millisecond))
			checkStall(t, "return", c.advance())
			n.awaitOneConnection(t, primary)
			events = append(events, rds.PeerPathChanged, rds.PeerPathChanged)
		}
		c.stop(t, events...)
	})
}

// Only a node with something unacknowledged can notice a silent failure, and it
// may be the one that does not make connections.
func TestFailoverWithTrafficOneWay(t *testing.T) {
	for _, tc := range []struct {
		name   string
		midway bool
	}{{"flowing", true}, {"idle", false}} {
		t.Run(tc.name, func(t *testing.T) {
			eachTwoPaths(t, lab.Orders, func(t *testing.T, n twoPaths) {
				near, sender := n.near.start(t, 4000)
				_, receiver := n.far.start(t, 5000)
				stream := bulk.Part(0, head)
				transfer(t, sender, receiver, stream)
				for _, fault := range []linkFault{silentDrop, linkDown, linkReset} {
					n.awaitPath(t, near, primary)
					var send *rdsagent.Call
					if tc.midway {
						stream = stream.Next(2000) // half a second's worth
						send = sender.Send(receiver, stream)
						receiver.Receive(sender, stream.Part(0, 1)).Wait()
					}
					heal := n.fail(t, primary, fault, n.far)
					if tc.midway {
						receiver.Receive(sender, stream.Part(1, stream.Count-1)).Wait()
						send.Wait()
					} else {
						time.Sleep(300 * time.Millisecond)
					}
					stream = stream.Next(1)
					start := time.Now()
					transfer(t, sender, receiver, stream)
					checkStall(t, "a datagram after "+fault.name, time.Since(start))
					n.awaitPath(t, near, backup)
					heal()
				}
			})
		})
	}
}

func TestSlowPeerIsNotMistakenForDeadPath(t *testing.T) {
	const timeout, pause = 2 * time.Second, 3 * time.Second
	for name, hold := range map[string]func(*testing.T, *lab.Process){
		"stopped": func(t *testing.T, p *lab.Process) {
			resume := p.Stop(t)
			time.Sleep(pause)
			resume()
		},
		"starved": func(t *testing.T, p *lab.Process) { p.Starve(t, pause) },
	} {
		t.Run(name, func(t *testing.T) {
			eachTwoPaths(t, bothOrders, func(t *testing.T, n twoPaths) {
				n.near.opts.Timeout, n.far.opts.Timeout = timeout, timeout
				c := n.converse(t)
				// More than TCP's window takes, so that it closes.
				sender, receiver := c.near.Bind(4002, n.near.opts), c.far.Bind(5002, n.far.opts)
				stream := bulk.Part(0, 4000)
				connects := c.near.Connection(n.far.ip()).Connects
				send, receive := sender.Send(receiver, stream), receiver.Receive(sender, stream)
				hold(t, c.far.Process)
				t.Logf("the peer kept traffic waiting for %v", c.advance().Round(time.Millisecond))
				send.Wait()
				receive.Wait()
				c.stop(t, rds.PeerUp)
				if now := c.near.Connection(n.far.ip()); now.Connects != connects {
					t.Errorf("the connection was made %d more times: %+v", now.Connects-connects, now)
				}
			})
		})
	}
}

func TestDistantPeerIsNotMistakenForDeadPath(t *testing.T) {
	distant := func(t testing.TB, a, b *lab.Host) (_, _ *lab.Host) {
		return lab.JoinDelayed(t, a, b, 20*time.Millisecond)
	}
	for _, order := range bothOrders {
		t.Run(order.String(), func(t *testing.T) {
			t.Parallel()
			n := newTwoPaths(t, order, distant)
			c := n.converse(t)
			time.Sleep(3 * time.Second)
			c.advance()
			awaitEvents(t, c.exchanges[0].Client, rds.PeerUp)

			// A real failure is still noticed.
			n.fail(t, primary, silentDrop, n.near)
			checkStall(t, silentDrop.name, c.advance())
			c.stop(t, rds.PeerUp, rds.PeerPathChanged)
		})
	}
}

func TestPeerEventsTellAPeersStory(t *testing.T) {
	eachTwoPaths(t, bothOrders, func(t *testing.T, n twoPaths) {
		n.near.opts.Timeout = 2 * time.Second
		host, inHost := n.near.start(t, 4000)
		_, attached := n.near.start(t, 4001)
		far, peer := n.far.start(t, 5000)
		inHost.Watch()
		attached.Watch()
		var story []rds.PeerEventKind
		expect := func(kind rds.PeerEventKind, over path) {
			t.Helper()
			story = append(story, kind)
			for _, s := range []*rdsagent.Socket{inHost, attached} {
				got := awaitEvents(t, s, story...)[len(story)-1]
				want := rdsagent.Event{Kind: kind, Peer: n.far.ip(), Local: n.near.addrs[over], Remote: n.far.addrs[over]}
				if kind == rds.PeerLost && (got.Peer != want.Peer || got.Why == "") {
					t.Errorf("%v had event %v, want one about %v with a cause", s, got, want.Peer)
				} else if kind != rds.PeerLost && got != want {
					t.Errorf("%v had event %v, want %v", s, got, want)
				}
			}
		}
		one := rdsagent.Stream{Count: 1, Sizes: mixedSizes}

		// The backup link is out whenever a connection could be made on either.
		healBackup := n.fail(t, backup, silentDrop, n.near)
		transfer(t, attached, peer, one)
		expect(rds.PeerUp, primary)
		healBackup()
		awaitEvents(t, host.Bind(4002, n.near.opts).Watch(), rds.PeerUp) // a latecomer is told too

		heal := n.fail(t, primary, silentDrop, n.near)
		transfer(t, inHost, peer, one)
		expect(rds.PeerPathChanged, backup)
		heal()
		expect(rds.PeerPathChanged, primary)

		n.fail(t, backup, silentDrop, n.near)
		far.Kill()
		_, peer = n.far.start(t, 5000)
		transfer(t, peer, inHost, one)
		expect(rds.PeerRestarted, primary)

		heal = n.fail(t, primary, silentDrop, n.near)
		sender := host.Bind(4003, n.near.opts)
		sender.Send(peer, one).Wait()
		if sender.Flush().WaitReport().Report == nil {
			t.Fatal("a datagram crossed two dead links")
		}
		expect(rds.PeerLost, primary)

		heal()
		transfer(t, sender, peer, one.Next(1))
		expect(rds.PeerUp, primary)
	})
}

// The stranger has a link of its own to the near site. It puts the far site's
// addresses on its loopback link, so that an unchanged Weft will name them.
func TestStrangerCannotClaimAPeersTraffic(t *testing.T) {
	own, nearby := netip.MustParsePrefix("203.0.113.2/24"), netip.MustParsePrefix("203.0.113.1/24")
	eachTwoPaths(t, lab.Orders[:2], func(t *testing.T, n twoPaths) {
		loopback := lab.Alone(t)
		stranger, nearEnd := lab.Join(t, loopback, n.near.host())
		stranger.AddAddr(t, own)
		nearEnd.AddAddr(t, nearby)
		for p := range n.far.addrs {
			loopback.AddAddr(t, netip.PrefixFrom(n.far.addrs[p], 32))
			stranger.Route(t, n.near.addrs[p])
		}
		c := n.converse(t)
		victim := c.near.Bind(4002, n.near.opts).Watch()
		one := rdsagent.Stream{Count: 1, Sizes: mixedSizes}

		// A failure is the stranger's best chance, as the near site then looks for another way.
		failOver := func(claimant *rdsagent.Socket) {
			t.Helper()
			heal := n.fail(t, primary, silentDrop, n.near)
			checkStall(t, silentDrop.name, c.advance())
			n.awaitPath(t, c.near, backup)
			claimant.ReceiveNothing(500 * time.Millisecond).Wait()
			heal()
			n.awaitPath(t, c.near, primary)
		}

		// The peer's addresses as the stranger's paths.
		agent := rdsagent.Start(t, stranger, rdsagent.Weft, own.Addr())
		claimant := agent.Bind(5000, rdsagent.Options{Paths: n.far.addrs[:]})
		transfer(t, claimant, victim, one)
		failOver(claimant)
		// Nor does the peer get what is meant for the stranger, which Advance would notice.
		heal := lab.Partition(t, stranger, nearEnd)
		send := victim.Send(claimant, one)
		time.Sleep(time.Second)
		c.advance()
		heal()
		send.Wait()
		claimant.Receive(victim, one).Wait()
		claimant.Close().Wait()
		agent.Kill()

		// The stranger's address as a path of the peer.
		stranger.SendFrom(t, n.far.ip(), own.Addr())
		agent = rdsagent.Start(t, stranger, rdsagent.Weft, n.far.ip())
		claimant = agent.Bind(5000, rdsagent.Options{Paths: []netip.Addr{own.Addr()}, Timeout: 2 * time.Second})
		claimant.Send(victim, one).Wait()
		flush := claimant.Flush()
		failOver(claimant)
		if report := flush.WaitReport().Report; report == nil {
			t.Error("the stranger delivered a datagram in the peer's name")
		} else {
			t.Log(report.Text)
		}
		victim.ReceiveNothing(time.Millisecond).Wait()

		for _, e := range victim.Events() {
			if e.Peer == n.far.ip() && (e.Remote == own.Addr() || e.Kind != rds.PeerUp && e.Kind != rds.PeerPathChanged) {
				t.Errorf("the stranger caused event %v", e)
			}
		}
		for _, e := range c.exchanges {
			e.Stop()
		}
	})
}

func TestAProcessJoinsANodeWhosePathHasGone(t *testing.T) {
	n := newTwoPaths(t, lab.Order{HostLower: true}, lab.Join)
	n.near.start(t, 4000)
	_, remote := n.far.start(t, 5000)
	n.near.host().Run(t, "ip", "address", "flush", "to", n.near.addrs[backup].String())
	_, latecomer := n.near.start(t, 4001)
	transfer(t, latecomer, remote, rdsagent.Stream{Count: 10, Sizes: mixedSizes})
}
