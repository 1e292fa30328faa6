//go:build interop

package rdsagent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/weft-rdma/weft/rds"
)

// This file is the agent's side of an [Exchange].

// window is how many requests a client keeps outstanding.
const window = 4

// Request n asks for ops[n mod len(ops)]; the zero Op is a plain reply.
var ops = []rds.Op{0, rds.OpWrite, rds.OpRead, rds.OpFetchAdd}

// The sizes are odd in number, so that each meets every operation.
var (
	requests = Stream{Sizes: []int{8, 61, 1500, 17, 300}}
	replies  = Stream{First: 1 << 32, Sizes: []int{100, 8, 2000}}
	payloads = Stream{First: 2 << 32, Sizes: []int{1, 8193, 100, 4096, 70_001, 8, 1000, 8192, 511, 16_384, 33, 2048, 270_001}}
)

func opOf(n int) rds.Op { return ops[n%len(ops)] }

// addsBefore counts the fetch-adds among the first n requests.
func addsBefore(n int) uint64 { return uint64(n / len(ops)) }

// A replyLog tells other calls how a client is getting on.
type replyLog struct {
	stopping atomic.Bool

	mu    sync.Mutex
	count int
	last  time.Time
	stall time.Duration
}

func (l *replyLog) add() {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	if l.count > 0 {
		l.stall = max(l.stall, now.Sub(l.last))
	}
	l.count, l.last = l.count+1, now
}

// take returns the number of replies so far, and the longest stall since the last take.
func (l *replyLog) take() (count int, stall time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	stall, l.stall = l.stall, 0
	return l.count, stall
}

func (s *server) Advance(req Request, res *Result) error {
	log := &s.weft(req).replies
	start, longest := log.take()
	// A window's worth may have been on its way already.
	for count := start; count < start+window+len(ops); {
		time.Sleep(2 * time.Millisecond)
		count, res.Stall = log.take()
		longest = max(longest, res.Stall)
	}
	res.Stall = longest
	return nil
}

func (s *server) StopAsking(req Request, _ *Result) error {
	s.weft(req).replies.stopping.Store(true)
	return nil
}

// An asker is the client of an exchange. It owns the memory.
type asker struct {
	*weftSocket
	peer          netip.AddrPort
	slots         [window][]byte // request n's region is in slot n mod window
	counter       atomic.Uint64
	counterCookie rds.Cookie
}

func (s *server) Ask(req Request, res *Result) (err error) {
	a := &asker{weftSocket: s.weft(req), peer: req.Peer}
	defer a.replies.stopping.Store(false) // for the socket's next exchange
	counter := unsafe.Slice((*byte)(unsafe.Pointer(&a.counter)), unsafe.Sizeof(a.counter))
	if a.counterCookie, err = a.conn.Register(counter, 0); err != nil {
		return err
	}
	buf := make([]byte, slices.Max(replies.Sizes))
	for asked := 0; ; res.Count++ {
		for ; asked < res.Count+window && !a.replies.stopping.Load(); asked++ {
			if err := a.ask(asked); err != nil {
				return fmt.Errorf("request %d: %w", asked, err)
			}
		}
		if res.Count == asked {
			break
		}
		if err := a.awaitReply(buf, res.Count, asked); err != nil {
			return fmt.Errorf("reply %d from %v: %w", res.Count, a.peer, err)
		}
		a.replies.add()
	}
	return errors.Join(a.write(nil, a.peer), a.flush(), a.checkCounter(res.Count, res.Count))
}

func (a *asker) ask(n int) (err error) {
	request, slot := requests.datagram(nil, n), &a.slots[n%window]
	switch opOf(n) {
	case rds.OpWrite:
		*slot = slices.Grow((*slot)[:0], payloads.size(n))[:payloads.size(n)]
		clear(*slot)
		_, err = a.conn.WriteRegion(request, a.peer, *slot, rds.WriteOnly|rds.UseOnce)
	case rds.OpRead:
		*slot = payloads.datagram(*slot, n)
		_, err = a.conn.WriteRegion(request, a.peer, *slot, rds.ReadOnly|rds.UseOnce)
	case rds.OpFetchAdd:
		_, err = a.conn.WriteCookie(request, a.peer, a.counterCookie)
	default:
		err = a.write(request, a.peer)
	}
	return err
}

func (a *asker) awaitReply(buf []byte, n, asked int) error {
	reply, _, err := a.readFrom(buf, a.peer)
	if err != nil {
		return err
	}
	if err := replies.check(reply, n); err != nil {
		return err
	}
	switch slot := a.slots[n%window]; opOf(n) {
	case rds.OpWrite:
		if err := payloads.check(slot, n); err != nil {
			return fmt.Errorf("the Write's data when its ACK came: %w", err)
		}
	case rds.OpRead:
		clear(slot) // so that a Read that is not over yet shows
	}
	return a.checkCounter(n+1, asked)
}

