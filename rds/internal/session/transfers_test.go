package session

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/rdma"
)

// A region of a world gives each transfer a part of its own, so that what became of each can be told afterwards.
// It starts with a word in which each atomic has two bits to count in, and ends with bytes that nothing may change.
type region struct {
	owner  *socket
	peer   int // the port that has been sent its cookie
	cookie wire.Cookie
	flags  rdma.Flags
	mem    []byte

	transfers     []*transfer // as they were begun
	used, atomics int
	frozen        []byte // once it is released: what only its owner may change
}

const (
	wordLen, guardLen = 8, 64
	scribble          = 0xee
)

type transfer struct {
	flow.Transfer
	account  *account
	region   *region
	local    []byte
	field    uint64 // an atomic's lower bit
	lastStep uint64

	doom     error // the refusal that it has earned from the start
	exposed  bool  // its region was released while it was under way
	finished bool  // its last step is in the flow
	acked    bool  // its ACK has arrived

	reported, lost bool
	refusal        error
	old            uint64
}

func (s *socket) sendCookie(to, size int) {
	w, a := s.world, s.flowTo(to)
	if a.Admits() != flow.Accepted {
		return
	}
	r := &region{owner: s, peer: to, used: wordLen, mem: slices.Clone(filler[:w.regionSize()])}
	r.flags = pick(w, []rdma.Flags{0, 0, 0, 0, 0, rdma.UseOnce, rdma.ReadOnly, rdma.WriteOnly, rdma.ReadOnly | rdma.UseOnce})
	clear(r.mem[:wordLen])
	var err error
	r.cookie, err = s.inbox.Regions.Register(r.mem, r.flags)
	check(err == nil && r.isOpen(), "cannot offer a region: %v", err)
	w.regions = append(w.regions, r)
	a.sender.PutCookie(r.cookie, a.label(make([]byte, size)))
	a.enter(datagram{size: size, cookieOf: r})
}

func (w *world) regionSize() int {
	if w.bulk {
		return len(filler) - wordLen
	}
	return 2 << 10
}

// isOpen also grants the region, the first time.
func (r *region) isOpen() bool {
	return r.owner.inbox.Regions.Grant(r.cookie, r.owner.other().address(r.peer), false) == nil
}

func (r *region) release() {
	if r.frozen != nil || !r.isOpen() {
		return
	}
	check(r.owner.inbox.Regions.Release(r.cookie) == nil, "cannot release a region")
	r.frozen = slices.Clone(r.mem)
	for _, t := range r.transfers {
		t.exposed = !t.isOver()
	}
}

// beginTransfer mostly makes a sound one, on a cookie that the socket has been sent lately.
func (s *socket) beginTransfer() {
	if len(s.cookies) == 0 {
		return
	}
	w := s.world
	r := pick(w, s.cookies[max(len(s.cookies)-3, 0):])
	if stolen := pick(w, w.regions); w.oneIn(20) && stolen.owner.machine != s.machine {
		r = stolen
	}
	a := s.flowTo(r.owner.port)
	if a.sender.AdmitTransfer() != flow.Accepted {
		return
	}
	t := &transfer{account: a, region: r}
	t.Op = pick(w, []wire.Op{wire.OpWrite, wire.OpWrite, wire.OpRead, wire.OpRead, wire.OpFetchAdd, wire.OpCompareSwap})
	t.Cookie, t.Token, t.Notify = r.cookie, uint64(len(a.transfers)), pick(w, []flow.Notify{flow.NotifyNone, flow.NotifyAll, flow.NotifyAll})
	t.Silent, t.Fence, t.Invalidate = w.oneIn(5), w.oneIn(3), w.oneIn(20)
	if !t.aim() {
		return
	}
	if r.peer != s.port || !r.isOpen() {
		t.doom = rdma.ErrBadCookie
	} else if w.oneIn(30) {
		t.Cookie, t.doom = t.Cookie^1<<w.rand.IntN(64), rdma.ErrBadCookie
	}
	t.local = bytes.Repeat([]byte{scribble}, t.Len)
	if t.Op == wire.OpWrite {
		copy(t.local, t.written())
	}
	t.Local = [][]byte{t.local}
	if cut := w.rand.IntN(t.Len + 1); !t.Op.IsAtomic() && w.oneIn(2) {
		t.Local = [][]byte{t.local[:cut], nil, t.local[cut:]}
	}
	a.unfinished, a.transfers, r.transfers = t, append(a.transfers, t), append(r.transfers, t)
	a.continueTransfer(1 + w.rand.IntN(20))
}

