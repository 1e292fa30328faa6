package main

import (
	"context"
	"errors"
	"log"
	"net/netip"
	"sync"

	"github.com/weft-rdma/weft/rds"
)

// A server never waits for one client, so none can hold up the others.
type server struct {
	conn *rds.Conn

	mu        sync.Mutex
	pages     [pageCount][]byte
	incoming  map[uint64]incomingPage // by the token of its Read
	lastToken uint64
}

// An incomingPage has a buffer of its own, so that a Read that fails half way tears no page.
type incomingPage struct {
	request message
	data    []byte
}

// serve returns when c is closed.
func serve(c *rds.Conn) error {
	s := &server{conn: c, incoming: map[uint64]incomingPage{}}
	for i := range s.pages {
		s.pages[i] = make([]byte, pageSize)
	}
	go s.routineComplete()
	buf := make([]byte, 64)
	for {
		n, client, cookie, err := c.ReadCookie(buf)
		if err != nil && !errors.Is(err, rds.ErrTruncated) {
			return err
		}
		request, err := decode(buf[:n])
		if err == nil {
			err = s.handle(request, client, cookie)
		}
		if err != nil {
			log.Printf("%v: %v", client, err)
		}
	}
}

func (s *server) handle(request message, client netip.AddrPort, cookie rds.Cookie) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case request.Page >= pageCount || cookie == 0:
	case request.Kind == fetch:
		// The answer is the transfer's ACK: it arrives after the whole page, or not at all.
		return s.conn.RDMA(&rds.Transfer{
			Op: rds.OpWrite, Cookie: cookie, Local: [][]byte{s.pages[request.Page]},
			Notify: rds.NotifyFailures, DontWait: true,
		}, request.answer(done), client)
	case request.Kind == writeBack:
		// No ACK: the answer must say that the page is stored, not only that it was read.
		s.lastToken++
		data := make([]byte, pageSize)
		err := s.conn.RDMA(&rds.Transfer{
			Op: rds.OpRead, Cookie: cookie, Local: [][]byte{data},
			Silent: true, Notify: rds.NotifyAll, Token: s.lastToken, DontWait: true,
		}, nil, client)
		if err == nil {
			s.incoming[s.lastToken] = incomingPage{request, data}
		}
		return err
	}
	_, err := s.conn.TryWrite(request.answer(refused), client)
	return err
}

func (s *server) routineComplete() {
	completions := make([]rds.Completion, 16)
	for {
		n, err := s.conn.WaitCompletions(context.Background(), completions)
		if err != nil {
			return // the socket is closed
		}
		for _, c := range completions[:n] {
			if err := s.complete(c); err != nil {
				log.Printf("%v: %v", c.Dst, err)
			}
		}
	}
}

func (s *server) complete(c rds.Completion) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	page, isRead := s.incoming[c.Token]
	delete(s.incoming, c.Token)
	if !isRead || c.Err != nil {
		return c.Err // rds.ErrBadCookie if the client has given up
	}
	s.pages[page.request.Page] = page.data // a database would write its disk here
	_, err := s.conn.TryWrite(page.request.answer(done), c.Dst)
	return err
}
