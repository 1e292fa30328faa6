package node

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/rds/internal/relay"
)

// Peers that somebody watches get a heartbeat this often, so that an idle one's loss is noticed.
const watchedBeat = time.Second

// An EventKind says what has become of a peer.
type EventKind uint8

// The kinds.
const (
	Up EventKind = iota + 1
	PathChanged
	Restarted
	Lost
)

func (k EventKind) String() string {
	if names := [...]string{Up: "up", PathChanged: "path changed", Restarted: "restarted", Lost: "lost"}; k > 0 && k <= Lost {
		return names[k]
	}
	return "unknown"
}

// An Event is news of a peer.
type Event struct {
	Kind          EventKind
	Peer          netip.Addr
	Local, Remote netip.Addr // the ends of the path in use, or last used
	Err           error      // why it is lost
}

// A watcher keeps only each peer's latest state, so one that falls behind costs no more than that.
type watcher struct {
	news map[netip.Addr]*relay.Link // nil for no connection; guarded by Node.mu
	wake chan struct{}
}

func (n *Node) tellWatchers(peer netip.Addr, l *relay.Link) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for w := range n.watchers {
		w.tell(peer, l)
	}
}

func (w *watcher) tell(peer netip.Addr, l *relay.Link) {
	if l != nil {
		l = &relay.Link{Local: l.Local, Remote: l.Remote, Incarnation: l.Incarnation}
	}
	w.news[peer] = l
	spin.Signal(w.wake)
}

// A watched is a peer that has been reported up.
type watched struct {
	link       *relay.Link
	stopTrying context.CancelFunc // set while it has no connection
}

// A loss is the end of an attempt to get a connection back.
type loss struct {
	peer    netip.Addr
	attempt context.Context
	err     error
}

// Watch calls report for each event until ctx ends. A peer is lost once it has had no
// connection for timeout. port is that of the watching socket.
func (n *Node) Watch(ctx context.Context, port uint16, timeout time.Duration, started func(), report func(Event)) {
	w := &watcher{news: map[netip.Addr]*relay.Link{}, wake: make(chan struct{}, 1)}
	n.subscribe(w)
	defer n.unsubscribe(w)
	started()

	var attempts sync.WaitGroup
	defer attempts.Wait()
	peers, losses := map[netip.Addr]*watched{}, make(chan loss)
	beat := time.NewTicker(watchedBeat)
	defer beat.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-beat.C:
			n.eachPeer((*peer).beat)
		case l := <-losses:
			if known := peers[l.peer]; l.attempt.Err() == nil && ctx.Err() == nil && !n.hasNews(w, l.peer) {
				known.stopTrying()
				delete(peers, l.peer)
				report(Event{Lost, l.peer, known.link.Local.Addr(), known.link.Remote.Addr(), l.err})
			}
		case <-w.wake:
			for peer, l := range n.takeNews(w) {
				if known := peers[peer]; l != nil {
					peers[peer] = &watched{link: l}
					if kind := known.change(l); kind != 0 {
						report(Event{Kind: kind, Peer: peer, Local: l.Local.Addr(), Remote: l.Remote.Addr()})
					}
				} else if known != nil {
					attempt := known.retry(ctx)
					attempts.Go(func() { n.reconnect(attempt, port, peer, timeout, losses) })
				}
			}
		}
	}
}

// change returns what a new connection means, or 0 if nothing.
func (known *watched) change(l *relay.Link) EventKind {
	if known == nil {
		return Up
	}
	if known.stopTrying != nil {
		known.stopTrying()
	}
	switch {
	case l.Incarnation != known.link.Incarnation:
		return Restarted
	case routeOf(l) != routeOf(known.link):
		return PathChanged
	}
	return 0
}

func (known *watched) retry(ctx context.Context) (attempt context.Context) {
	if known.stopTrying != nil {
		known.stopTrying()
	}
	attempt, known.stopTrying = context.WithCancel(ctx)
	return attempt
}

func (n *Node) reconnect(attempt context.Context, port uint16, peer netip.Addr, timeout time.Duration, losses chan<- loss) {
	if err := n.Ping(attempt, port, peer, timeout); err != nil {
		select {
		case losses <- loss{peer, attempt, err}:
		case <-attempt.Done():
		}
	}
}

func (p *peer) beat() {
	if p.conn != nil {
		p.session.Heartbeat()
		p.checkAt = min(p.checkAt, clock.Now()+p.conn.healthEvery())
	}
}

func (n *Node) subscribe(w *watcher) {
	n.mu.Lock()
	n.watchers[w] = struct{}{}
	n.mu.Unlock()
	n.eachPeer(func(p *peer) {
		if p.conn != nil {
			n.mu.Lock()
			defer n.mu.Unlock()
			w.tell(p.addr, &p.conn.Link)
		}
	})
}

func (n *Node) unsubscribe(w *watcher) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.watchers, w)
}

func (n *Node) takeNews(w *watcher) (news map[netip.Addr]*relay.Link) {
	n.mu.Lock()
	defer n.mu.Unlock()
	news, w.news = w.news, map[netip.Addr]*relay.Link{}
	return news
}

func (n *Node) hasNews(w *watcher, peer netip.Addr) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	_, has := w.news[peer]
	return has
}
