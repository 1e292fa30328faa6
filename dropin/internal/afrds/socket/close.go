package socket

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
)

const (
	// Close returns after this long, and leaves the rest to the background.
	closeWait = 50 * time.Millisecond

	// What a closed socket has accepted gets this long to reach a destination, and to be delivered.
	reachLinger = 2 * time.Second
	maxLinger   = 10 * time.Second
)

var (
	errUnreached = fmt.Errorf("the socket was closed, and the destination did not answer in %v", reachLinger)
	errLingered  = fmt.Errorf("the socket was closed, and the destination did not take them in %v", maxLinger)
	errRebound   = errors.New("the socket was closed, and its address is being bound again")
)

// Close returns once the program's memory is its own again. Delivery may go on until [Finish].
func (s *Socket) Close() {
	l := s.startClosing()
	if l == nil {
		return
	}
	if l.usesMemory {
		<-l.done
	} else {
		l.waitUpTo(closeWait)
	}
}

// Finish closes sockets all at once, and waits for them and for those closed earlier.
func Finish(sockets []*Socket) {
	for _, s := range sockets {
		s.startClosing()
	}
	for _, l := range lingering.all() {
		<-l.done
	}
}

func (s *Socket) startClosing() *linger {
	s.mu.Lock()
	defer s.mu.Unlock()
	b, again := s.bound.Load(), s.closed
	if s.closed = true; again || b == nil {
		return nil
	}
	b.stopSteering()
	b.retire()
	return lingering.start(b)
}

// A linger is a closed socket that still holds its address, to deliver what it has accepted.
type linger struct {
	usesMemory bool
	giveUp     context.CancelCauseFunc
	done       chan struct{}
}

func (l *linger) waitUpTo(limit time.Duration) {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case <-l.done:
	case <-timer.C:
	}
}

var lingering = lingerTable{byAddr: map[netip.AddrPort]*linger{}}

type lingerTable struct {
	mu     sync.Mutex
	byAddr map[netip.AddrPort]*linger
}

func (t *lingerTable) start(b *binding) *linger {
	ctx, giveUp := context.WithCancelCause(context.Background())
	l := &linger{usesMemory: b.usesMemory.Load(), giveUp: giveUp, done: make(chan struct{})}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byAddr[b.addr] = l
	go func() {
		defer close(l.done)
		defer time.AfterFunc(reachLinger, func() { b.hook.AbandonUnreached(errUnreached) }).Stop()
		defer time.AfterFunc(maxLinger, func() { giveUp(errLingered) }).Stop()
		if err := b.conn.Shutdown(ctx); err != nil {
			bridge.ReportLater("close", err)
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.byAddr[b.addr] == l {
			delete(t.byAddr, b.addr)
		}
	}()
	return l
}

// vacate frees addr of a closed socket, as Linux has by the time that close returns.
func (t *lingerTable) vacate(addr netip.AddrPort) {
	t.mu.Lock()
	l := t.byAddr[addr]
	t.mu.Unlock()
	if l != nil {
		l.waitUpTo(reachLinger)
		l.giveUp(errRebound)
		<-l.done
	}
}

func (t *lingerTable) all() []*linger {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.byAddr))
}
