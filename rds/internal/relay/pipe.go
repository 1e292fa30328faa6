package relay

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"

	"github.com/weft-rdma/weft/internal/fastcopy"
	"github.com/weft-rdma/weft/internal/records"
	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/spin"
)

const (
	ringBytes = ring.ControlSize + ring.MaxSize

	// A message starts with its kind, its payload's length, and its ID. A long
	// payload starts on the next cache line, where it copies faster.
	headerLen = 8
	lineLen   = 64

	// MaxPayload is the most that one message holds.
	MaxPayload = ring.MaxRecord - lineLen

	// A host hangs up on a guest that lets this much wait. A guest's own output is bounded by its credit.
	maxBacklog = 256 << 20
)

// ErrBacklog means that the host has hung up on a guest.
var ErrBacklog = fmt.Errorf("it has left %d MiB unread", maxBacklog>>20)

// A Pipe is a ring of messages each way between a host and a guest, and their
// connection as its doorbell. Any goroutine may send, and a send waits for a moment at most.
// One goroutine at a time receives.
type Pipe struct {
	bell sock.Socket
	mem  []byte
	in   ring.Reader

	mu           spin.Mutex // taken after any other lock
	out          ring.Writer
	backlog      records.Queue // what the ring has had no room for
	backlogBytes atomic.Int64
	isHosts      bool
	overflowed   atomic.Bool
	copier       fastcopy.Copier
	waiter       spin.Waiter
	closed       bool
}

// Offer makes the host's end of a pipe on a copy of c.
func Offer(c *net.UnixConn) (*Pipe, error) {
	segment, err := shm.NewSegment(2 * ringBytes)
	if err != nil {
		return nil, err
	}
	if err := segment.Offer(c); err != nil {
		return nil, err
	}
	return newPipe(c, segment.Mem, 0)
}

// Accept makes the guest's end.
func Accept(c *net.UnixConn) (*Pipe, error) {
	mem, err := shm.Receive(c, 2*ringBytes)
	if err != nil {
		return nil, err
	}
	return newPipe(c, mem, 1)
}

func newPipe(c *net.UnixConn, mem []byte, ours int) (p *Pipe, err error) {
	p = &Pipe{mem: mem, isHosts: ours == 0}
	if len(mem) != 2*ringBytes {
		err = fmt.Errorf("%w: its size is %d bytes", ring.ErrCorrupt, len(mem))
	} else {
		p.bell, err = sock.Detach(c)
	}
	if err != nil {
		shm.Unmap(mem)
		return nil, err
	}
	p.out, _ = ring.NewWriter(mem[ours*ringBytes:][:ringBytes]) // the size is valid
	p.in, _ = ring.NewReader(mem[(1-ours)*ringBytes:][:ringBytes])
	return p, nil
}

// FD is readable when [Pipe.Answer] is due.
func (p *Pipe) FD() int { return p.bell.FD() }

// Close is for the goroutine that receives.
func (p *Pipe) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.backlog.Clear()
	p.backlogBytes.Store(0)
	p.bell.Shut()
	p.bell.Close()
	shm.Unmap(p.mem)
}

// Backlog returns how many bytes wait for room in the ring.
func (p *Pipe) Backlog() int { return int(p.backlogBytes.Load()) }

// Send queues a message for each [MaxPayload] bytes of each part, or one if there are no parts.
func (p *Pipe) Send(kind Kind, id uint32, parts ...[]byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || p.overflowed.Load() {
		return
	}
	if p.isHosts && p.Backlog() > maxBacklog {
		p.overflowed.Store(true)
		p.bell.Shut()
		return
	}
	if p.flush(); len(parts) == 0 {
		p.put(kind, id, nil)
	}
	for _, part := range parts {
		for len(part) > 0 {
			n := min(len(part), MaxPayload)
			p.put(kind, id, part[:n])
			part = part[n:]
		}
	}
	p.commit()
}

// SendNumber sends what [Message.Number] returns.
func (p *Pipe) SendNumber(kind Kind, id uint32, number int) {
	var b [4]byte
	binary.LittleEndian.PutUint32(b[:], uint32(number))
	p.Send(kind, id, b[:])
}

