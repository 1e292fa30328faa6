// Package inbox is a socket's receive queue, which decides when its port is congested.
package inbox

import (
	"net/netip"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/fifo"
	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/poller"
	"github.com/weft-rdma/weft/internal/rdshook"
	"github.com/weft-rdma/weft/internal/records"
	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/rdma"
)

// Overshoot is how far past its limit the queue takes datagrams that were
// already on their way from Weft senders. Those that find it fuller stay with
// their senders, so the bound holds for any number of them.
const Overshoot = 8 << 20

// A record is a Data frame, of whose header only the length is used, so that a
// run of them from TCP is queued with one copy. The header counts as queued, so
// that empty datagrams congest too.
const headerLen = wire.FrameLen

// A source is where so many consecutive records came from.
type source struct {
	addr    netip.AddrPort
	cookie  wire.Cookie
	records int
}

// Below this size copying a datagram beats keeping the chunk it was assembled in.
const adoptFrom = 128 << 10

var congestions = inspect.RDSCounters.New("recv_port_congested")

// A Message is a datagram to write, or a reader's buffer and what arrived in it.
// N is the datagram's whole length, even if Buf is shorter.
type Message struct {
	Buf    []byte
	N      int
	Addr   netip.AddrPort
	Cookie wire.Cookie
}

// Truncated reports whether the datagram that was read did not fit.
func (m *Message) Truncated() bool { return m.N > len(m.Buf) }

// An Inbox holds the datagrams that have been placed and not yet read. Methods
// need Mu held unless they say otherwise.
type Inbox struct {
	Mu    spin.Mutex
	Reads uint64 // datagrams that the socket's readers took, from here or not

	// SpillsLate leaves a full ring to its reader for as long as that keeps reading. One that
	// is no faster than its sender would otherwise never get back from reading the queue's copies.
	SpillsLate bool

	// Both are set before the inbox is used, and need no lock.
	Regions   *rdma.Table // the socket's
	OnArrival func()      // if set, is called with Mu held

	queue   records.Queue
	sources fifo.Queue[source]
	limit   int
	closed  bool
	parked  bool
	reader  *poller.Sleeper
	watcher rdshook.Events // a reader that waits elsewhere, or nil

	unread       atomic.Bool
	congested    atomic.Bool
	onCongestion func()
}

// New returns an inbox that is congested from when it exceeds limit bytes until
// it falls below half of that. It calls onCongestion, with Mu held, at each change.
func New(limit int, onCongestion func()) *Inbox {
	return &Inbox{limit: limit, onCongestion: onCongestion, reader: poller.NewSleeper()}
}

// Limit returns how many bytes the queue may hold and not be congested.
func (in *Inbox) Limit() int { return in.limit }

// SetLimit changes that.
func (in *Inbox) SetLimit(limit int) {
	if in.limit = limit; in.Congested() && in.isLow() {
		in.setCongested(false)
	}
}

func (in *Inbox) isLow() bool { return 2*in.queue.Len().Bytes < in.limit }

// Congested needs no lock.
func (in *Inbox) Congested() bool { return in.congested.Load() }

// HasUnread is the opposite of [Inbox.Empty], and needs no lock.
func (in *Inbox) HasUnread() bool { return in.unread.Load() }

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

func putHeader(record []byte) {
	header := wire.Frame{Kind: wire.Data, Arg: len(record) - headerLen}
	header.Put(record)
}

// Place queues a copy of one datagram.
func (in *Inbox) Place(from netip.AddrPort, cookie wire.Cookie, payload []byte) {
	record := in.queue.Append(Cost(len(payload)))
	putHeader(record)
	copy(record[headerLen:], payload)
	in.grew(from, cookie, 1)
}

// PlaceFrames queues a copy of count whole Data frames, of at most [records.MaxSize] bytes in all.
func (in *Inbox) PlaceFrames(from netip.AddrPort, frames []byte, count int) {
	copy(in.queue.AppendRun(records.Span{Records: count, Bytes: len(frames)}), frames)
	in.grew(from, 0, count)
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
func (in *Inbox) Adopt(from netip.AddrPort, cookie wire.Cookie, a *Assembly) {
	if payload := a.Payload(); len(payload) < adoptFrom {
		in.Place(from, cookie, payload)
		a.Discard()
		return
	}
	putHeader(a.chunk.Bytes())
	in.queue.Adopt(a.chunk)
	a.chunk = nil
	in.grew(from, cookie, 1)
}

func (in *Inbox) grew(from netip.AddrPort, cookie wire.Cookie, count int) {
	if all := in.sources.All(); len(all) > 0 && all[len(all)-1].addr == from && all[len(all)-1].cookie == cookie {
		all[len(all)-1].records += count
	} else {
		if len(all) == 0 {
			in.unread.Store(true)
		}
		in.sources.Push(source{from, cookie, count})
	}
	if in.Excess() > 0 && !in.Congested() {
		congestions.Add(1)
		in.setCongested(true)
	}
	if in.OnArrival != nil {
		in.OnArrival()
	}
	in.WakeReader()
}

func (in *Inbox) setCongested(congested bool) {
	in.congested.Store(congested)
	in.onCongestion()
}

// Take moves one or more of the oldest datagrams into messages, stopping after
// one that is truncated, and returns how many. Neither may be empty.
func (in *Inbox) Take(messages []Message) int {
	run, from := in.queue.Front(), &in.sources.All()[0]
	var taken records.Span
	data := run.Data()
	for i := range min(len(messages), run.Span().Records, from.records) {
		m, record := &messages[i], data[taken.Bytes:]
		m.N, m.Addr, m.Cookie = wire.PayloadLen(record), from.addr, from.cookie
		copy(m.Buf, record[headerLen:Cost(m.N)])
		if taken.Records, taken.Bytes = i+1, taken.Bytes+Cost(m.N); m.Truncated() {
			break
		}
	}
	if from.records -= taken.Records; from.records == 0 {
		if in.sources.Pop(); in.sources.Len() == 0 {
			in.unread.Store(false)
		}
	}
	in.Reads += uint64(taken.Records)
	in.queue.Drop(taken)
	if in.Congested() && in.isLow() {
		in.setCongested(false)
	}
	return taken.Records
}

// Peek copies the oldest datagram, which must exist, into m.
func (in *Inbox) Peek(m *Message) {
	record, from := in.queue.Front().Data(), &in.sources.All()[0]
	m.N, m.Addr, m.Cookie = wire.PayloadLen(record), from.addr, from.cookie
	copy(m.Buf, record[headerLen:Cost(m.N)])
}

// Close discards the queue, which clears the port.
func (in *Inbox) Close() {
	in.closed = true
	in.queue.Clear()
	in.sources = fifo.Queue[source]{}
	if in.Congested() {
		in.setCongested(false)
	}
}

// Park releases Mu until WakeReader or Interrupt, or spuriously, and helps p
// meanwhile. One reader parks at a time.
func (in *Inbox) Park(p *poller.Poller) {
	in.parked = true
	in.Mu.Unlock()
	p.Sleep(in.reader)
	in.Mu.Lock()
	in.parked = false
}

// Watch has the next WakeReader call Arrived.
func (in *Inbox) Watch(watcher rdshook.Events) { in.watcher = watcher }

// WakeReader ends Park, if a reader is in it.
func (in *Inbox) WakeReader() {
	if watcher := in.watcher; watcher != nil {
		in.watcher = nil
		watcher.Arrived()
	}
	if in.parked {
		in.parked = false
		in.reader.Wake()
	}
}

// Interrupt ends the current or the next Park. It needs no lock.
func (in *Inbox) Interrupt() { in.reader.Wake() }
