// Package inbox is a socket's receive queue, which decides when its port is congested.
package inbox

import (
	"encoding/binary"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/records"
)

// Overshoot is how far past its limit the queue takes datagrams that were
// already on their way from Weft senders. Those that find it fuller stay with
// their senders, so the bound holds for any number of them.
const Overshoot = 8 << 20

// A record is the payload's length, the source port and address, and the
// payload. The header counts as queued, so that empty datagrams congest too.
const headerLen = 24

// Below this size copying a datagram beats keeping the chunk it was assembled in.
const adoptFrom = 128 << 10

var congestions = inspect.RDSCounters.New("recv_port_congested")

// A Message is a reader's buffer and what arrived in it. N is the datagram's
// whole length, even if Buf is shorter.
type Message struct {
	Buf  []byte
	N    int
	Addr netip.AddrPort
}

// An Inbox holds the datagrams that have been placed and not yet read. Methods
// need Mu held unless they say otherwise.
type Inbox struct {
	Mu    sync.Mutex
	Reads uint64 // datagrams that the socket's readers took, from here or not

	queue  records.Queue
	limit  int
	closed bool
	parked bool
	wake   chan struct{}

	congested    atomic.Bool
	onCongestion func()
}

// New returns an inbox that is congested from when it exceeds limit bytes until
// it falls below half of that. It calls onCongestion, with Mu held, at each change.
func New(limit int, onCongestion func()) *Inbox {
	return &Inbox{limit: limit, onCongestion: onCongestion, wake: make(chan struct{}, 1)}
}

// Limit needs no lock.
func (in *Inbox) Limit() int { return in.limit }

// Congested needs no lock.
func (in *Inbox) Congested() bool { return in.congested.Load() }

// Len measures the queue.
func (in *Inbox) Len() records.Span { return in.queue.Len() }

// Empty reports whether a datagram may go straight to a reader without overtaking another.
func (in *Inbox) Empty() bool { return in.queue.Len().Records == 0 }

// Excess returns by how many bytes the queue exceeds its limit.
func (in *Inbox) Excess() int { return in.queue.Len().Bytes - in.limit }

// Closed reports whether the socket has stopped receiving. Nothing may be placed then.
func (in *Inbox) Closed() bool { return in.closed }

// Cost is what a datagram adds to the queue.
func Cost(size int) int { return headerLen + size }

func putHeader(record []byte, from netip.AddrPort) {
	binary.LittleEndian.PutUint64(record, uint64(len(record)-headerLen)|uint64(from.Port())<<32)
	*(*[16]byte)(record[8:]) = from.Addr().As16()
}

// Append places a datagram of size bytes, which the caller fills before unlocking.
func (in *Inbox) Append(from netip.AddrPort, size int) []byte {
	record := in.queue.Append(Cost(size))
	putHeader(record, from)
	in.grew()
	return record[headerLen:]
}

// An Assembly is memory for a datagram that arrives in parts. The zero value has none.
type Assembly struct{ chunk *records.Chunk }

// NewAssembly makes room for size bytes.
func NewAssembly(size int) Assembly { return Assembly{records.NewChunk(Cost(size))} }

// Exists reports whether a has memory.
func (a *Assembly) Exists() bool { return a.chunk != nil }

// Payload is where the datagram goes.
func (a *Assembly) Payload() []byte { return a.chunk.Bytes()[headerLen:] }

// Discard gives up a's memory, if it has any.
func (a *Assembly) Discard() {
	if a.chunk != nil {
		a.chunk.Release()
		a.chunk = nil
	}
}

// Adopt places a finished assembly, and leaves a without memory.
func (in *Inbox) Adopt(from netip.AddrPort, a *Assembly) {
	if payload := a.Payload(); len(payload) < adoptFrom {
		copy(in.Append(from, len(payload)), payload)
		a.Discard()
		return
	}
	putHeader(a.chunk.Bytes(), from)
	in.queue.Adopt(a.chunk)
	a.chunk = nil
	in.grew()
}

func (in *Inbox) grew() {
	if in.Excess() > 0 && !in.Congested() {
		congestions.Add(1)
		in.setCongested(true)
	}
	in.WakeReader()
}

func (in *Inbox) setCongested(congested bool) {
	in.congested.Store(congested)
	in.onCongestion()
}

// Take moves the oldest datagram into m. The queue must not be empty.
func (in *Inbox) Take(m *Message) {
	record := in.queue.Front().Data
	word := binary.LittleEndian.Uint64(record)
	m.N = int(uint32(word))
	m.Addr = netip.AddrPortFrom(netip.AddrFrom16([16]byte(record[8:])).Unmap(), uint16(word>>32))
	copy(m.Buf, record[headerLen:Cost(m.N)])
	in.queue.Drop(records.Span{Records: 1, Bytes: Cost(m.N)})
	if in.Congested() && 2*in.queue.Len().Bytes < in.limit {
		in.setCongested(false)
	}
}

// Close discards the queue, which clears the port.
func (in *Inbox) Close() {
	in.closed = true
	in.queue.Clear()
	if in.Congested() {
		in.setCongested(false)
	}
}

// Park releases Mu until WakeReader or Interrupt, or spuriously. One reader parks at a time.
func (in *Inbox) Park() {
	in.parked = true
	in.Mu.Unlock()
	<-in.wake
	in.Mu.Lock()
	in.parked = false
}

// WakeReader ends Park, if a reader is in it.
func (in *Inbox) WakeReader() {
	if in.parked {
		in.parked = false
		in.Interrupt()
	}
}

// Interrupt ends the current or the next Park. It needs no lock.
func (in *Inbox) Interrupt() {
	select {
	case in.wake <- struct{}{}:
	default:
	}
}
