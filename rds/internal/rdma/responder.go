package rdma

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/region"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
)

var (
	served  = inspect.RDSCounters.New("rdma_steps_served")
	refused = inspect.RDSCounters.New("rdma_transfers_refused")
)

var errNoRoom = errors.New("the peer asks for more than it has room for")

// Answers takes what a step sends back.
type Answers interface {
	// Answer starts a Result or Denied frame, and returns its payload to be filled.
	Answer(kind wire.Kind, arg int) (payload []byte, ok bool)
}

// A Responder carries out the steps of one flow, in order. A step takes effect in Finish,
// but for the bytes of a Write, so one that is cut short may be begun again.
type Responder struct {
	Table *Table
	Peer  netip.AddrPort

	// What earlier steps have said about the next datagram.
	Affects bool
	cookie  wire.Cookie
	drop    bool

	failed bool // the current transfer has

	step         wire.StepHeader
	size, filled int
	denial       wire.Denial
	start        [wire.StepLen + wire.OperandsLen]byte
}

// Next returns the cookie of the next datagram, and whether that is to be dropped.
func (r *Responder) Next() (cookie wire.Cookie, drop bool) { return r.cookie, r.drop }

// Passed says that the next datagram has been placed or dropped.
func (r *Responder) Passed() { r.Affects, r.cookie, r.drop = false, 0, false }

// Begin announces a step of size bytes.
func (r *Responder) Begin(size int) error {
	if r.size, r.filled, r.denial = size, 0, wire.Allowed; size < wire.StepLen {
		return wire.ErrTruncated
	}
	return nil
}

// Left returns how many of the step's bytes have yet to come.
func (r *Responder) Left() int { return r.size - r.filled }

// Fill takes the step's next bytes.
func (r *Responder) Fill(p []byte) error {
	if r.filled < wire.StepLen {
		n := copy(r.start[r.filled:wire.StepLen], p)
		if r.filled, p = r.filled+n, p[n:]; r.filled < wire.StepLen {
			return nil
		}
		if err := r.step.Parse(r.start[:], r.size); err != nil {
			return err
		}
	}
	switch {
	case len(p) == 0:
	case r.step.Op != wire.OpWrite:
		copy(r.start[r.filled:], p)
	case r.isLive():
		r.Table.mu.Lock()
		if _, mem := r.open(); mem != nil {
			region.Place(mem[r.filled-wire.StepLen:], p)
		}
		r.Table.mu.Unlock()
	}
	r.filled += len(p)
	return nil
}

func (r *Responder) isLive() bool {
	return r.denial == wire.Allowed && (!r.failed || r.step.Flags&wire.StepFirst != 0)
}

// Need returns the right that an op takes.
func Need(op wire.Op) region.Access {
	switch op {
	case wire.OpWrite:
		return provider.RemoteWrite
	case wire.OpRead:
		return provider.RemoteRead
	}
	return provider.RemoteAtomic
}

// Locate returns a place in a region as package region names it.
func Locate(cookie wire.Cookie, offset uint64) (key uint32, addr uint64) {
	return keyOf(cookie), baseOf(cookie) + min(offset, MaxRegion+1)
}

func (r *Responder) granted() *entry {
	if e := r.Table.find(r.step.Cookie); e != nil && !e.revoked && e.peer == r.Peer {
		return e
	}
	return nil
}

// open returns the step's region and its part of that, or sets the denial. It needs the table's lock.
func (r *Responder) open() (*entry, []byte) {
	e := r.granted()
	if e == nil {
		r.denial = wire.BadCookie
		return nil, nil
	}
	_, addr := Locate(r.step.Cookie, r.step.Offset)
	switch mem, denial := e.Open(e.Domain, Need(r.step.Op), addr, r.step.Rest); {
	case denial == region.Forbidden:
		r.denial = wire.Forbidden
	case denial != region.Allowed:
		r.denial = wire.OutOfRange
	case r.step.Op.IsAtomic() && !region.Aligned(mem):
		r.denial = wire.Misaligned
	default:
		return e, mem[:r.step.Len]
	}
	return nil, nil
}

// Finish completes a step that is filled, and reports whether its sender waits to hear of it.
func (r *Responder) Finish(answers Answers) (prompt bool, err error) {
	flags := r.step.Flags
	switch r.step.Op {
	case wire.OpCookie:
		r.Affects, r.cookie = true, r.step.Cookie
		return false, nil
	case wire.OpDone:
		r.Table.mu.Lock()
		defer r.Table.mu.Unlock()
		r.spend(r.granted())
		return false, nil
	}
	if flags&wire.StepFirst != 0 {
		r.failed = false
	}
	if r.isLive() {
		err = r.carryOut(answers)
	}
	if r.denial != wire.Allowed {
		r.failed = true
		refused.Add(1)
		if _, ok := answers.Answer(wire.Denied, int(r.denial)); !ok {
			err = errNoRoom
		}
	}
	if r.failed && flags&wire.StepGuardsAck != 0 {
		r.Affects, r.drop = true, true
	}
	return r.failed || r.step.Op != wire.OpWrite || flags&wire.StepPrompt != 0, err
}

func (r *Responder) carryOut(answers Answers) error {
	r.Table.mu.Lock()
	defer r.Table.mu.Unlock()
	e, mem := r.open()
	if e == nil {
		return nil
	}
	served.Add(1)
	if r.step.Op != wire.OpWrite {
		result, ok := answers.Answer(wire.Result, len(mem))
		switch {
		case !ok:
			return errNoRoom
		case r.step.Op == wire.OpRead:
			region.Copy(result, mem)
		default:
			operands := wire.ParseOperands((*[wire.OperandsLen]byte)(r.start[wire.StepLen:]))
			binary.BigEndian.PutUint64(result, Apply(r.step.Op, mem, operands))
		}
	}
	if flags := r.step.Flags; flags&wire.StepLast != 0 && (flags&wire.StepInvalidate != 0 || IsUseOnce(r.step.Cookie)) {
		r.spend(e)
	}
	return nil
}

// spend does not wait, since only a peer that breaks the rules can still be copying.
// Its region then stays revoked, for Release or Close to finish.
func (r *Responder) spend(e *entry) {
	if e != nil {
		_ = r.Table.release(e, 0)
	}
}

// Apply does an atomic on the aligned word in mem, and returns its old value.
func Apply(op wire.Op, mem []byte, o wire.Operands) uint64 {
	if op == wire.OpFetchAdd {
		return region.MaskedFetchAdd(mem, o.Value, o.Mask)
	}
	return region.MaskedCompareSwap(mem, o.Compare, o.CompareMask, o.Value, o.Mask)
}
