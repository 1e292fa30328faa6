package rds_test

import (
	"context"
	"net/netip"
	"syscall"
	"testing"
	"time"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds"
)

func wantEvent(t *testing.T, events <-chan rds.PeerEvent, kind rds.PeerEventKind, peer netip.Addr) rds.PeerEvent {
	t.Helper()
	select {
	case e := <-events:
		if e.Kind != kind || e.Peer != peer || (e.Err != nil) != (kind == rds.PeerLost) {
			t.Fatalf("got %+v, want %v of %v", e, kind, peer)
		}
		return e
	case <-time.After(patience):
		t.Fatalf("got no event, want %v of %v", kind, peer)
		return rds.PeerEvent{}
	}
}

func wantNoEvent(t *testing.T, events <-chan rds.PeerEvent, wait time.Duration) {
	t.Helper()
	select {
	case e := <-events:
		t.Fatalf("got %+v, want no event", e)
	case <-time.After(wait):
	}
}

func wantClosed(t *testing.T, events <-chan rds.PeerEvent) {
	t.Helper()
	select {
	case e, open := <-events:
		if open {
			t.Fatalf("got %+v, want the channel closed", e)
		}
	case <-time.After(patience):
		t.Fatal("the channel stays open")
	}
}

// onEachWatcher runs a test whose sender hosts its node, and whose sender is attached.
func onEachWatcher(t *testing.T, test func(*testing.T, path)) {
	onEachTCPPath(t, test)
	onAttachedPath(t, func(t *testing.T, p path) {
		p.to = newHost() // where nothing runs yet
		test(t, p)
	})
}

func TestPeerEventsTellOfAPeerThatComesRestartsAndIsLost(t *testing.T) {
	t.Parallel()
	onEachWatcher(t, func(t *testing.T, p path) {
		p.config.Timeout = time.Second
		a, successor := p.sender(t), unboundPuppet(t)
		events := a.PeerEvents(t.Context())
		first := startPuppet(t, anyPort(p.to), p.config)
		first.exchange(t, a)
		if e := wantEvent(t, events, rds.PeerUp, p.to); e.Local != p.from || e.Remote != p.to {
			t.Fatalf("got %+v, want the path from %v", e, p.from)
		}

		must(t, a.Flush(within(t, patience)))
		first.kill()
		must(t, successor.bind(anyPort(p.to), p.config))
		successor.exchange(t, a)
		wantEvent(t, events, rds.PeerRestarted, p.to)

		must(t, a.Flush(within(t, patience)))
		killed := time.Now()
		successor.kill()
		if wantEvent(t, events, rds.PeerLost, p.to); time.Since(killed) < p.config.Timeout {
			t.Errorf("lost after only %v", time.Since(killed))
		}
		wantNoEvent(t, events, 20*time.Millisecond)
	})
}

func TestAPeerThatCallsFromAnotherOfItsPathsIsAChangeOfPath(t *testing.T) {
	c, peer, further := listen(t, overTCP, anyPort(newHost())), lowHost(), lowHost()
	events, own := c.PeerEvents(t.Context()), c.LocalAddrPort().Addr()
	hello := wire.Hello{From: peer, To: own, Paths: []netip.Addr{further}}
	introduce(t, dialNodeFrom(t, peer, own), hello)
	wantEvent(t, events, rds.PeerUp, peer)
	introduce(t, dialNodeFrom(t, further, own), hello)
	if e := wantEvent(t, events, rds.PeerPathChanged, peer); e.Local != own || e.Remote != further {
		t.Fatalf("got %+v, want the path from %v to %v", e, own, further)
	}
}

func TestATakeoverAResetOrAStoppedPeerIsNoEvent(t *testing.T) {
	t.Parallel()
	p := path{newHost(), newHost(), rds.Config{DisableSharedMemory: true, Timeout: time.Second}}
	nearHost, farHost := p.hostElsewhere(t)
	a, peer := p.sender(t), startPuppet(t, anyPort(p.to), p.config)
	events := a.PeerEvents(t.Context())
	peer.exchange(t, a)
	wantEvent(t, events, rds.PeerUp, p.to)
	for _, upset := range []func(){farHost.kill, nearHost.kill, func() { reset(p.from, p.to) }} {
		upset()
		peer.exchange(t, a)
	}
	peer.stop(t)
	must(t, sized(100).send(a, peer.addr, 0, 1))
	wantNoEvent(t, events, p.config.Timeout*3/2)
	must(t, peer.Process.Signal(syscall.SIGCONT))
	must(t, a.Flush(within(t, patience)))
	wantNoEvent(t, events, 20*time.Millisecond)
}

func TestPeerEventsStartWithThePeersThatAreUpAndEndWithTheirOwner(t *testing.T) {
	onEachWatcher(t, func(t *testing.T, p path) {
		a := p.sender(t)
		exchange(t, a, p.receiver(t))
		exchange(t, a, p.sender(t)) // by shared memory, so no peer
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		cancelled, closed := a.PeerEvents(ctx), a.PeerEvents(t.Context())
		a.PeerEvents(t.Context()) // nobody reads this one
		wantEvent(t, cancelled, rds.PeerUp, p.to)
		wantEvent(t, closed, rds.PeerUp, p.to)
		cancel()
		wantClosed(t, cancelled)
		must(t, a.Close())
		wantClosed(t, closed)
		wantClosed(t, a.PeerEvents(t.Context()))
	})
}

func TestAStandaloneNodeTellsOfItsGuestsPeers(t *testing.T) {
	p := path{newHost(), newHost(), overTCP}
	node, err := p.config.ListenNode(p.from.String())
	must(t, err)
	defer node.Close()
	events := node.PeerEvents(t.Context())
	startPuppet(t, anyPort(p.from), p.config).exchange(t, p.receiver(t))
	wantEvent(t, events, rds.PeerUp, p.to)
	must(t, node.Close())
	wantClosed(t, events)
}
