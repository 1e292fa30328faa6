package node

import (
	"encoding/binary"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/relay"
)

// proxies are those that hold datagrams.
type proxies struct {
	mu      sync.Mutex // taken after Inbox.Mu and Node.mu
	waiting map[*guestPort]struct{}
	count   atomic.Int32
	ready   chan struct{}
	buffer  []byte // of the one goroutine that feeds
}

func (s *proxies) init() { s.waiting, s.ready = map[*guestPort]struct{}{}, make(chan struct{}, 1) }

func (s *proxies) isWaiting() bool { return s.count.Load() > 0 }

func (s *proxies) wake() {
	if s.isWaiting() {
		spin.Signal(s.ready)
	}
}

func (s *proxies) add(p *guestPort) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiting[p] = struct{}{}
	s.count.Store(int32(len(s.waiting)))
	s.wake()
}

// feedGuests moves datagrams from the proxies to their owners, until the term ends.
func (h *host) feedGuests() {
	for {
		select {
		case <-h.proxies.ready:
			h.proxies.feed(false)
		case <-h.ending.Done():
			return
		}
	}
}

// feed reports whether it has emptied them all. If it is the last, congestion is no bar.
func (s *proxies) feed(last bool) (done bool) {
	s.mu.Lock()
	waiting := slices.Collect(maps.Keys(s.waiting))
	s.mu.Unlock()
	for _, p := range waiting {
		s.feedPort(p, last)
	}
	return !s.isWaiting()
}

func (s *proxies) feedPort(p *guestPort, last bool) {
	if s.buffer == nil {
		s.buffer = make([]byte, wire.MaxPayload)
	}
	p.proxy.Mu.Lock()
	defer p.proxy.Mu.Unlock()
	g := p.owner.Load()
	for g != nil && !p.proxy.Empty() && (last || !p.congested.Load() && g.hasRoom()) {
		m := [1]inbox.Message{{Buf: s.buffer}}
		p.proxy.Take(m[:])
		header, _ := m[0].Addr.AppendBinary(binary.LittleEndian.AppendUint32(nil, uint32(m[0].N))) // cannot fail
		g.pipe.Send(relay.Datagram, uint32(p.number), header)
		g.pipe.Send(relay.Body, uint32(p.number), s.buffer[:m[0].N])
	}
	if p.proxy.Empty() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.waiting, p)
		s.count.Store(int32(len(s.waiting)))
	}
}