func (a *asker) checkCounter(answered, asked int) error {
	if got := a.counter.Load(); got < addsBefore(answered) || got > addsBefore(asked) {
		return fmt.Errorf("the counter is %d, with %d fetch-adds acknowledged and %d asked for",
			got, addsBefore(answered), addsBefore(asked))
	}
	return nil
}

func (s *weftSocket) readFrom(buf []byte, peer netip.AddrPort) ([]byte, rds.Cookie, error) {
	if err := s.conn.SetReadDeadline(time.Now().Add(stall)); err != nil {
		return nil, 0, err
	}
	n, from, cookie, err := s.conn.ReadCookie(buf)
	if err == nil && from != peer {
		err = fmt.Errorf("got %d bytes from %v", n, from)
	}
	return buf[:n], cookie, err
}

// A started transfer is one whose completion is still to be checked.
type started struct {
	n    int
	into []byte // a Read's destination
}

func (s *server) Answer(req Request, res *Result) error {
	sock := s.weft(req)
	transfers, ended := make(chan started, window), make(chan error, 2)
	go func() { ended <- sock.checkCompletions(transfers) }()
	var answered int
	go func() {
		defer close(transfers)
		var err error
		answered, err = sock.answerAll(req.Peer, transfers)
		ended <- err
	}()
	for range cap(ended) {
		if err := <-ended; err != nil {
			return err
		}
	}
	res.Count = answered
	return sock.flush()
}

// answerAll serves requests until an empty one comes.
func (s *weftSocket) answerAll(peer netip.AddrPort, transfers chan<- started) (n int, err error) {
	buf := make([]byte, slices.Max(requests.Sizes))
	for ; ; n++ {
		request, cookie, err := s.readFrom(buf, peer)
		if err == nil && len(request) == 0 {
			return n, nil
		}
		if err == nil {
			err = requests.check(request, n)
		}
		if err == nil {
			err = s.answer(peer, n, cookie, transfers)
		}
		if err != nil {
			return n, fmt.Errorf("request %d from %v: %w", n, peer, err)
		}
	}
}

func (s *weftSocket) answer(peer netip.AddrPort, n int, cookie rds.Cookie, transfers chan<- started) error {
	reply := replies.datagram(nil, n)
	transfer := rds.Transfer{Op: opOf(n), Cookie: cookie, Notify: rds.NotifyAll, Token: uint64(n)}
	var into []byte
	switch transfer.Op {
	case rds.OpWrite:
		transfer.Local = [][]byte{payloads.datagram(nil, n)}
	case rds.OpRead:
		into = make([]byte, payloads.size(n))
		transfer.Local, transfer.Fence = [][]byte{into}, n%3 == 0
	case rds.OpFetchAdd:
		transfer.Add = 1
	default:
		return s.write(reply, peer)
	}
	if err := s.conn.RDMA(&transfer, reply, peer); err != nil {
		return err
	}
	transfers <- started{n, into}
	return nil
}

func (s *weftSocket) checkCompletions(transfers <-chan started) error {
	for t := range transfers {
		if err := s.checkCompletion(t); err != nil {
			return fmt.Errorf("completion %d: %w", t.n, err)
		}
	}
	return nil
}

func (s *weftSocket) checkCompletion(t started) error {
	ctx, cancel := context.WithTimeout(context.Background(), stall)
	defer cancel()
	var one [1]rds.Completion
	if _, err := s.conn.WaitCompletions(ctx, one[:]); err != nil {
		return err
	}
	switch c := one[0]; {
	case c.Token != uint64(t.n) || c.Status != rds.StatusSuccess:
		return fmt.Errorf("got %+v", c)
	case opOf(t.n) == rds.OpFetchAdd && c.Old != addsBefore(t.n):
		return fmt.Errorf("fetch-add %d found %d: one was lost or ran twice", addsBefore(t.n), c.Old)
	case opOf(t.n) == rds.OpRead:
		return payloads.check(t.into, t.n)
	}
	return nil
}

func (s *server) Abort(req Request, _ *Result) error {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = s.weft(req).conn.Shutdown(ctx) // reports what it gave up on
	return nil
}

func (s *server) SendCookie(req Request, res *Result) error {
	sock := s.weft(req)
	_, err := sock.conn.WriteRegion(nil, req.Peer, make([]byte, 8), 0)
	return res.keepReport(errors.Join(err, sock.flush()))
}

func (s *server) WriteBlind(req Request, res *Result) error {
	sock := s.weft(req)
	err := sock.conn.RDMA(&rds.Transfer{Op: rds.OpWrite, Cookie: 1, Local: [][]byte{make([]byte, 8)}}, nil, req.Peer)
	return res.keepReport(errors.Join(err, sock.flush()))
}
