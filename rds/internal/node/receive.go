package node

import (
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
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
)

// read implements [reader]. The way to the system call is kept shallow, because
// the processor mispredicts every return that follows one.
func (c *conn) read(offer *session.Offer, _ bool) (got bool) {
	for {
		more, borrowing := c.readOnce(offer)
		if borrowing {
			c.readLoan(offer)
		}
		if got = got || more; c.tls == nil || !more || c.isWatchable() {
			return got
		}
	}
}

// isWatchable implements [reader]. TLS may have read ahead during the handshake.
func (c *conn) isWatchable() bool { return c.tls == nil || c.finished || !c.tls.Buffered() }

// abandon implements [reader].
func (c *conn) abandon(cause error) {
	c.peer.mu.Lock()
	defer c.peer.mu.Unlock()
	if !c.finished {
		c.fail(cause, false)
	}
}

// readLoan keeps reading for a moment while part of a datagram lies in the offered buffer.
func (c *conn) readLoan(offer *session.Offer) {
	var got bool
	borrowing := true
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
	var n int
	var err error
	if c.tls == nil {
		n, err = c.tcp.Read(buf)
	} else {
		n, err = c.tls.Read(buf)
	}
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
