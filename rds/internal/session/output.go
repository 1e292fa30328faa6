package session

import (
	"errors"

	"github.com/weft-rdma/weft/internal/fifo"
	"github.com/weft-rdma/weft/internal/records"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
)

const (
	// One Output stops growing at these, so that flows take turns and control
	// frames do not wait behind much.
	batchBytes    = 1 << 20
	batchSegments = 256

	// maxVector is within what one system call takes.
	maxVector = 768

	// maxControl is room for a frame about each of a peer's flows, several times over.
	maxControl = 8 << 20
)

var errNotReading = errors.New("the peer keeps asking and does not read the answers")

// A Segment is bytes for the connection.
type Segment struct {
	Data  []byte
	chunk *records.Chunk // held until Data is written, whatever becomes of its flow
}

// output is what has yet to be written to the connection.
type output struct {
	// In the order in which they are written.
	segments fifo.Queue[Segment] // committed to the stream
	queued   fifo.Queue[Segment] // answers and guests' frames, and the control frames that came before them
	control  records.Queue       // headers and frames that belong to no record

	queuedControl int // bytes
	queuedAnswers int // the memory that they hold
	urgent        bool

	committed, written uint64 // bytes of this connection
	batchFrom          uint64 // where the flows' share of the current batch begins
	batchAfter         int    // and after how many segments
}

func (o *output) pending() bool { return o.segments.Len()+o.queued.Len()+o.control.Len().Records > 0 }

func (o *output) hasRoom() bool {
	return o.committed-o.batchFrom < batchBytes && o.segments.Len()-o.batchAfter < batchSegments
}

// queue adds whole frames that lie in a chunk.
func (o *output) queue(frames []byte, chunk *records.Chunk) {
	for o.control.Len().Records > 0 {
		run := o.control.Front()
		o.queued.Push(Segment{run.Data(), run.Chunk.Hold()})
		o.queuedControl += len(run.Data())
		o.control.Drop(run.Span())
	}
	o.queued.Push(Segment{frames, chunk.Hold()})
	o.urgent = true
}

func (o *output) commit(data []byte, chunk *records.Chunk) {
	if len(data) > 0 {
		o.segments.Push(Segment{data, chunk.Hold()})
		o.committed += uint64(len(data))
	}
}

func (o *output) commitControl() {
	for o.queued.Len() > 0 {
		segment := o.queued.Pop()
		o.segments.Push(segment)
		o.committed += uint64(len(segment.Data))
	}
	o.queuedControl, o.queuedAnswers = 0, 0
	for o.control.Len().Records > 0 {
		run := o.control.Front()
		o.commit(run.Data(), run.Chunk)
		o.control.Drop(run.Span())
	}
}

// startBatch commits all else first, and gives the flows their share however much that was.
func (o *output) startBatch() {
	o.commitControl()
	o.batchFrom, o.batchAfter = o.committed, o.segments.Len()
}

func (o *output) reset() {
	o.commitControl()
	for o.segments.Len() > 0 {
		o.segments.Pop().chunk.Release()
	}
	*o = output{}
}

func (s *Session) control(size int) []byte {
	s.out.urgent = true
	return s.out.control.Append(size)
}

func (s *Session) sendFrame(f wire.Frame)   { f.Put(s.control(wire.FrameLen)) }
func (s *Session) sendHeader(h wire.Header) { h.Put(s.control(wire.HeaderLen)) }

func (s *Session) sendCongestionMap() {
	message := s.control(wire.HeaderLen + wire.CongestionMapLen)
	clear(message)
	wire.Header{Len: wire.CongestionMapLen, Flags: wire.FlagCongestionMap}.Put(message)
	s.host.MarkCongested((*wire.CongestionMap)(message[wire.HeaderLen:]))
}

// Urgent reports whether there is output that no call of Enqueue accounts for.
func (s *Session) Urgent() bool { return s.out.urgent }

// HasOutput reports whether Output is worth calling.
func (s *Session) HasOutput() bool {
	return s.out.urgent || s.out.pending() || s.ready.Len() > 0 || s.linuxHasOutput()
}

// Output returns what to write next, which may be nothing. The slice is valid
// until the next call of Output or Wrote; the owner may write it unlocked.
func (s *Session) Output() []Segment {
	if s.out.segments.Len() == 0 {
		switch s.speaking {
		case Weft:
			s.fillWeft()
		case Linux:
			s.fillLinux()
		}
		s.out.commitControl()
		s.out.urgent = false
		s.creditGuests()
	}
	return s.out.segments.All()[:min(s.out.segments.Len(), maxVector)]
}

// Wrote records that the connection took the first n bytes of Output.
func (s *Session) Wrote(n int) {
	s.out.written += uint64(n)
	for n > 0 {
		first := &s.out.segments.All()[0]
		if n < len(first.Data) {
			first.Data = first.Data[n:]
			return
		}
		n -= len(first.Data)
		s.out.segments.Pop().chunk.Release()
	}
}

// takeTurns lets each ready flow transmit in turn, until the batch is full.
func (s *Session) takeTurns(transmit func(*Session, *Sender)) {
	for s.ready.Len() > 0 && s.out.hasRoom() {
		sender := s.ready.Pop()
		sender.isReady = false
		if sender.canTransmit() {
			transmit(s, sender)
			s.markReady(sender)
		}
	}
}

// HasControlOutput reports whether frames other than records may be waiting.
func (s *Session) HasControlOutput() bool { return s.out.pending() }

// Hasten makes whatever output there is Urgent.
func (s *Session) Hasten() { s.out.urgent = s.HasOutput() }
