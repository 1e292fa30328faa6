package flow

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"sort"

	"github.com/weft-rdma/weft/internal/fifo"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/rdma"
)

// A receiver sends a step's answer before the acknowledgement that covers it. So a
// step that is acknowledged is over, and has succeeded unless it was denied.

// NoLimit is the [Flow.Limit] of a flow that holds nothing back.
const NoLimit = math.MaxUint64

// AnswerCost is what any step counts against a window, beside the bytes that it reads.
const AnswerCost = 128

var errUnanswered = errors.New("the peer acknowledged a Read or an atomic without answering it")

// A Pace is how a transport wants transfers cut up.
type Pace struct {
	WritePiece, ReadPiece int
	Window                int // of answers that may be outstanding
}

// A step is a record that is no datagram, until it is acknowledged.
type step struct {
	number    uint64
	op        wire.Op
	into      []byte // for its result; nil if nobody wants that
	resultLen int
	answered  bool
	denial    wire.Denial
	old       [8]byte

	first, last, fence bool
	notify             Notify
	token              uint64
}

func (s *step) isTransfer() bool { return s.op < wire.OpDone }

func (s *step) cost() int {
	if !s.isTransfer() {
		return 0
	}
	return AnswerCost + s.resultLen
}

// transfers is the RDMA state of a flow.
type transfers struct {
	Limit     uint64 // records from this one on must wait for answers to earlier ones
	Unsettled int    // steps of transfers that are not acknowledged
	Pace      Pace

	steps        fifo.Queue[step]
	released     int    // of those, how many are before Limit
	asked        int    // and what they cost
	fence        uint64 // nothing more goes until so many records are acknowledged
	awaited      uint64 // somebody may be waiting for so many to be
	refusal      error  // of the transfer whose steps are being settled
	transferring bool   // a transfer is part-way in
}

// Steps counts those that are not acknowledged.
func (f *Flow) Steps() int { return f.steps.Len() }

// InHaste reports whether the receiver should act even if its program is not reading.
func (f *Flow) InHaste() bool { return f.Acked < f.awaited || f.Limit != NoLimit }

// track notes that the next record is a step.
func (f *Flow) track(op wire.Op) *step {
	f.steps.Push(step{number: f.Accepted, op: op})
	return &f.steps.All()[f.steps.Len()-1]
}

// release moves Limit as far as the fence and the window allow.
func (f *Flow) release() {
	for ; f.fence <= f.Acked; f.released++ {
		if f.released == f.steps.Len() {
			f.Limit = NoLimit
			return
		}
		s := &f.steps.All()[f.released]
		if f.asked+s.cost() > f.Pace.Window {
			f.Limit = s.number
			return
		}
		if f.asked += s.cost(); s.fence {
			f.fence = s.number + 1
		}
	}
	f.Limit = f.fence
}

// stepAt returns nil for a record that is acknowledged, and so may be answered again.
func (f *Flow) stepAt(seq uint32) (*step, error) {
	ahead := int32(seq - uint32(f.Acked))
	if ahead < 0 || f.ended {
		return nil, nil
	}
	number, steps := f.Acked+uint64(ahead), f.steps.All()
	i := sort.Search(f.released, func(i int) bool { return steps[i].number >= number })
	if i == f.released || steps[i].number != number || !steps[i].isTransfer() {
		return nil, fmt.Errorf("the peer answered record %d, which asked nothing", seq)
	}
	return &steps[i], nil
}

// Answer takes a Denied frame, or the part of a Result's payload that starts at an offset.
func (f *Flow) Answer(frame *wire.Frame, at int, part []byte) error {
	s, err := f.stepAt(frame.Seq)
	switch {
	case s == nil:
		return err
	case frame.Kind == wire.Denied:
		f.awaited = f.Accepted // it is reported only once its transfer is over
		s.denial, err = wire.ParseDenial(frame.Arg)
		return err
	case frame.Arg != s.resultLen:
		return fmt.Errorf("the peer answered with %d bytes instead of %d", frame.Arg, s.resultLen)
	case s.op.IsAtomic():
		copy(s.old[at:], part)
	case s.into != nil:
		copy(s.into[at:], part)
	}
	s.answered = s.answered || at+len(part) == s.resultLen
	return nil
}

// Settle completes the transfers that Acked has passed. A transport calls it whenever that moves.
func (f *Flow) Settle() {
	if f.steps.Len() > 0 {
		f.settle()
	}
}

func (f *Flow) settle() {
	for f.steps.Len() > 0 && f.steps.All()[0].number < f.Acked {
		if s := &f.steps.All()[0]; s.isTransfer() {
			f.asked -= s.cost()
			f.Unsettled--
			f.conclude(s)
		}
		f.steps.Pop()
		f.released--
	}
	f.release()
}

func (f *Flow) conclude(s *step) {
	if s.first {
		f.refusal = nil
	}
	switch {
	case f.refusal != nil:
	case s.denial != wire.Allowed:
		f.refusal = rdma.Cause(s.denial)
	case s.resultLen > 0 && !s.answered:
		f.refusal = errUnanswered
	}
	if !s.last || f.refusal == nil && s.notify != NotifyAll && !s.op.IsAtomic() {
		return
	}
	outcome := Outcome{Token: s.token, Notify: s.notify, Refused: f.refusal}
	if s.op.IsAtomic() && f.refusal == nil {
		outcome.Old = binary.BigEndian.Uint64(s.old[:])
		storeOld(s.into, outcome.Old)
	}
	f.Owner.Completed(f, outcome)
}

// dropSteps fails the transfers of a flow that ends, and takes the steps out of r's counts.
func (f *Flow) dropSteps(r *Report) {
	for f.steps.Len() > 0 {
		s := f.steps.Pop()
		if s.number < f.Sent {
			r.InDoubt--
		} else {
			r.NotDelivered--
		}
		if s.last {
			f.Owner.Completed(f, Outcome{Token: s.token, Notify: s.notify, Lost: r.Cause})
		}
	}
	f.released, f.asked, f.Unsettled = 0, 0, 0
}
