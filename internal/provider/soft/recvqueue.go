package soft

import (
	"cmp"
	"math"
	"math/bits"

	"github.com/weft-rdma/weft/internal/fifo"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/region"
	"github.com/weft-rdma/weft/internal/spin"
)

type recvWQE struct {
	id     uint64
	length uint32
	sges   uint32
}

// A recvQueue holds posted receives. Its owner's lock guards it.
type recvQueue struct {
	wqes       []recvWQE // a power of two
	sges       []sge
	head, tail uint32
	size       uint32
	maxSGE     uint32
}

func ringLen(size int) int { return 1 << bits.Len(uint(size-1)) }

func newRecvQueue(size, maxSGE int) recvQueue {
	n := ringLen(size)
	return recvQueue{wqes: make([]recvWQE, n), sges: make([]sge, n*maxSGE), size: uint32(size), maxSGE: uint32(maxSGE)}
}

func (r *recvQueue) len() int { return int(r.tail - r.head) }

func (r *recvQueue) at(counter uint32) (*recvWQE, buffers) {
	i := counter & uint32(len(r.wqes)-1)
	w := &r.wqes[i]
	return w, r.sges[i*r.maxSGE:][:w.sges]
}

// first returns the oldest receive, and its first buffer if it has one.
func (r *recvQueue) first() (*recvWQE, *sge) {
	i := r.head & uint32(len(r.wqes)-1)
	return &r.wqes[i], &r.sges[i*r.maxSGE]
}

// moveFirst moves the oldest receive to a queue that has room for it.
func (r *recvQueue) moveFirst(to *recvQueue) {
	w, list := r.at(r.head)
	i := to.tail & uint32(len(to.wqes)-1)
	to.wqes[i] = *w
	copy(to.sges[i*to.maxSGE:], list)
	r.head, to.tail = r.head+1, to.tail+1
}

// storeList copies the buffers that are not empty, and returns their number and total length.
func storeList(dst []sge, list []provider.SGE) (count uint32, total uint64) {
	for i := range list {
		if s := &list[i]; len(s.Buf) > 0 {
			dst[count] = sge{region.Address(s.Buf), uint32(min(len(s.Buf), math.MaxUint32)), s.LKey}
			count, total = count+1, total+uint64(len(s.Buf))
		}
	}
	return count, total
}

func (r *recvQueue) post(list []provider.RecvWR) (posted int, err error) {
	for n := range list {
		wr := &list[n]
		if r.tail-r.head == r.size {
			return n, errRecvQueueFull
		}
		i := r.tail & uint32(len(r.wqes)-1)
		if len(wr.SGL) == 1 && uint(len(wr.SGL[0].Buf)-1) < maxMessage { // the usual case, in half the time
			s := &wr.SGL[0]
			r.sges[i*r.maxSGE] = sge{region.Address(s.Buf), uint32(len(s.Buf)), s.LKey}
			r.wqes[i] = recvWQE{id: wr.ID, length: uint32(len(s.Buf)), sges: 1}
		} else if err := r.store(i, wr); err != nil {
			return n, err
		}
		r.tail++
	}
	return len(list), nil
}

func (r *recvQueue) store(i uint32, wr *provider.RecvWR) error {
	if len(wr.SGL) > int(r.maxSGE) {
		return invalid("receive %d has %d buffers, and the queue was made for %d", wr.ID, len(wr.SGL), r.maxSGE)
	}
	count, total := storeList(r.sges[i*r.maxSGE:], wr.SGL)
	r.wqes[i] = recvWQE{id: wr.ID, length: uint32(min(total, maxMessage)), sges: count}
	return nil
}

var errRecvQueueFull = full("the receive queue is full")

type srq struct {
	object
	owner  any
	domain uint16

	mu      spin.Mutex
	queue   recvQueue
	limit   int
	starved fifo.Queue[*qp] // those that have refused a message for want of a receive
	shut    bool
}

func (p *pd) NewSRQ(attr provider.SRQAttr, owner any) (provider.SRQ, error) {
	size, sges := cmp.Or(attr.WR, provider.DefaultWR), cmp.Or(attr.SGE, provider.DefaultSGE)
	if err := cmp.Or(inRange("WR", size, 1, maxWR), inRange("SGE", sges, 1, maxSGE), inRange("Limit", attr.Limit, 0, size)); err != nil {
		return nil, err
	}
	s := &srq{owner: owner, domain: p.domain, queue: newRecvQueue(size, sges), limit: attr.Limit}
	return s, p.device.open(&s.object, kindSRQ, &p.object)
}

func (s *srq) PostRecv(list []provider.RecvWR) (posted int, err error) {
	s.mu.Lock()
	if s.shut {
		err = errClosed("SRQ")
	} else {
		posted, err = s.queue.post(list)
	}
	for left := posted; left > 0 && s.starved.Len() > 0; s.mu.Lock() {
		q := s.starved.Pop()
		s.mu.Unlock()
		if q.fedBySRQ() {
			left--
		}
	}
	s.mu.Unlock()
	return posted, err
}

// lend moves the oldest receive to q's own queue, which is empty. If there is none,
// and retried is set, q is told when there is.
func (s *srq) lend(q *qp, retried bool) bool {
	s.mu.Lock()
	if s.queue.len() == 0 {
		if retried && !q.listedAsStarved {
			q.listedAsStarved = true
			s.starved.Push(q)
		}
		s.mu.Unlock()
		return false
	}
	s.queue.moveFirst(&q.rq)
	low := s.queue.len() < s.limit
	if low {
		s.limit = 0
	}
	s.mu.Unlock()
	if low {
		s.device.events.raise(provider.EventSRQLimit, s.owner, nil)
	}
	return true
}

func (s *srq) Attr() provider.SRQAttr {
	s.mu.Lock()
	defer s.mu.Unlock()
	return provider.SRQAttr{WR: int(s.queue.size), SGE: int(s.queue.maxSGE), Limit: s.limit}
}

func (s *srq) SetLimit(limit int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.shut {
		return errClosed("SRQ")
	}
	err := inRange("the limit", limit, 0, int(s.queue.size))
	if err == nil {
		s.limit = limit
	}
	return err
}

func (s *srq) Resize(size int) error {
	if err := inRange("WR", size, 1, maxWR); err != nil {
		return err
	}
	next := newRecvQueue(size, s.Attr().SGE) // not under a lock that others spin on
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.shut:
		return errClosed("SRQ")
	case size < s.queue.len():
		return invalid("the SRQ holds %d receives, which a size of %d would lose", s.queue.len(), size)
	case size < s.limit:
		return invalid("a size of %d is below the SRQ's limit, %d", size, s.limit)
	}
	for s.queue.len() > 0 {
		s.queue.moveFirst(&next)
	}
	s.queue = next
	return nil
}

func (s *srq) Close() error {
	if err := s.beginClose(); err != nil {
		return err
	}
	s.mu.Lock()
	s.shut = true
	s.mu.Unlock()
	s.device.events.discard(s.owner)
	s.finishClose()
	return nil
}