// aim chooses the transfer's part of the region, if there is one left.
func (t *transfer) aim() bool {
	r, w := t.region, t.account.from.world
	room := len(r.mem) - guardLen - r.used
	switch {
	case t.Op.IsAtomic() && r.atomics == 32:
		return false
	case t.Op.IsAtomic():
		t.Len, t.field = wordLen, 1<<(2*r.atomics)
		if t.Operands.Value = t.field; t.Op == wire.OpCompareSwap {
			t.Operands.Mask, t.Operands.CompareMask = 3*t.field, 3*t.field
		}
		if r.atomics++; w.oneIn(15) {
			t.Offset, t.doom = 1+w.rand.Uint64N(7), rdma.ErrMisaligned
		}
	case w.oneIn(15):
		t.Offset, t.Len, t.doom = uint64(len(r.mem)-guardLen), guardLen+1, rdma.ErrOutOfRange
	default:
		t.Offset, t.Len = uint64(r.used), min(w.rand.IntN(len(r.mem)>>w.rand.IntN(6)), room)
		r.used += t.Len
	}
	if r.flags&rdma.ReadOnly != 0 && t.Op != wire.OpRead || r.flags&rdma.WriteOnly != 0 && t.Op != wire.OpWrite {
		t.doom = rdma.ErrAccess
	}
	return true
}

// continueTransfer puts in at most so many steps, as Conn.RDMA does between its waits.
func (a *account) continueTransfer(most int) {
	t, seen := a.unfinished, a.from.world.seen
	for ; t != nil && !t.finished && most > 0 && a.Admits() == flow.Accepted; most-- {
		t.lastStep = a.sender.Accepted
		if !t.Silent {
			t.Ack = a.label(make([]byte, labelLen))
		}
		if t.finished = a.sender.PutStep(&t.Transfer); a.sender.Limit != flow.NoLimit && a.fence == nil && !t.Fence {
			seen[heldByWindow]++
		}
	}
	if t == nil || !t.finished {
		return
	}
	if a.unfinished = nil; t.Op == wire.OpWrite {
		t.reuseLocal()
	} else if t.Fence {
		a.fence = t
	}
	if !t.Silent {
		a.enter(datagram{size: labelLen, ackOf: t})
	}
}

func (a *account) abortTransfer() {
	if t := a.unfinished; t != nil {
		a.sender.Abort()
		t.reuseLocal()
		a.unfinished = nil
		a.from.world.seen[aborted]++
	}
}

func fill(b []byte) {
	for i := range b {
		b[i] = scribble
	}
}

func isScribbled(b []byte) bool { return bytes.Count(b, []byte{scribble}) == len(b) }

func (t *transfer) reuseLocal()      { fill(t.local) }
func (t *transfer) remote() []byte   { return t.region.mem[t.Offset:][:t.Len] }
func (t *transfer) original() []byte { return filler[t.Offset:][:t.Len] }
func (t *transfer) written() []byte  { return filler[t.Offset+1:][:t.Len] }
func (t *transfer) isOver() bool     { return t.finished && t.account.sender.Acked > t.lastStep }
func (t *transfer) succeeded() bool  { return t.isOver() && t.refusal == nil }
func (r *region) word() uint64       { return binary.NativeEndian.Uint64(r.mem) }
func (t *transfer) applied() uint64  { return t.region.word() / t.field & 3 }

func (t *transfer) check(ok bool, what string) {
	if !ok {
		check(false, "flow %d, transfer %d (op %d, refusal %v): %s", t.account.serial, t.Token, t.Op, t.refusal, what)
	}
}

// tookEffect reports whether the region shows a Write or an atomic.
func (t *transfer) tookEffect() bool {
	switch {
	case t.Op.IsAtomic():
		return t.applied() == 1
	case t.Op == wire.OpWrite && !t.acked:
		return bytes.Equal(t.remote(), t.written())
	}
	return true
}

// hasResult reports whether a Read's is with its initiator.
func (t *transfer) hasResult() bool {
	return t.Op != wire.OpRead || t.reported || bytes.Equal(t.local, t.original())
}

func (s *socket) recordRDMA(a *account, d *datagram, cookie wire.Cookie) {
	if r := d.cookieOf; r != nil {
		s.cookies, cookie = append(s.cookies, r), cookie^r.cookie
	}
	check(cookie == 0, "flow %d: a datagram has the wrong cookie", a.serial)
	if t := d.behind; t != nil {
		t.check(t.isOver() && (t.refusal != nil || t.hasResult()), "a datagram passed its fence")
		s.world.seen[fenced]++
	}
	t := d.ackOf
	if t == nil {
		return
	}
	t.check(t.doom == nil && t.refusal == nil, "its ACK arrived despite a refusal")
	t.check(t.tookEffect(), "its ACK arrived before its data")
	t.check(!t.Spends() || !t.region.isOpen(), "its ACK arrived before its cookie was spent")
	if t.acked = true; !t.Op.IsAtomic() {
		fill(t.remote()) // the owner may reuse it now
		if frozen := t.region.frozen; frozen != nil {
			fill(frozen[t.Offset:][:t.Len])
		}
	}
}

