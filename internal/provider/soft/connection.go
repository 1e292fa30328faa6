package soft

import (
	"context"
	"sync"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link/iwarp"
	"github.com/weft-rdma/weft/internal/wire/hello"
)

// A connection is what package cm has made.
type connection struct {
	qp    *qp // or nil
	peer  provider.Peer
	hello hello.Hello // the peer's, if that is Weft

	ownsCQ  bool
	watched *iwarp.Conn

	once sync.Once
	done chan struct{}
	err  error
}

func (c *connection) Peer() provider.Peer   { return c.peer }
func (c *connection) Done() <-chan struct{} { return c.done }

func (c *connection) Datagram() (provider.AHAttr, uint32, uint32) {
	return provider.AHAttr{LID: c.hello.LID, GID: c.hello.GID}, c.hello.QPN, c.hello.QKey
}

func (c *connection) Err() error {
	select {
	case <-c.done:
		return c.err
	default:
		return nil
	}
}

func (c *connection) Unpolled() bool {
	q := c.qp
	return q != nil && (q.sendCQ.holdsSuccess(q.num) || q.recvCQ.holdsSuccess(q.num))
}

func (c *cq) holdsSuccess(qpn uint32) bool {
	c.mu.Lock()
	defer c.unlock()
	for i := range c.count {
		if wc := &c.ring[(c.head+i)%len(c.ring)]; wc.QPN == qpn && wc.Status == provider.StatusSuccess {
			return true
		}
	}
	return false
}

func (c *connection) end(err error) {
	if c != nil {
		c.once.Do(func() {
			c.err = err
			close(c.done)
		})
	}
}

func (c *connection) Disconnect() { c.abort(provider.ErrDisconnected, true) }

func (c *connection) abort(cause error, asked bool) {
	if q := c.qp; q != nil {
		q.mu.Lock()
		defer q.unlockAndSettle()
		if q.conn == c {
			q.fail(failure{cause: cause, asked: asked})
		}
	} else if c.watched != nil {
		c.watched.Close()
	}
	c.end(cause)
}

// watch makes tcp the sign of life of a connection that has no queue pair.
func (c *connection) watch(tcp *iwarp.Conn) {
	c.watched = tcp
	go func() {
		_, _ = tcp.ReadHello(context.Background()) // nothing more is due, so whatever comes is the end
		c.abort(provider.Errorf(provider.ErrDisconnected, "the peer disconnected"), true)
	}()
}
