package session

import (
	"github.com/weft-rdma/weft/internal/records"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/rdma"
)

// A receiver carries out each step once, and keeps its answer until the sender has it.
// So a reconnect repeats no atomic, and a Read returns what was there before its ACK.

// A step waits with its sender while its flow keeps more answers than this, or keeps any and its
// peer's flows together keep more than the second. No sender that obeys its window meets the first.
const (
	maxKeptPerFlow = 8 << 20
	maxKeptPerPeer = 64 << 20

	// It also waits while that much is queued for a peer that does not read, whatever the peer
	// says that it has. A run of answers holds a chunk, and so does the Ack that follows it.
	queuedRunCost = 2 << 10
)

// A stepper is the RDMA state of a receiver.
type stepper struct {
	rdma.Responder
	receiver *receiver
	answers  records.Queue // finished frames
	epoch    uint64        // of the connection that the queue's mark is about
}

func (r *receiver) isAffected() bool { return r.steps != nil && r.steps.Affects }

func (r *receiver) keepsAnswers() bool { return r.steps != nil && r.steps.answers.Len().Records > 0 }

// Answer implements [rdma.Answers].
func (st *stepper) Answer(kind wire.Kind, arg int) ([]byte, bool) {
	frame := st.receiver.frame(kind)
	frame.Arg = arg
	record := st.answers.Append(frame.Len())
	frame.Put(record)
	return record[wire.FrameLen:], true
}

func (s *Session) beginStep(r *receiver, size int) error {
	if r.steps == nil {
		r.steps = &stepper{Responder: rdma.Responder{Table: r.inbox.Regions, Peer: r.from}, receiver: r}
	}
	kept := r.steps.answers.Len().Bytes
	if kept > maxKeptPerFlow || kept > 0 && s.weft.keptBytes > maxKeptPerPeer || s.out.queuedAnswers > maxKeptPerPeer {
		r.deferred = true
		s.oweAck(r, 0)
		return nil
	}
	s.in.consume, s.in.finish = (*Session).consumeStep, (*Session).finishStep
	return r.steps.Begin(size)
}

func (s *Session) consumeStep(part []byte) error {
	if r := s.weft.current; r != nil {
		return r.steps.Fill(part)
	}
	return nil // the socket closed meanwhile
}

func (s *Session) finishStep() error {
	r := s.weft.current
	if r == nil {
		return nil
	}
	before := r.steps.answers.Len().Bytes
	prompt, err := r.steps.Finish(r.steps)
	s.weft.keptBytes += r.steps.answers.Len().Bytes - before
	r.placed++
	s.Received++
	s.oweAck(r, wire.FrameLen+s.in.size)
	s.out.urgent = s.out.urgent || prompt
	return err
}

// sendAnswers must come before any frame that acknowledges r's records. It reports whether r keeps any.
func (s *Session) sendAnswers(r *receiver) bool {
	st := r.steps
	if st == nil {
		return false
	}
	if st.epoch != s.weft.epoch {
		st.epoch = s.weft.epoch
		st.answers.Rewind()
	}
	for st.answers.HasUnsent() {
		run := st.answers.Unsent()
		s.out.queue(run.Data(), run.Chunk)
		s.out.queuedAnswers += len(run.Data()) + queuedRunCost
		st.answers.MarkSent(run.Span())
	}
	return r.keepsAnswers()
}

// freeAnswers forgets those to the records before seq.
func (s *Session) freeAnswers(r *receiver, seq uint32) {
	for st := r.steps; r.keepsAnswers(); {
		frame, _ := wire.ParseFrame(st.answers.Front().Data()) // it is our own
		if int32(frame.Seq-seq) >= 0 {
			return
		}
		st.answers.Drop(records.Span{Records: 1, Bytes: frame.Len()})
		s.weft.keptBytes -= frame.Len()
	}
}
