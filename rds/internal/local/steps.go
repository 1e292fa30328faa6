package local

import (
	"encoding/binary"
	"fmt"

	"github.com/weft-rdma/weft/internal/ring"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
)

// This file carries RDMA through the rings: first the sender's side, then the receiver's.

// A sender looks at the receiver's count only once it has so many steps to forget, since that costs a cache miss.
const settleEvery = 64

func (s *sender) CarriesRDMA() error { return nil }

func (s *sender) Admits() flow.Verdict {
	if s.Reachable && s.Steps() >= settleEvery && s.Steps()%settleEvery == 0 && s.readAcks() {
		s.Changed()
	}
	if s.isClear() {
		return flow.Accepted
	}
	return s.catchUp()
}

func (s *sender) PutRecords(r *flow.Records) {
	if r.Step.Op != 0 {
		s.putStep(r)
	}
	switch {
	case !r.HasDatagram:
	case !s.isClear():
		s.Accepted++
		s.keep(r.Datagram, 0)
	case s.ring.PutSmall(r.Datagram):
		s.Accepted, s.Sent = s.Accepted+1, s.Sent+1
	default:
		s.putPieces(r.Datagram)
	}
	if s.Reachable {
		s.commit()
		s.hasten()
	}
}

func (s *sender) putStep(r *flow.Records) {
	var header [wire.StepLen]byte
	r.Step.Put(header[:])
	size, written, done := wire.StepLen+len(r.Payload), 0, false
	if s.isClear() {
		if s.ring.WorthRestarting(size) && s.ring.Consumed() == s.Sent {
			s.ring.Restart()
		}
		if written, done = s.beginStep(header[:], r.Payload, true); !done && written >= wire.StepLen {
			written, done = s.write(r.Payload, written-wire.StepLen, true)
			written += wire.StepLen
		}
		s.begun = written
	}
	if s.Accepted++; done {
		s.Sent, s.begun = s.Sent+1, 0
		return
	}
	record := s.Queue.Append(backlogHeader + size)
	binary.LittleEndian.PutUint32(record, uint32(size|ring.Marked))
	copy(record[backlogHeader+copy(record[backlogHeader:], header[:]):], r.Payload)
	if s.pumpAfterWrap(written); s.Queue.Len().Records > 0 {
		s.ask(ring.WantSpace)
	}
}

// pumpAfterWrap goes on with a step whose very header was cut by the end of the ring.
func (s *sender) pumpAfterWrap(written int) {
	if 0 < written && written < wire.StepLen {
		s.pump(true)
	}
}

// beginStep is write for the first piece of a step. It fails if nothing was written and it is not done.
func (s *sender) beginStep(head, body []byte, patient bool) (written int, done bool) {
	size := len(head) + len(body)
	for {
		if n, ok := s.ring.PutMarked(head, body); ok {
			return n, n == size
		}
		if s.commit(); !patient || !s.waiter.Wait(func() bool { return s.ring.HasRoom(size) }) {
			return 0, false
		}
	}
}

// hasten has the receiver's process carry out transfers even if its program is not reading.
func (s *sender) hasten() {
	if s.InHaste() {
		s.ask(ring.WantDrain)
	}
}

func (s *sender) readAnswers() error {
	// The receiver cannot honestly have written more than a lap.
	for end := s.answers.Position() + ring.MaxSize; s.answers.Position() <= end; {
		size, ok := s.answers.Peek()
		if !ok {
			break
		}
		if size != ring.Skip {
			record := s.answers.Record(size)
			frame, err := wire.ParseFrame(record)
			if err != nil || frame.Kind != wire.Result && frame.Kind != wire.Denied || frame.Len() != size {
				return fmt.Errorf("%w: an answer claims %d bytes", ring.ErrCorrupt, size)
			}
			if err := s.Answer(&frame, 0, record[wire.FrameLen:]); err != nil {
				return err
			}
		}
		s.answers.Take(nil, size)
	}
	return nil
}

// An answerWriter puts the answer to one step into the second ring.
type answerWriter struct {
	ring     ring.Writer
	seq      uint32
	reserved bool
	denied   bool
}

// Answer implements [rdma.Answers].
func (a *answerWriter) Answer(kind wire.Kind, arg int) ([]byte, bool) {
	frame := wire.Frame{Kind: kind, Arg: arg, Seq: a.seq}
	if frame.Len() > ring.MaxRecord {
		return nil, false
	}
	record, ok := a.ring.Reserve(frame.Len())
	if a.reserved = ok; !ok {
		return nil, false
	}
	frame.Put(record)
	a.denied = kind == wire.Denied
	return record[wire.FrameLen:], true
}

// step takes the next piece of a step. The piece leaves the ring, which acknowledges
// the step, only once it has been carried out and answered.
func (l *link) step(remaining int) {
	var err error
	if !l.inStep {
		remaining &^= ring.Marked
		err = l.responder.Begin(remaining)
	}
	if err != nil || l.partial.Exists() || remaining != l.responder.Left() || remaining > ring.MaxRecord {
		l.corrupt(remaining)
		return
	}
	err = l.responder.Fill(l.ring.Piece(remaining))
	if l.inStep = l.responder.Left() > 0; err == nil && !l.inStep {
		l.answers.seq, l.answers.reserved = uint32(l.ring.Consumed()), false
		if _, err = l.responder.Finish(&l.answers); l.answers.reserved {
			l.answers.ring.Publish()
		}
	}
	if err != nil {
		l.drop(err)
		return
	}
	l.misses = 0
	l.take(nil, remaining)
	if l.answers.denied {
		l.answers.denied = false
		l.wakeSender() // which may not have asked to be
	}
}
