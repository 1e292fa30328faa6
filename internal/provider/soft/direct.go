package soft

import (
	"encoding/binary"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/provider/link/shm"
	"github.com/weft-rdma/weft/internal/region"
)

// A direct copy must not overtake earlier requests. It waits for them if it is this
// large, or if so many in a row have followed them through the ring instead.
const (
	worthWaitingFrom = 32 << 10
	maxDetours       = 8
)

// ticket is what a requester shows at the gate of the queue pair that is connected to it.
func ticket(t provider.QPType, qpn, psn uint32) uint64 {
	const psnBits = region.TicketBits - 24 - 1
	return (uint64(qpn)<<1|uint64(t))<<psnBits | uint64(psn&(1<<psnBits-1))
}

// updateGate shows the peer on this host what it may do directly.
func (q *qp) updateGate(open bool) {
	board := q.device.board
	if board == nil || q.channel == nil {
		return
	}
	// Until the channel is up here, Deregister would not see the peer's copies.
	if !open || q.attr.State < provider.StateRTR || !q.channel.Up() || q.cutOff() != 0 {
		board.CloseGate(q.index())
		return
	}
	access := q.attr.Access
	if q.attr.IRD == 0 {
		access &= provider.RemoteWrite
	}
	board.OpenGate(q.index(), ticket(q.typ, q.attr.DestQPN, q.attr.RecvPSN), access, q.domain)
}

// unlockAndSettle also waits for a direct copy that the peer began before the gate closed.
func (q *qp) unlockAndSettle() {
	left := q.left
	q.left = nil
	if q.mu.Unlock(); left != nil {
		left.DrainGate(q.index())
	}
}

// ChannelUp implements [shm.Owner].
func (q *qp) ChannelUp() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.updateGate(true)
}

type directOutcome uint8

const (
	takeLink directOutcome = iota // and whatever is wrong with the request is found there
	copied
	waitForEarlier
)

// tryDirect does a one-sided request in the peer's memory, if it can.
func (q *qp) tryDirect(w *sendWQE) directOutcome {
	route, info := &q.route, &opcodes[w.op]
	if route.Peer == nil && !q.findRoute() || w.length == 0 || !route.Open(w.rkey, info.need, w.addr, w.length) {
		return takeLink
	}
	outcome := q.useTarget(w)
	route.Close()
	if outcome == copied {
		w.state, q.detours, q.window, q.giveUpAt = done, 0, 0, 0
		q.advance()
	}
	return outcome
}

func (q *qp) findRoute() bool {
	peer := q.channel.Direct()
	if peer == nil {
		return false
	}
	_, gate := shm.Split(q.attr.DestQPN)
	q.route = region.Route{Peer: peer, Gate: gate, Ticket: ticket(q.typ, q.num, q.attr.SendPSN)}
	return true
}

func (q *qp) useTarget(w *sendWQE) directOutcome {
	route, isAtomic := &q.route, opcodes[w.op].need == provider.RemoteAtomic
	mapped := route.Mem != nil
	// Two copies by two busy cores are quicker than the kernel's one.
	if !mapped && (isAtomic || q.channel.Attended()) || isAtomic && (w.addr%8 != 0 || !region.Aligned(route.Mem)) {
		return takeLink
	}
	if q.nextSeq != q.ackedSeq || q.reads > 0 {
		if outcome, blocked := q.mindEarlier(w); blocked {
			return outcome
		}
	}
	q.endBatch()
	if !mapped && (w.op == provider.OpRead || w.length >= worthWaitingFrom) { // the target of a small Write may be spinning on it
		q.kernel.begin(q.channel, q.sq.next)
		defer q.kernel.end()
	}
	var storage [maxSGE][]byte
	parts, ok := q.parts(storage[:0], w)
	switch {
	case !ok:
	case isAtomic:
		var old [8]byte
		binary.NativeEndian.PutUint64(old[:], applyAtomic(opcodes[w.op].packet, route.Mem, w.compare, w.operand))
		for rest := old[:]; len(parts) > 0; rest, parts = rest[len(parts[0]):], parts[1:] {
			region.Copy(parts[0], rest)
		}
	default:
		ok = route.Copy(w.op == provider.OpWrite, parts, int(w.length))
	}
	switch {
	case !ok:
		return takeLink
	case mapped:
		q.counters.MappedCopies++
	default:
		q.counters.CrossProcessCopies++
	}
	return copied
}

// Invitations are this far apart, and further while they do not help.
const (
	minInvitationGap = 5 * time.Millisecond
	maxInvitationGap = 640 * time.Millisecond
)

// kernelCopies notices a stream of copies by the kernel. The ring is several times
// quicker, but only if the peer has a processor free, which it shows by polling.
type kernelCopies struct {
	began, ended time.Duration

	invitedAt, gap time.Duration
	invitedFor     uint32 // the request at that time
}

func (k *kernelCopies) begin(c *shm.Channel, request uint32) {
	now, took := clock.Now(), k.ended-k.began
	if streaming := now-k.ended < took/2; streaming && now-k.invitedAt > k.gap {
		if slower := now-k.invitedAt > took*time.Duration(request-k.invitedFor)*5/4; !slower {
			k.gap = 0
		}
		k.invitedAt, k.invitedFor, k.gap = now, request, min(max(2*k.gap, minInvitationGap), maxInvitationGap)
		c.Invite()
	}
	k.began = now
}

func (k *kernelCopies) end() { k.ended = clock.Now() }

// collectAcks looks for the acknowledgement that a direct copy needs. A program that
// spins on memory would never find it, and stay on the ring. It releases the lock meanwhile.
func (q *qp) collectAcks() {
	if c := q.channel; c != nil && c.Direct() != nil && !c.Attended() {
		q.mu.Unlock()
		var r link.Round
		c.Source().Poll(&r)
		q.mu.Lock()
	}
}

// mindEarlier decides for a request that follows some which the peer may not have carried out.
func (q *qp) mindEarlier(w *sendWQE) (outcome directOutcome, blocked bool) {
	if q.typ == provider.UC { // which has no acknowledgements
		q.endBatch()
		if !q.channel.Drained() {
			return takeLink, true
		}
		q.ackedSeq = q.nextSeq
		return copied, false
	}
	if w.length < worthWaitingFrom && q.detours < maxDetours {
		q.detours++
		return takeLink, true
	}
	q.solicit()
	return waitForEarlier, true
}

// parts appends the local memory of the request at next.
func (q *qp) parts(parts [][]byte, w *sendWQE) ([][]byte, bool) {
	if w.flags&provider.Inline != 0 {
		return append(parts, q.sq.inlineData(q.sq.next)), true
	}
	var need provider.Access
	if w.op != provider.OpWrite {
		need = provider.LocalWrite
	}
	list := q.sq.buffers(q.sq.next)
	for i := range list {
		mem, denial := q.local(&list[i], need, q.domain)
		if denial != region.Allowed {
			return nil, false
		}
		parts = append(parts, mem)
	}
	return parts, true
}

func applyAtomic(op link.Op, mem []byte, compare, operand uint64) uint64 {
	if op == link.FetchAdd {
		return region.FetchAdd(mem, operand)
	}
	return region.CompareSwap(mem, compare, operand)
}
