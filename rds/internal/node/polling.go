package node

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/session"
)

const (
	maxClaims = 4

	// A caller claims a connection after this many finds, since claiming and
	// giving back cost a system call each.
	claimAfter = 4

	// Claims are reviewed this often, which bounds how long acknowledgements,
	// pings and other sockets' data wait after the last caller has left.
	reviewEvery = 2 * time.Millisecond
)

// A reader is what can be polled: a TCP connection, or a pipe. It is called with its source's readMu held.
type reader interface {
	// read takes what has arrived, and reports whether there was anything. ready says that epoll has called.
	read(offer *session.Offer, ready bool) bool
	// isWatchable reports whether epoll will call for whatever comes next, and sees to that if it can.
	isWatchable() bool
	// abandon ends it.
	abandon(cause error)
}

// A source is a reader's place in polling. Whoever holds readMu does the reading:
// a caller that waits on the node, or else the node's poller.
type source struct {
	node       *Node
	fd         int
	reader     reader
	onReadable func()

	readMu  sync.Mutex
	hits    atomic.Int32 // reads by callers that found something, since polling last looked
	claimed atomic.Bool

	forgotten bool // guarded by polling.mu
}

func (c *source) init(n *Node, fd int, r reader) {
	c.node, c.fd, c.reader, c.onReadable = n, fd, r, c.readable
}

// readable is the poller's handler.
func (c *source) readable() {
	c.readMu.Lock()
	got := c.reader.read(nil, true)
	got = c.rearm(nil) || got
	c.readMu.Unlock()
	if got {
		c.node.polling.noteActivity(c)
	}
}

// A source is read so many times in a row before others get their turn.
const maxRereads = 4

// rearm follows a read, and reads on until epoll is sure to call for what comes next.
func (c *source) rearm(offer *session.Offer) (got bool) {
	for i := 0; !c.claimed.Load() && !c.reader.isWatchable(); i++ {
		if i == maxRereads {
			go c.readable()
			break
		}
		got = c.reader.read(offer, false) || got
	}
	return got
}

// polling decides who reads a node's connections. The poller watches them all,
// except the few busy ones that waiting callers have claimed and read themselves,
// with no wake-up or goroutine hand-off. So a poll costs the same with any
// number of idle peers.
type polling struct {
	recent atomic.Pointer[source] // where the poller last found something
	claims [maxClaims]atomic.Pointer[source]
	busy   atomic.Bool // there is a recent or a claimed connection

	mu        sync.Mutex // taken last, and held to change any of the above
	parked    int        // callers that rely on the poller
	review    *time.Timer
	reviewing bool
}

// Busy reports whether [Node.Poll] has anywhere to look.
func (n *Node) Busy() bool { return n.polling.busy.Load() }

// Poll reads from the busy connections, and reports whether anything came. One
// datagram may go straight into offer, which may be nil.
func (n *Node) Poll(offer *session.Offer) (got bool) {
	s := &n.polling
	for i := range s.claims {
		if c := s.claims[i].Load(); c != nil && c.poll(offer) {
			got = true
		}
	}
	if c := s.recent.Load(); c != nil && c.poll(offer) {
		s.claim(c)
		return true
	}
	return got
}

func (c *source) poll(offer *session.Offer) bool {
	if !c.readMu.TryLock() {
		return false
	}
	got := c.reader.read(offer, false)
	if got {
		c.rearm(offer)
	}
	c.readMu.Unlock()
	if got {
		c.hits.Add(1)
	}
	return got
}

// ParkReader is [inbox.Inbox.Park], with every connection watched meanwhile.
func (n *Node) ParkReader(in *inbox.Inbox) {
	n.polling.park()
	in.Park(n.readable)
	n.polling.unpark()
}

// RelyOnPoller calls wait, which parks until the network has brought something.
func (n *Node) RelyOnPoller(wait func()) {
	n.polling.park()
	n.readable.Follow()
	wait()
	n.readable.Unfollow()
	n.polling.unpark()
}

// GiveBack has the poller watch every connection, for a caller that will wait elsewhere.
func (n *Node) GiveBack() {
	n.polling.park()
	n.polling.unpark()
}

func (s *polling) unpark() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.parked--
}

func (s *polling) park() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.parked++
	for i := range s.claims {
		s.giveBack(i)
	}
}

func (s *polling) watch(c *source) {
	if c.node.readable.Watch(c.fd, c.onReadable) != nil {
		// Out of kernel memory or epoll watches. Nobody would read it, so start over.
		go func() {
			c.readMu.Lock()
			defer c.readMu.Unlock()
			c.reader.abandon(errUnwatched)
		}()
		return
	}
	watchable := false
	if c.readMu.TryLock() {
		watchable = c.reader.isWatchable()
		c.readMu.Unlock()
	}
	if !watchable {
		go c.readable()
	}
}

func (s *polling) noteActivity(c *source) {
	if s.recent.Load() == c {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.claimed.Load() || c.forgotten {
		return
	}
	c.hits.Store(0)
	s.recent.Store(c)
	s.busy.Store(true)
	if !s.reviewing {
		s.reviewing = true
		s.review.Reset(reviewEvery)
	}
}

func (s *polling) claim(c *source) {
	if c.hits.Load() < claimAfter {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range s.claims {
		if s.parked == 0 && s.recent.Load() == c && s.claims[i].CompareAndSwap(nil, c) {
			s.recent.Store(nil)
			c.claimed.Store(true)
			c.node.readable.Ignore(c.fd)
		}
	}
}

func (s *polling) giveBack(slot int) {
	if c := s.claims[slot].Load(); c != nil {
		s.claims[slot].Store(nil)
		c.claimed.Store(false)
		s.watch(c)
	}
}

// reviewClaims lets go of the connections on which no caller has found anything lately.
func (s *polling) reviewClaims() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.recent.Load(); c != nil && c.hits.Swap(0) == 0 {
		s.recent.Store(nil)
	}
	busy := s.recent.Load() != nil
	for i := range s.claims {
		if c := s.claims[i].Load(); c != nil && c.hits.Swap(0) == 0 {
			s.giveBack(i)
		} else if c != nil {
			busy = true
		}
	}
	s.busy.Store(busy)
	if s.reviewing = busy; busy {
		s.review.Reset(reviewEvery)
	}
}

// forget lets go of a finished connection for good.
func (s *polling) forget(c *source) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c.forgotten = true
	s.recent.CompareAndSwap(c, nil)
	for i := range s.claims {
		s.claims[i].CompareAndSwap(c, nil)
	}
	c.node.readable.Ignore(c.fd)
}