func (a *account) Completed(_ *flow.Flow, o flow.Outcome) {
	t, seen := a.transfers[o.Token], a.from.world.seen
	t.check(!t.reported && t.finished && o.Notify == t.Notify, "it has an outcome too many")
	t.check(!slices.ContainsFunc(a.transfers[o.Token:], func(later *transfer) bool { return later.reported }), "its outcome is out of order")
	switch t.refusal, t.lost, t.old = o.Refused, o.Lost != nil, o.Old; {
	case t.lost:
		seen[transferLost]++
	case t.refusal != nil:
		seen[event(t.refusal.Error())]++
		t.check(errors.Is(t.refusal, t.doom) || errors.Is(t.refusal, rdma.ErrBadCookie) && !t.region.isOpen(), "it was refused for no reason")
		t.check(t.exposed || isScribbled(t.local), "it was refused, and changed local memory")
	default:
		t.check(t.doom == nil && t.tookEffect() && t.hasResult(), "it completed without its effect")
		t.check(!t.Op.IsAtomic() || binary.NativeEndian.Uint64(t.local) == o.Old, "its old value was not stored")
	}
	t.reported = true
	t.reuseLocal()
}

func (t *transfer) auditOutcome() {
	a := t.account
	owed := t.Notify == flow.NotifyAll || t.Op.IsAtomic() || t.doom != nil
	t.check(t.reported || !t.finished || t.isOver() && !owed || !t.isOver() && a.orphaned, "it has no outcome")
	t.check(!t.lost || a.sender.Report() != nil, "it was dropped by a flow that did not fail")
	t.check(!t.acked || t.refusal == nil, "its ACK arrived despite a refusal")
	t.check(!t.reported && (t.finished || a.unfinished == t) || isScribbled(t.local), "its local memory changed after it was given back")
	if t.succeeded() {
		a.from.world.seen[transferred]++
		t.check(t.tookEffect() && t.hasResult(), "it succeeded without its effect")
	}
	if t.refusal != nil && t.exposed {
		a.from.world.seen[releasedMidway]++
	}
}

func (t *transfer) auditEffect() {
	switch refused := t.doom != nil || t.refusal != nil; {
	case t.Op.IsAtomic():
		t.check(t.applied() == 0 || t.applied() == 1 && !refused, "it was applied too often")
		t.check(!t.succeeded() || t.old == t.region.word()&(t.field-1), "its old value is not what the earlier atomics left")
	case t.Offset >= uint64(t.region.used):
	case t.acked:
		t.check(isScribbled(t.remote()), "the region changed after its ACK")
	case t.Op == wire.OpRead || t.doom != nil || refused && !t.exposed:
		t.check(bytes.Equal(t.remote(), t.original()), "it must not have changed the region")
	}
}

// checkKeptAnswers holds each flow into s to what maxKeptPerFlow counts on.
func (s *socket) checkKeptAnswers() {
	for _, r := range s.session.weft.receivers[uint16(firstPort+s.port)] {
		if from := s.other().holder(r.src); from != nil && r.keepsAnswers() {
			a := from.flows[s.port]
			check(a == nil || a.sender.header.Flow != r.id || r.steps.answers.Len().Bytes <= 2*a.sender.Pace.Window, "a flow keeps more than two windows of answers")
		}
	}
}

func (r *region) audit() {
	check(bytes.Equal(r.mem[r.used:], filler[r.used:len(r.mem)]), "a region changed where no transfer was allowed")
	check(r.frozen == nil || bytes.Equal(r.mem, r.frozen), "a region changed after its release")
	spent, mayBeSpent := false, false
	for _, t := range r.transfers {
		t.check(!spent || !t.acked && !t.succeeded(), "it used a cookie that was spent")
		if spent && t.refusal != nil {
			r.owner.world.seen[usedTwice]++
		}
		spent = spent || t.Spends() && (t.acked || t.succeeded())
		mayBeSpent = mayBeSpent || t.Spends() && t.finished && t.doom == nil && t.refusal == nil
	}
	check(!spent || !r.isOpen(), "a spent cookie is still open")
	check(r.isOpen() || mayBeSpent || r.frozen != nil, "a cookie was released by no transfer that succeeded")
}
