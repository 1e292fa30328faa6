package perf

import (
	"errors"
	"math/rand/v2"
	"slices"

	"github.com/weft-rdma/weft/internal/wire/stress"
	"github.com/weft-rdma/weft/rds"
)

// With RDMA a request takes these steps:
//
//	requester  sendWithCookie     registers a buffer, and sends its cookie
//	responder  acceptRDMA         notes the request
//	           sendAfterTransfer  Reads or Writes the buffer, and sends the ack
//	           complete           checks what a Read has brought
//	requester  acceptRDMA         checks what a Write has brought, and releases the cookie
//
// Without a fence, a Read goes from startUnfencedReads to complete, and only then to its ack.

// An rdmaTask is what the lanes of a task share. The task's lock guards it.
type rdmaTask struct {
	stress.RDMAOptions
	verify   bool
	memory   []byte   // from rds.Alloc; it holds every lane's buffers
	segments [][]byte // of the transfer that is being started
	polled   [maxBatch]rds.Completion
	stalled  chan struct{} // an ack waits for a completion
	meter    *keyOMeter
	totals   RDMATotals
}

func (t *task) enableRDMA(o stress.Options) error {
	perLane := 2 * int(o.Depth) * int(bufferStride(o.RDMA))
	memory, err := rds.Alloc(len(t.lanes) * perLane)
	if err != nil {
		return err
	}
	t.rdma = &rdmaTask{RDMAOptions: o.RDMA, verify: o.Verify, memory: memory, stalled: make(chan struct{}, 1)}
	if o.RDMA.KeyOMeter {
		t.rdma.meter = newKeyOMeter(meteredCookies / int(o.Tasks))
	}
	for i := range t.lanes {
		t.lanes[i].rdma = newRDMALane(o.RDMA, i, memory[i*perLane:][:perLane])
	}
	return nil
}

func (t *task) sendWithCookie(l *lane, slot int, datagram []byte) (err error) {
	r, ours := t.rdma, &l.rdma.ours[slot]
	cookie := rds.Cookie(ours.request.Cookie)
	isNew := cookie == 0
	var flags rds.RegionFlags
	if r.UseOnce {
		flags = rds.UseOnce
	}
	if r.GetMR && isNew {
		if cookie, err = t.conn.Register(ours.buf, flags); err != nil {
			return err
		}
	}
	// With a new seed each time, what an earlier transfer left in a buffer cannot pass for this one's.
	ours.request = l.rdma.request(l.rdma.requestsSent, rand.Uint64(), cookie)
	ours.request.Stamp(datagram)
	if r.verify && ours.request.Op == stress.RDMARead {
		stress.Fill(ours.buf, ours.request.Seed)
	}
	if r.GetMR {
		_, err = t.conn.WriteCookie(datagram, l.dst, cookie)
	} else {
		cookie, err = t.conn.WriteRegion(datagram, l.dst, ours.buf, flags)
	}
	if err != nil {
		return err
	}
	ours.request.Cookie = uint64(cookie)
	l.rdma.requestsSent++
	if isNew {
		r.totals.Cookies++
		if r.meter != nil && r.meter.record(cookie) {
			r.totals.Reissued++
		}
	}
	return nil
}

// acceptRDMA follows a lane's accept.
func (t *task) acceptRDMA(l *lane, op stress.Op, slot int, m *rds.Message) error {
	if op == stress.OpRequest {
		theirs := &l.rdma.theirs[slot]
		theirs.request = stress.PeekRDMA(m.Buf)
		theirs.request.Cookie = uint64(m.Cookie)
		l.rdma.requestsReceived++
		return nil
	}
	ours := &l.rdma.ours[slot]
	if err := t.account(ours.buf, ours.request, stress.RDMAWrite); err != nil || t.rdma.CacheMRs {
		return err
	}
	cookie := rds.Cookie(ours.request.Cookie)
	ours.request.Cookie = 0
	switch {
	case !t.rdma.UseOnce:
		return t.conn.Release(cookie)
	case t.rdma.verify && !errors.Is(t.conn.Release(cookie), rds.ErrBadCookie):
		return errors.New("a use-once cookie is still valid after its ack")
	}
	return nil
}

// account counts a finished transfer, and checks buf if the transfer is of the kind that fills it.
func (t *task) account(buf []byte, transfer stress.RDMA, inward stress.RDMAOp) error {
	if transfer.Op != inward {
		t.rdma.totals.Out++
		t.sample.RDMAOut += uint64(len(buf))
		return nil
	}
	if t.rdma.verify {
		if err := verifyTransfer(buf, transfer); err != nil {
			return err
		}
	}
	t.rdma.totals.In++
	t.sample.RDMAIn += uint64(len(buf))
	return nil
}

func (t *task) sendAfterTransfer(l *lane, slot int, ack []byte) (err error) {
	l.rdma.theirs[slot].request.Stamp(ack)
	if l.rdma.isUnfencedRead(slot) {
		_, err = t.conn.WriteToAddrPort(ack, l.dst)
	} else {
		err = t.startTransfer(l, slot, ack)
	}
	if err == nil && !t.rdma.Fence {
		l.rdma.readAhead--
	}
	return err
}

// startUnfencedReads runs ahead of the acks, so that one Read need not wait for another.
func (t *task) startUnfencedReads(l *lane) error {
	if l.rdma == nil || t.rdma.Fence {
		return nil
	}
	for r := l.rdma; r.readAhead < l.theirs.length; r.readAhead++ {
		slot := l.theirs.wrap(l.theirs.oldest + r.readAhead)
		if r.theirs[slot].busy {
			break
		}
		if r.isUnfencedRead(slot) {
			if err := t.startTransfer(l, slot, nil); err != nil {
				return err
			}
		}
	}
	return nil
}

// startTransfer sends no ack if that is nil.
func (t *task) startTransfer(l *lane, slot int, ack []byte) error {
	r, theirs := t.rdma, &l.rdma.theirs[slot]
	r.segments = slices.AppendSeq(r.segments[:0], slices.Chunk(theirs.buf, int(r.Size)))
	transfer := rds.Transfer{
		Op: rds.OpWrite, Cookie: rds.Cookie(theirs.request.Cookie), Local: r.segments,
		Silent: ack == nil, Notify: rds.NotifyAll, Token: l.rdma.token + uint64(slot),
	}
	if theirs.request.Op == stress.RDMARead {
		transfer.Op, transfer.Fence = rds.OpRead, r.Fence
	} else if r.verify {
		stress.Fill(theirs.buf, theirs.request.Seed)
	}
	if err := t.conn.RDMA(&transfer, ack, l.dst); err != nil {
		return err
	}
	theirs.transfer, theirs.busy = theirs.request, true
	l.rdma.underWay++
	return nil
}
