package soft

import (
	"fmt"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/region"
)

// An sge is a buffer of a posted request. It holds no pointer: the memory is found
// through its key each time, so a request cannot outlive a region.
type sge struct {
	address      uintptr
	length, lkey uint32
}

// local returns a request's buffer, for use while q is locked.
func (q *qp) local(s *sge, need provider.Access, domain uint16) ([]byte, region.Denial) {
	r := q.regions.Find(s.lkey)
	if r == nil || r.Key != s.lkey || r.Window != nil || !r.Use(uint8(q.num)) {
		return nil, region.UnknownKey
	}
	return r.OpenLocal(domain, need, s.address, s.length)
}

var denialFaults = [...]link.Fault{
	region.UnknownKey: link.UnknownKey, region.WrongDomain: link.WrongDomain,
	region.Forbidden: link.Forbidden, region.OutOfBounds: link.OutOfBounds,
}

// remote returns memory that the peer names, for use while q is locked and until w.unpin.
func (q *qp) remote(key uint32, need provider.Access, addr uint64, length uint32) (mem []byte, w *window, fault link.Fault) {
	if q.attr.Access&need == 0 {
		return nil, nil, link.Forbidden
	}
	if length == 0 {
		return nil, nil, 0
	}
	var denial region.Denial
	switch r := q.regions.Find(key); {
	case r == nil:
		denial = region.UnknownKey
	case r.Window != nil:
		mem, w, denial = r.Window.(*window).pin(q, key, need, addr, length)
	case r.Key != key || !r.Use(uint8(q.num)):
		denial = region.UnknownKey
	default:
		mem, denial = r.Open(q.domain, need, addr, length)
	}
	return mem, w, denialFaults[denial]
}

// A buffers is a request's list of buffers, none of them empty.
type buffers []sge

// check returns the first buffer that cannot be used.
func (q *qp) check(list buffers, need provider.Access, domain uint16) error {
	for i := range list {
		if _, denial := q.local(&list[i], need, domain); denial != region.Allowed {
			return badBuffer(&list[i], denial)
		}
	}
	return nil
}

func badBuffer(s *sge, denial region.Denial) error {
	cause := denialFaults[denial].String()
	if denial == region.Forbidden {
		cause = "the region lacks LocalWrite"
	}
	return fmt.Errorf("the local buffer of %d bytes at %#x, with lkey %#x: %s", s.length, s.address, s.lkey, cause)
}

// gather fills dst from the buffers, starting offset bytes in.
func (q *qp) gather(dst []byte, list buffers, offset uint32) error {
	for i := 0; len(dst) > 0; i++ {
		s := &list[i]
		if offset >= s.length {
			offset -= s.length
			continue
		}
		mem, denial := q.local(s, 0, q.domain)
		if denial != region.Allowed {
			return badBuffer(s, denial)
		}
		n := min(len(dst), int(s.length-offset))
		q.copyOut(dst[:n], mem[offset:][:n])
		dst, offset = dst[n:], 0
	}
	return nil
}

// copyOut fills room in a link from registered memory.
func (q *qp) copyOut(room, src []byte) {
	if q.channel != nil {
		q.copier.Copy(room, src)
	} else {
		region.Copy(room, src)
	}
}

// scatter is the reverse of gather. The buffers are long enough.
func (q *qp) scatter(list buffers, offset uint32, src []byte, domain uint16) error {
	for i := 0; len(src) > 0; i++ {
		s := &list[i]
		if offset >= s.length {
			offset -= s.length
			continue
		}
		mem, denial := q.local(s, provider.LocalWrite, domain)
		if denial != region.Allowed {
			return badBuffer(s, denial)
		}
		n := min(len(src), int(s.length-offset))
		region.Copy(mem[offset:], src[:n])
		src, offset = src[n:], 0
	}
	return nil
}
