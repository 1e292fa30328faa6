package node

import (
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/rds/internal/session"
)

const (
	readSize = 256 << 10

	// A payload with this much to go is read straight to where it belongs. The
	// read that follows is short, in case it starts another.
	directFrom    = 16 << 10
	shortReadSize = 1 << 10

	// A reader's buffer is lent to one slow datagram for no longer than this.
	maxLoan = 2 * time.Millisecond

	// A closing node waits this long for each peer to hang up too.
	closeGrace = 500 * time.Millisecond
)

var (
	errNodeClosed = errors.New("the node closed")
	errUnwatched  = errors.New("epoll refused the connection; raise fs.epoll.max_user_watches")
)

// A conn is one TCP connection of a peer. Whoever holds readMu does the reading:
// a caller that waits on the node, or else the node's poller.
type conn struct {
	peer       *peer
	tcp        *sock.TCP
	onReadable func()
	onWritable func()

	readMu     sync.Mutex
	finished   bool // nothing more will be read; set with peer.mu held too
	afterLarge bool

	hits atomic.Int32 // reads by callers that found something, since polling last looked

	claimed, forgotten bool // guarded by polling.mu

	// Guarded by peer.mu.
	cause     error // why it is ending
	owedSince time.Duration
}

// cut ends the connection, if there is one, once what has arrived has been read.
func (c *conn) cut(cause error) {
	if c != nil && c.cause == nil {
		c.cause = cause
		c.tcp.Cut()
	}
}

// serve runs a connection to its end, doing the writing that callers leave to it.
func (p *peer) serve(tcp *sock.TCP) {
	c := &conn{peer: p, tcp: tcp}
	c.onReadable = c.readable
	p.conn, p.contact = c, clock.Now()
	p.connects++
	connections.Add(1)
	p.node.log.Debug("connected", "local", tcp.Local, "remote", tcp.Remote)
	p.session.Connected(clock.Now())
	if len(p.incoming) > 0 {
		c.cut(errSuperseded)
	}
	p.node.polling.watch(c)
	for closing := p.node.closing.Done(); !c.finished; {
		p.scheduled = false
		p.write()
		p.schedule()
		p.mu.Unlock()
		select {
		case <-p.wake:
			p.mu.Lock()
		case <-closing:
			p.mu.Lock()
			closing = nil
			defer p.hangUp().Stop()
		}
	}

	p.node.polling.forget(c)
	for p.writing {
		p.mu.Unlock()
		<-p.wake
		p.mu.Lock()
	}
	p.collectTCPAcks()
	p.node.writable.Ignore(tcp.FD())
	if errors.Is(c.cause, errNodeClosed) {
		tcp.Close()
	} else {
		breaks.Add(1)
		tcp.Abort()
	}
	p.node.log.Debug("disconnected", "peer", p.addr, "cause", c.cause)
	if p.session.Up() {
		p.planRedial()
	}
	p.conn, p.writer, p.brokeAt, p.checkAt = nil, writer{}, clock.Now(), session.Never
	p.session.Disconnected(p.brokeAt, c.cause)
	p.schedule()
}

// hangUp sends the last frames and waits for the peer to close. Closing with
// unread data would reset the connection, and could overtake those frames.
func (p *peer) hangUp() *time.Timer {
	c := p.conn
	if c.cause == nil {
		c.cause = errNodeClosed
	}
	p.hangingUp = true
	return time.AfterFunc(closeGrace, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.conn == c {
			c.tcp.Cut()
		}
	})
}

// readable is the poller's handler.
func (c *conn) readable() {
	c.readMu.Lock()
	got := c.read(nil)
	c.readMu.Unlock()
	if got {
		c.peer.node.polling.noteActivity(c)
	}
}

// read takes what has arrived, and reports whether there was anything. It needs readMu.
func (c *conn) read(offer *session.Offer) bool {
	got, borrowing := c.readOnce(offer)
	if !borrowing {
		return got
	}
	start := clock.Now()
	for last, now := start, start; borrowing; now = clock.Now() {
		if now-last > spin.Budget || now-start > maxLoan {
			c.peer.mu.Lock()
			c.peer.session.Withdraw()
			c.peer.mu.Unlock()
			break
		}
		if got, borrowing = c.readOnce(offer); got {
			last = clock.Now()
		}
	}
	return true
}

// readOnce also reports whether the offered buffer is left holding part of a datagram.
// The session's input state changes only under readMu, so it may be read without peer.mu.
func (c *conn) readOnce(offer *session.Offer) (got, borrowing bool) {
	if c.finished {
		return false, false
	}
	p := c.peer
	var buf []byte
	if p.session.Awaited() >= directFrom {
		buf = p.session.Body(offer)
	}
	direct := buf != nil
	if !direct {
		scratch := scratchBuffers.Get().(*[readSize]byte)
		defer scratchBuffers.Put(scratch)
		if buf = scratch[:]; c.afterLarge {
			buf = buf[:shortReadSize]
		}
	}
	n, err := c.tcp.Read(buf)
	if n == 0 && err == nil {
		if p.session.Awaited() == p.session.PayloadSize() {
			p.session.Withdraw() // a payload that has not begun is not worth waiting for
		}
		return false, p.session.Borrowing()
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case errors.Is(err, io.EOF):
		err = errors.New("the peer closed the connection")
	case err != nil:
		err = fmt.Errorf("the connection broke: %w", err)
	case direct:
		err = p.session.Filled(clock.Now(), n)
	default:
		err = p.session.Input(clock.Now(), buf[:n], offer)
	}
	c.afterLarge = p.session.PayloadSize() >= 2*directFrom
	p.burst.Heard()
	if err != nil {
		c.fail(err, n > 0)
	}
	borrowing = p.session.Borrowing()
	p.settle()
	return true, borrowing
}

var scratchBuffers = sync.Pool{New: func() any { return new([readSize]byte) }}

func (c *conn) fail(err error, peersFault bool) {
	p := c.peer
	if peersFault && c.cause == nil {
		p.node.log.Warn("dropping the connection", "peer", p.addr, "cause", err)
	}
	c.cut(err)
	if !errors.Is(err, session.ErrFlood) {
		p.session.Withdraw()
		c.finished = true
		spin.Signal(p.wake)
	}
}