// SendValue sends what [Message.Decode] parses, which must fit one message.
func (p *Pipe) SendValue(kind Kind, id uint32, value any) {
	b, _ := json.Marshal(value) // all are plain structures
	p.Send(kind, id, b)
}

func recordLen(payloadLen int) int {
	if payloadLen >= fastcopy.MinSize {
		return lineLen + payloadLen
	}
	return headerLen + payloadLen
}

func (p *Pipe) put(kind Kind, id uint32, payload []byte) {
	var record []byte
	var inRing bool
	size := recordLen(len(payload))
	if p.backlog.Len().Records == 0 {
		record, inRing = p.reserve(size)
	}
	if !inRing {
		record = p.backlog.Append(size)
	}
	binary.LittleEndian.PutUint64(record, uint64(id)<<32|uint64(len(payload))<<8|uint64(kind))
	if dst := record[size-len(payload):]; inRing && len(payload) >= fastcopy.MinSize {
		p.copier.Copy(dst, payload)
	} else {
		copy(dst, payload)
	}
	if inRing {
		p.out.Publish()
	}
}

// reserve gives a reader that is at work a moment to make room, since the backlog costs another copy.
func (p *Pipe) reserve(size int) (record []byte, ok bool) {
	if record, ok = p.out.Reserve(size); !ok {
		p.commit()
		p.waiter.Wait(func() bool {
			record, ok = p.out.Reserve(size)
			return ok
		})
	}
	return record, ok
}

func (p *Pipe) flush() {
	for p.backlog.Len().Records > 0 {
		waiting := p.backlog.Front().Data()
		record, ok := p.out.Reserve(recordLen(int(binary.LittleEndian.Uint32(waiting) >> 8)))
		if !ok {
			return
		}
		copy(record, waiting)
		p.out.Publish()
		p.backlog.Drop(records.Span{Records: 1, Bytes: len(record)})
	}
}

// commit leaves a request behind any backlog, so the other end is sure to ring again.
func (p *Pipe) commit() {
	waiting := p.backlog.Len().Bytes
	if p.Backlog() != waiting {
		p.backlogBytes.Store(int64(waiting))
	}
	if asked := waiting > 0 && p.out.Ask(ring.WantSpace); p.out.Commit() || asked {
		p.ring()
	}
}

var chime = []byte{0}

// ring cannot fail to any effect: a full socket already holds a wake-up, and Answer sees a dead one.
func (p *Pipe) ring() { _, _ = p.bell.Send(chime) }

// Answer takes a ring of the doorbell, which is to be followed by Receive. It fails once either end has hung up.
func (p *Pipe) Answer() error {
	var heard [1]byte
	_, err := p.bell.Read(heard[:])
	if p.overflowed.Load() {
		return ErrBacklog
	}
	if p.Backlog() > 0 {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.flush()
		p.commit()
	}
	if err != nil {
		return io.EOF
	}
	return nil
}

// ErrMalformed means that the other end has written what no correct process writes.
var ErrMalformed = errors.New("a malformed message")

// Receive handles the messages that are ready, but no more than a ring's worth, and reports whether there were any.
func (p *Pipe) Receive(handle func(Message) error) (got bool, err error) {
	for end := p.in.Position() + ring.MaxSize; err == nil && p.in.Position() < end; got = true {
		size, ok := p.in.Peek()
		if !ok {
			break
		}
		if size != ring.Skip {
			record := p.in.Record(size)
			if len(record) < headerLen {
				return true, ErrMalformed
			}
			header := binary.LittleEndian.Uint64(record)
			payloadLen := int(uint32(header) >> 8)
			if recordLen(payloadLen) != size {
				return true, ErrMalformed
			}
			err = handle(Message{Kind(header), uint32(header >> 32), record[size-payloadLen:]})
		}
		if _, wake := p.in.Take(nil, size); wake {
			p.ring()
		}
	}
	if p.in.Answer() {
		p.ring()
	}
	return got, err
}

// Sleep asks for the doorbell at the next message. It reports false if one is already there.
func (p *Pipe) Sleep() bool { return p.in.Sleep() }
