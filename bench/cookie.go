package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft-rdma/weft/rds"
)

// A cookieEnd is an RDS socket that transfers by cookie. Its client sends a
// cookie with each request, and its server Writes or Reads, and acknowledges.
type cookieEnd struct {
	holdings
	*weftEnd
	words words
}

func openCookie(s spec) (party, error) {
	switch j := s.Job; {
	case j.Verbs.Op == opFetchAdd && j.Work == latency:
	case j.Verbs.Op != opWrite && j.Verbs.Op != opRead || j.Work != rate:
		return nil, errors.New("with cookies, use -op write or read with -work rate, or -op fetchadd with -work latency")
	}
	if err := s.Job.checkFetch(); err != nil {
		return nil, err
	}
	socket, err := listenWeft(s)
	return &cookieEnd{holdings: holdings{spec: s}, weftEnd: socket, words: words{ep: socket}}, err
}

func (e *cookieEnd) Join(peer string) (traffic, error) {
	if err := e.Connect(peer); err != nil {
		return nil, err
	}
	j := e.spec.Job
	if j.Verbs.Op == opFetchAdd {
		return newCookieCounter(e)
	}
	p, err := newPool(j, e.spec.Sender == (j.Verbs.Op == opWrite), e.buffer)
	if err != nil {
		return nil, err
	}
	l := &fetchLoop{pool: p, outstanding: uint64(j.outstanding())}
	if e.spec.Sender {
		l.client, err = newCookieClient(e, p)
	} else {
		l.server = newCookieServer(e, p)
	}
	return l, err
}

// Close closes the socket first, since that releases the cookies of the memory to be freed.
func (e *cookieEnd) Close() error { return errors.Join(e.weftEnd.Close(), e.release()) }

// readCookie returns the next message's word, and the cookie that came with it.
func (e *cookieEnd) readCookie() (uint64, rds.Cookie, error) {
	n, _, cookie, err := e.conn.ReadCookie(e.words.buf[:])
	word, err := e.words.decode(n, err)
	return word, cookie, err
}

type cookieClient struct {
	*cookieEnd
	pool  *pool
	flags rds.RegionFlags
	kept  []rds.Cookie // one for each slot of the pool; nil if each request registers its own
}

func newCookieClient(e *cookieEnd, p *pool) (*cookieClient, error) {
	c := &cookieClient{cookieEnd: e, pool: p, flags: rds.WriteOnly}
	if e.spec.Job.Verbs.Op == opRead {
		c.flags = rds.ReadOnly
	}
	if !e.spec.Job.Verbs.Keep {
		return c, nil
	}
	for _, slot := range p.slots {
		cookie, err := e.conn.Register(slot, c.flags)
		if err != nil {
			return nil, err
		}
		c.kept = append(c.kept, cookie)
	}
	return c, nil
}

func (c *cookieClient) request(n uint64) (err error) {
	if c.kept != nil {
		_, err = c.conn.WriteCookie(c.words.encode(n), c.peer, c.kept[c.pool.index(n)])
	} else {
		_, err = c.conn.WriteRegion(c.words.encode(n), c.peer, c.pool.at(n), c.flags|rds.UseOnce)
	}
	return err
}

func (c *cookieClient) await(n uint64) error {
	switch acked, err := c.words.next(); {
	case err != nil:
		return err
	case acked != n:
		return fmt.Errorf("received the ACK of request %d, want %d", acked, n)
	case c.flags == rds.ReadOnly:
		return nil // the server has the frame
	}
	return c.pool.arrived(n)
}

func (c *cookieClient) finish() (uint64, error) { return c.words.finish() }

type cookieServer struct {
	*cookieEnd
	pool        *pool
	transfer    rds.Transfer
	reading     int // Reads whose completions have not been taken
	completions []rds.Completion
}

func newCookieServer(e *cookieEnd, p *pool) *cookieServer {
	s := &cookieServer{cookieEnd: e, pool: p, transfer: rds.Transfer{Op: rds.OpWrite}}
	if e.spec.Job.Verbs.Op == opRead {
		// The fence makes the ACK say that the server has the data.
		s.transfer = rds.Transfer{Op: rds.OpRead, Fence: true, Notify: rds.NotifyAll}
		s.completions = make([]rds.Completion, len(p.slots))
	}
	s.transfer.Local = make([][]byte, 1)
	return s
}

func (s *cookieServer) next() (n uint64, err error) {
	n, s.transfer.Cookie, err = s.readCookie()
	return n, err
}

func (s *cookieServer) respond(n uint64) error {
	if s.transfer.Op == rds.OpRead {
		if err := s.awaitReads(len(s.pool.slots) - 1); err != nil {
			return err
		}
		s.reading++
	}
	s.transfer.Local[0], s.transfer.Token = s.pool.at(n), n
	return s.conn.RDMA(&s.transfer, s.words.encode(n), s.peer)
}

// awaitReads checks the frames of completed Reads until at most left are in use.
func (s *cookieServer) awaitReads(left int) error {
	for s.reading > left {
		n, err := s.conn.WaitCompletions(context.Background(), s.completions)
		if err != nil {
			return err
		}
		s.reading -= n
		for _, c := range s.completions[:n] {
			if c.Err != nil {
				return c.Err
			}
			if err := s.pool.arrived(c.Token); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *cookieServer) report(count uint64) error {
	if err := s.awaitReads(0); err != nil {
		return err
	}
	return s.words.send(count)
}
