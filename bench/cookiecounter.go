package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/weft-rdma/weft/rds"
)

// A cookieCounter is silent fetch-adds, one at a time, on a word whose owner is
// blocked in a read of its socket.
type cookieCounter struct {
	*cookieEnd
	word  []byte // at the owner, which is the receiving end
	add   rds.Transfer
	done  [1]rds.Completion
	total uint64 // additions in all runs
}

func newCookieCounter(e *cookieEnd) (c *cookieCounter, err error) {
	c = &cookieCounter{cookieEnd: e, add: rds.Transfer{Op: rds.OpFetchAdd, Add: 1, Silent: true, Notify: rds.NotifyAll}}
	if e.spec.Sender {
		_, c.add.Cookie, err = e.readCookie()
		return c, err
	}
	if c.word, err = e.buffer(wordLen); err != nil {
		return nil, err
	}
	_, err = e.conn.WriteRegion(e.words.encode(0), e.peer, c.word, 0)
	return c, err
}

func (c *cookieCounter) drive(d time.Duration) (uint64, error) {
	before := c.total
	err := repeatFor(d, func(n int) error {
		for range n {
			if err := c.increment(); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	return agree(c.total-before, c.words.finish)
}

func (c *cookieCounter) increment() error {
	if err := c.conn.RDMA(&c.add, nil, c.peer); err != nil {
		return err
	}
	switch _, err := c.conn.WaitCompletions(context.Background(), c.done[:]); {
	case err != nil:
		return err
	case c.done[0].Err != nil:
		return c.done[0].Err
	case c.done[0].Old != c.total:
		return fmt.Errorf("after %d fetch-adds the word was %d", c.total, c.done[0].Old)
	}
	c.total++
	return nil
}

// serve takes its count from the word.
func (c *cookieCounter) serve() (uint64, error) {
	if _, err := c.words.next(); err != nil {
		return 0, err
	}
	count := binary.NativeEndian.Uint64(c.word) - c.total
	c.total += count
	return count, c.words.send(count)
}

// check has nothing left to do, since each old value and each count has been checked.
func (*cookieCounter) check() error { return nil }
