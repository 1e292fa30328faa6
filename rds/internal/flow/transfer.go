package flow

import (
	"encoding/binary"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/noescape"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/rdma"
)

var (
	directTransfers  = inspect.RDSCounters.New("rdma_transfers_direct")
	steppedTransfers = inspect.RDSCounters.New("rdma_transfers_queued")
)

// Notify says which outcomes of a transfer its socket's program wants as completions.
type Notify uint8

// The choices.
const (
	NotifyNone Notify = iota
	NotifyFailures
	NotifyAll
)

// A Transfer is one RDMA operation, and how much of it has been put into a flow.
type Transfer struct {
	Op       wire.Op
	Cookie   wire.Cookie
	Offset   uint64
	Local    [][]byte // for an atomic, none or the 8 bytes that get the old value
	Len      int      // of the remote memory
	Operands wire.Operands

	Ack                       []byte
	Silent, Fence, Invalidate bool
	Notify                    Notify
	Token                     uint64

	done            int
	segment, within int
}

// Spends reports whether the transfer uses up its cookie.
func (t *Transfer) Spends() bool { return t.Invalidate || rdma.IsUseOnce(t.Cookie) }

// IsPosted reports whether nobody can be waiting for the transfer but a reader of its ACK.
func (t *Transfer) IsPosted() bool { return t.Op == wire.OpWrite && !t.Silent && t.Notify != NotifyAll }

// nextPiece returns the next local bytes, which lie in one segment.
func (t *Transfer) nextPiece(most int) []byte {
	for ; t.segment < len(t.Local); t.segment, t.within = t.segment+1, 0 {
		if rest := t.Local[t.segment][t.within:]; len(rest) > 0 {
			t.within += min(len(rest), most)
			return rest[:min(len(rest), most)]
		}
	}
	return nil
}

// An Outcome is how a transfer ended.
type Outcome struct {
	Token   uint64
	Notify  Notify
	Old     uint64
	Refused error // by the region's owner
	Lost    error // why its flow ended first
}

// Records are what one call of [Transport.PutRecords] adds: a step, a datagram, or both.
type Records struct {
	Step        wire.StepHeader // none if its Op is 0
	Payload     []byte
	Datagram    []byte
	HasDatagram bool
}

// Ends reports whether the records finish what their caller has to put.
func (r *Records) Ends() bool { return r.HasDatagram || r.Step.Flags&wire.StepLast != 0 }

// AdmitTransfer is [Transport.Admits] for the start of a transfer. Its receiver
// follows one transfer at a time, so the steps of two must not mix.
func (f *Flow) AdmitTransfer() Verdict {
	verdict := f.Transport.Admits()
	if verdict == Accepted && f.transferring {
		return Full
	}
	return verdict
}

// PutCookie adds a datagram with a cookie to a flow that admits it.
func (f *Flow) PutCookie(cookie wire.Cookie, datagram []byte) {
	var r Records
	r.Step.Op, r.Step.Cookie, r.Datagram, r.HasDatagram = wire.OpCookie, cookie, datagram, true
	f.track(wire.OpCookie)
	f.put(&r)
}

func (f *Flow) put(r *Records) {
	f.release()
	f.Transport.PutRecords(noescape.Pointer(r))
}

// PutDirectly makes a whole transfer without the receiver's help, if the transport can.
func (f *Flow) PutDirectly(t *Transfer) bool {
	old, ok := f.Transport.Copy(noescape.Pointer(t))
	if !ok {
		return false
	}
	directTransfers.Add(1)
	if t.Op.IsAtomic() {
		storeOld(t.nextPiece(8), old)
	}
	var r Records
	if r.Datagram, r.HasDatagram = t.Ack, !t.Silent; t.Spends() {
		r.Step.Op, r.Step.Cookie = wire.OpDone, t.Cookie
		f.track(wire.OpDone)
	}
	f.put(&r)
	if t.Notify == NotifyAll {
		f.Owner.Completed(f, Outcome{Token: t.Token, Notify: t.Notify, Old: old})
	}
	return true
}

func storeOld(local []byte, old uint64) {
	if local != nil {
		binary.NativeEndian.PutUint64(local, old)
	}
}

// PutStep adds a transfer's next step, with the ACK if it is the last, and reports whether
// it was. It may release the lock. A transfer that is left unfinished needs [Flow.Abort].
func (f *Flow) PutStep(t *Transfer) (last bool) {
	var r Records
	var operands [wire.OperandsLen]byte
	h, s := &r.Step, f.track(t.Op)
	h.Op, h.Cookie, h.Rest = t.Op, t.Cookie, uint32(t.Len-t.done)
	h.Offset = min(t.Offset, rdma.MaxRegion+1) + uint64(t.done)
	switch t.Op {
	case wire.OpWrite:
		r.Payload = t.nextPiece(f.Pace.WritePiece)
		h.Len = uint32(len(r.Payload))
	case wire.OpRead:
		s.into = t.nextPiece(f.Pace.ReadPiece)
		h.Len, s.resultLen = uint32(len(s.into)), len(s.into)
	default:
		t.Operands.Put(&operands)
		r.Payload, h.Len, s.into, s.resultLen = operands[:], 8, t.nextPiece(8), 8
	}
	if t.done == 0 { // only a transfer's sole step can be empty
		s.first, h.Flags = true, wire.StepFirst
		steppedTransfers.Add(1)
	}
	t.done += int(h.Len)
	if last = t.done == t.Len; last {
		s.last, s.token, s.notify, s.fence = true, t.Token, t.Notify, t.Fence && t.Op != wire.OpWrite
		h.Flags |= t.lastFlags()
		r.Datagram, r.HasDatagram = t.Ack, !t.Silent
	}
	if f.Unsettled++; !t.IsPosted() {
		f.awaited = s.number + 1
	}
	// Before the put, during which the receiver may take all of it and close.
	if f.transferring = true; last {
		f.endTransfer()
	}
	f.put(&r)
	return last
}

func (t *Transfer) lastFlags() uint8 {
	flags := uint8(wire.StepLast)
	if !t.Silent {
		flags |= wire.StepGuardsAck
	}
	if t.Invalidate {
		flags |= wire.StepInvalidate
	}
	if t.Notify == NotifyAll {
		flags |= wire.StepPrompt
	}
	return flags
}

func (f *Flow) endTransfer() {
	f.transferring = false
	f.wakeWaiters()
}

// Abort gives up on a transfer part-way, and lets go of its memory.
func (f *Flow) Abort() {
	for i := f.steps.Len() - 1; i >= 0; i-- {
		s := &f.steps.All()[i]
		if s.into = nil; s.first {
			break
		}
	}
	f.endTransfer()
}
