package node

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/rds/internal/relay"
	"github.com/weft-rdma/weft/rds/internal/session"
)

// A closing node waits this long for each peer to hang up too.
const closeGrace = 500 * time.Millisecond

const maxIncoming = 8

var (
	errSuperseded = errors.New("a new connection has taken its place")
	errNodeClosed = errors.New("the node closed")
	errUnwatched  = errors.New("epoll refused the connection; raise fs.epoll.max_user_watches")
)

var (
	connections = inspect.RDSCounters.New("conn_established")
	breaks      = inspect.RDSCounters.New("conn_reset")
	detours     = inspect.RDSCounters.New("conn_established_on_path")
)

// A conn is one connection of a peer: in the host a TCP connection, and in a guest a channel of that.
type conn struct {
	link
	peer     *peer
	since    time.Duration
	progress uint64 // the session's, by then
	ended    chan struct{}

	// In the host.
	host       *host
	hasDetours bool
	onWritable func()
	source
	afterLarge bool // guarded by readMu

	// In a guest.
	uplink  *uplink
	channel uint32
	credit  int
	parts   [][]byte

	// Guarded by peer.mu.
	finished       bool  // nothing more will be read; set with readMu held too
	cause          error // why it is ending
	written        uint64
	owedSince      time.Duration
	acked          uint64 // by TCP, at owedSince
	doubtedUntil   time.Duration
	silenceHeardAt time.Duration // when the host last told its guests of it
}

// cut ends the connection, if there is one, once what has arrived has been read.
func (c *conn) cut(cause error) {
	if c == nil || c.cause != nil {
		return
	}
	if c.cause = cause; c.host != nil {
		c.tcp.Cut()
	} else {
		c.uplink.pipe.Send(relay.Cut, c.channel)
	}
}

// connectNext starts on the oldest TCP connection that is waiting.
func (p *peer) connectNext() {
	n := p.node
	c := &conn{link: *p.incoming[0], host: n.host.Load()}
	p.incoming = p.incoming[1:]
	routes := n.routesTo(p.addr)
	c.hasDetours = !c.Linux && len(routes) > 1
	c.init(n, c.tcp.FD(), c)
	connections.Add(1)
	if routeOf(&c.Link) != routes[0] {
		detours.Add(1)
	}
	p.connect(c)
	if len(p.incoming) > 0 {
		c.cut(errSuperseded)
	}
	if err := p.session.Input(c.since, c.unread, nil); err != nil {
		c.fail(err, true)
	}
	for g := range p.wishing {
		p.channelTo(g)
	}
	clear(p.wishing)
	n.polling.watch(&c.source)
}

func (p *peer) connect(c *conn) {
	c.peer, c.since, c.progress, c.ended = p, clock.Now(), p.session.Progress(), make(chan struct{})
	p.conn, p.contact, p.lastID, p.knockedOn, p.wishedUntil = c, c.since, c.id, route{}, 0
	p.connects++
	if p.gatherLimit = sock.GatherBytes; c.host == nil {
		p.gatherLimit = guestGather
	}
	p.node.log.Debug("connected", "peer", p.addr, "local", c.Local, "remote", c.Remote, "relayed", c.host == nil)
	framing, kind := session.Weft, session.Weft
	if c.Linux {
		if kind = session.Linux; c.host != nil {
			framing = session.Linux
		}
	}
	p.session.Connected(c.since, framing, kind)
	p.node.tellWatchers(p.addr, &c.Link)
	p.start()
}

// disconnect follows the end of reading. It releases mu until a write that is under way is over.
func (p *peer) disconnect(c *conn) {
	for p.conn == c && p.writing {
		p.mu.Unlock()
		runtime.Gosched()
		p.mu.Lock()
	}
	if p.conn != c {
		return
	}
	if c.host != nil {
		p.closeTCP(c)
	}
	p.node.log.Debug("disconnected", "peer", p.addr, "cause", c.cause)
	p.planRedial(c)
	p.conn, p.writer, p.checkAt = nil, writer{}, session.Never
	p.session.Disconnected(clock.Now(), c.cause)
	p.node.tellWatchers(p.addr, nil)
	close(c.ended)
	p.start()
	p.schedule()
}

func (p *peer) closeTCP(c *conn) {
	p.node.polling.forget(&c.source)
	p.collectTCPAcks()
	c.host.writable.Ignore(c.tcp.FD())
	if errors.Is(c.cause, errNodeClosed) {
		c.tcp.Close()
	} else {
		breaks.Add(1)
		c.tcp.Abort()
	}
	for _, ch := range p.channels {
		ch.end(c.cause)
	}
}

// hangUp makes the connection end once its output has gone.
func (p *peer) hangUp() {
	if p.conn.cause == nil {
		p.conn.cause = errNodeClosed
	}
	p.hangingUp = true
	p.rouse()
}

// adopt makes a new connection the next, once the current one has been read to its end.
func (p *peer) adopt(shake *handshake) error {
	if p.node.hosting() == nil {
		return errNodeClosed
	}
	l, err := shake.finish()
	if err != nil {
		return err
	}
	if len(p.incoming) == maxIncoming {
		p.incoming[0].tcp.Abort()
		p.incoming = p.incoming[1:]
	}
	p.incoming = append(p.incoming, l)
	if c := p.conn; c != nil && clock.Now() < c.doubtedUntil {
		c.cut(fmt.Errorf("the path from %v to %v went silent", c.Local.Addr(), c.Remote.Addr()))
	}
	p.conn.cut(errSuperseded)
	p.rouse()
	p.start()
	return nil
}
