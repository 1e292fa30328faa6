package rds

import (
	"cmp"
	"math"
	"net/netip"
	"syscall"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
)

// MaxSegments is how many local buffers one transfer may have.
const MaxSegments = 1024

// An Op is what a [Transfer] does to a peer's region.
type Op uint8

// The atomics work on a 64-bit word in its owner's byte order, whose address must be a multiple of 8.
const (
	OpWrite Op = iota + 1
	OpRead
	OpFetchAdd
	OpCompareSwap
	OpMaskedFetchAdd
	OpMaskedCompareSwap
)

// Notify says which outcomes of a transfer become a [Completion].
type Notify = flow.Notify

// A failure is never lost: without a completion, the next [Conn.Flush] or
// [Conn.Close] returns it as a [TransferError]. So does Close for a refusal whose completion is unread.
const (
	NotifyNone     = flow.NotifyNone
	NotifyFailures = flow.NotifyFailures
	NotifyAll      = flow.NotifyAll
)

// A Transfer is one RDMA operation on the region that a peer's cookie names.
type Transfer struct {
	Op     Op
	Cookie Cookie
	Offset uint64 // into the region

	// Local is this process's memory, in up to [MaxSegments] buffers that stand for
	// consecutive bytes of the region. It need not be registered. A Write's is free
	// again when [Conn.RDMA] returns, and a Read's is in use until the transfer completes.
	// An atomic may have 8 bytes, which then get the word's old value.
	Local [][]byte

	// Add is a fetch-add's. The masked form drops the carry out of each bit of
	// NoCarry, and so adds to several fields at once.
	Add, NoCarry uint64

	// A compare-swap stores Swap if the word equals Compare. The masked form compares
	// only the bits of CompareMask, and stores only those of SwapMask.
	Compare, Swap, CompareMask, SwapMask uint64

	// Fence holds back the ACK, and all that is written to the same destination after it,
	// until the result of a Read or an atomic is here. Without it the ACK still means
	// that the owner's memory has been read, so the owner may reuse that.
	Fence bool

	// Silent sends no ACK.
	Silent bool

	// Invalidate releases the cookie if the transfer succeeds, as [UseOnce] would.
	Invalidate bool

	// DontWait fails where [Conn.TryWrite] would, and limits the transfer to [MaxDatagram] bytes.
	DontWait bool

	Notify Notify
	Token  uint64 // for the completion to return
}

// RDMA queues a transfer on a region of dst, and then the datagram ack. That arrives
// only if the transfer has succeeded, and after it. Transfers and datagrams to one
// destination take effect in order, once each, whatever becomes of the connection.
//
// RDMA waits as a write does, and returns before the outcome is known; see
// [Transfer.Notify]. If it returns an error, no ACK is sent and no completion comes,
// but the start of a long Write may have been made. Linux has no RDMA over TCP, so toward
// it this call fails with EOPNOTSUPP, or the flow does if there is no connection yet.
func (c *Conn) RDMA(t *Transfer, ack []byte, dst netip.AddrPort) error {
	dst = unmap(dst)
	var progress flow.Transfer
	err := t.prepare(&progress, ack)
	if err == nil && t.Notify == NotifyAll {
		err = c.flows.completions.promise()
	}
	if err != nil {
		return c.opError("rdma", dst, err)
	}
	err = c.send("rdma", len(ack), dst, func(f *flow.Flow) (bool, error) { return c.transfer(f, &progress, !t.DontWait) })
	if err != nil && t.Notify == NotifyAll {
		c.flows.completions.retract()
	}
	return err
}

// transfer puts all of t into a flow. Once it has begun, it never goes on to another.
func (c *Conn) transfer(f *flow.Flow, t *flow.Transfer, wait bool) (ended bool, err error) {
	if ended, err = c.awaitRoom(f, wait, f.AdmitTransfer); ended || err != nil {
		return ended, err
	}
	if err := f.Transport.CarriesRDMA(); err != nil || f.PutDirectly(t) {
		return false, err
	}
	for !f.PutStep(t) {
		if err = c.writeGate.err(); err == nil && wait {
			_, err = c.awaitRoom(f, true, f.Transport.Admits)
		}
		if err == nil && f.HasEnded() {
			err = cmp.Or(c.flows.witness(f.Report()), errCanceled)
		}
		if err != nil {
			f.Abort()
			return false, err
		}
	}
	return false, nil
}

// prepare checks t, and fills in p.
func (t *Transfer) prepare(p *flow.Transfer, ack []byte) error {
	if t == nil {
		return invalid("the transfer is nil")
	}
	p.Cookie, p.Offset, p.Local, p.Ack = t.Cookie, t.Offset, t.Local, ack
	p.Silent, p.Fence, p.Invalidate, p.Notify, p.Token = t.Silent, t.Fence, t.Invalidate, t.Notify, t.Token
	switch {
	case len(t.Local) > MaxSegments:
		return invalid("the transfer has %d local segments; the limit is %d", len(t.Local), MaxSegments)
	case t.Silent && len(ack) > 0:
		return invalid("a silent transfer has no ACK to carry %d bytes", len(ack))
	case t.Notify > NotifyAll:
		return invalid("Notify is %d; use NotifyNone, NotifyFailures or NotifyAll", t.Notify)
	}
	for _, segment := range t.Local {
		p.Len += len(segment)
	}
	if t.Op != OpWrite && t.Op != OpRead {
		return t.prepareAtomic(p)
	}
	if p.Op = wire.OpWrite; t.Op == OpRead {
		p.Op = wire.OpRead
	}
	switch {
	case len(t.Local) == 0:
		return invalid("the transfer has no local segment")
	case p.Len > MaxRegion:
		return explain(syscall.EMSGSIZE, "a transfer of %d bytes exceeds the limit of 2 GiB; split it", p.Len)
	case p.Len > MaxDatagram && t.DontWait:
		return explain(syscall.EMSGSIZE, "a transfer of %d bytes exceeds the limit of %d for DontWait; split it", p.Len, MaxDatagram)
	}
	return nil
}

func (t *Transfer) prepareAtomic(p *flow.Transfer) error {
	switch t.Op {
	case OpFetchAdd:
		p.Op, p.Operands = wire.OpFetchAdd, wire.Operands{Value: t.Add}
	case OpMaskedFetchAdd:
		p.Op, p.Operands = wire.OpFetchAdd, wire.Operands{Value: t.Add, Mask: t.NoCarry}
	case OpCompareSwap:
		p.Op, p.Operands = wire.OpCompareSwap, wire.Operands{Value: t.Swap, Mask: math.MaxUint64, Compare: t.Compare, CompareMask: math.MaxUint64}
	case OpMaskedCompareSwap:
		p.Op, p.Operands = wire.OpCompareSwap, wire.Operands{Value: t.Swap, Mask: t.SwapMask, Compare: t.Compare, CompareMask: t.CompareMask}
	default:
		return invalid("Op is %d; use OpWrite, OpRead or an atomic", t.Op)
	}
	if t.Op == OpFetchAdd && t.NoCarry != 0 || t.Op == OpCompareSwap && t.CompareMask|t.SwapMask != 0 {
		return invalid("the transfer has a mask; use OpMaskedFetchAdd or OpMaskedCompareSwap")
	}
	if len(t.Local) > 1 || cmp.Or(p.Len, 8) != 8 {
		return invalid("an atomic's old value takes one local segment of 8 bytes, not %d bytes in %d", p.Len, len(t.Local))
	}
	p.Len = 8
	return nil
}
