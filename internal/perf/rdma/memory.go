package rdma

import (
	"encoding/binary"

	"github.com/weft-rdma/weft/verbs"
)

const (
	cacheLine = 64
	page      = 4096

	// verifyBytes bounds an area when its messages each need a slot of their own.
	verifyBytes = 64 << 20

	// counterStart makes a long run carry into the counter's upper half, and no returned value 0.
	counterStart = 1<<32 - 100
)

// An area is one half of an end's memory.
type area int

const (
	source area = iota // what is sent and written, what the peer reads, and its atomics' counter
	sink               // what arrives: by a receive, by the peer's Write, or as the answer to a Read or an atomic
)

// A memory is one end's buffers. Both ends have the same layout: in each area, the
// same number of slots for each lane. That is one, unless the data is verified.
type memory struct {
	region   *verbs.MR
	bytes    []byte
	slots    int
	slotSize int
	areaSize int
	header   int // what a receive holds before the message
}

func layOut(o *Options) memory {
	m := memory{slots: 1}
	if o.qpType() == verbs.UD {
		m.header = verbs.GRHLen
	}
	m.slotSize = roundUp(m.header+o.largest(), cacheLine)
	if o.Verify {
		m.slots = max(min(o.receiveDepth(), verifyBytes/(o.QueuePairs*m.slotSize)), 1)
	}
	m.areaSize = roundUp(o.QueuePairs*m.slots*m.slotSize, page)
	return m
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

func (m *memory) offset(a area, lane, slot int) int {
	return int(a)*m.areaSize + (lane*m.slots+slot)*m.slotSize
}

func (m *memory) slot(a area, lane, slot int) []byte {
	return m.bytes[m.offset(a, lane, slot):][:m.slotSize]
}

func (s *Session) makeMemory() (err error) {
	o, m := &s.Options, &s.memory
	*m = layOut(o)
	if o.Memory == HeapMemory {
		m.bytes = make([]byte, 2*m.areaSize)
	} else {
		if m.bytes, err = verbs.Alloc(2 * m.areaSize); err != nil {
			return err
		}
		s.own(func() error { return verbs.Free(m.bytes) })
	}
	// Untouched pages would fault in mid-run, or all be the one page of zeros, which is always in the cache.
	for i := 0; i < len(m.bytes); i += page {
		m.bytes[i] = 0xFF
	}
	if o.Verb == Atomic {
		for lane := range o.QueuePairs {
			binary.NativeEndian.PutUint64(m.slot(source, lane, 0), counterStart)
		}
	}
	remote := map[Verb]verbs.Access{Write: verbs.RemoteWrite, Read: verbs.RemoteRead, Atomic: verbs.RemoteAtomic}[o.Verb]
	if m.region, err = s.pd.Register(m.bytes, verbs.LocalWrite|remote); err != nil {
		return err
	}
	s.own(m.region.Deregister)
	return nil
}
