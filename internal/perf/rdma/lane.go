package rdma

import "github.com/weft-rdma/weft/verbs"

// A request's ID holds its lane's number above laneShift, and below it how many the lane has posted.
const laneShift = 48

// A lane is a queue pair and the state of its send queue.
type lane struct {
	number      int
	qp          *verbs.QP
	destination verbs.SendWR // the fields that address a UD send
	requests    []verbs.SendWR
	buffers     []verbs.SGE // one for each of requests
	flags       verbs.SendFlags
	varies      bool // requests differ in more than their ID

	depth, signalEvery uint64
	untilSignal        uint64
	posted, completed  uint64
	peerAtomics        uint64 // what the peer has added to this lane's counter, if verified

	// Of the current pass.
	first   uint64 // posted, when it began
	goal    uint64 // posted, when the stream ends
	arrived int    // verified messages
}

func newLane(number int, qp *verbs.QP, o *Options) lane {
	list, signalEvery := min(o.PostList, o.TxDepth), uint64(min(o.SignalEvery, o.TxDepth))
	return lane{
		number: number, qp: qp, requests: make([]verbs.SendWR, list), buffers: make([]verbs.SGE, list),
		varies: o.Verify || o.opcode() == verbs.OpSendImm || o.opcode() == verbs.OpCompareSwap,
		depth:  uint64(o.TxDepth), signalEvery: signalEvery, untilSignal: signalEvery,
	}
}

// room returns how many more requests the send queue takes.
func (l *lane) room() uint64 { return l.depth - (l.posted - l.completed) }

// index returns the number, within the pass, of the next request.
func (l *lane) index() uint64 { return l.posted - l.first }

// complete notes a completion, and returns how many requests it stands for.
func (l *lane) complete(id uint64) uint64 {
	before := l.completed
	l.completed = id & (1<<laneShift - 1)
	return l.completed - before
}

// The immediate data of an unreliable message holds its pass, so that a latecomer
// is not counted in the next, and its index, so that it can be verified after a loss.
func immediate(pass uint16, index uint64) uint32 { return uint32(pass)<<16 | uint32(uint16(index)) }
func passOf(imm uint32) uint16                   { return uint16(imm >> 16) }
func indexOf(imm uint32) int                     { return int(uint16(imm)) }

// prepareLane builds the requests of a pass, so that posting has little left to fill in.
func (s *Session) prepareLane(l *lane) {
	l.first, l.arrived, l.flags = l.posted, 0, 0
	if s.pass.Size <= s.Options.Inline && !s.Options.Verb.Fetches() {
		l.flags = verbs.Inline
	}
	for i := range l.requests {
		wr := &l.requests[i]
		*wr = l.destination
		wr.Op, wr.SGL, wr.RKey, wr.Operand = s.Options.opcode(), l.buffers[i:i+1], s.peerKey, 1
		s.pointAt(wr, l, 0)
	}
}

// pointAt makes a request use the given slot, at both ends.
func (s *Session) pointAt(wr *verbs.SendWR, l *lane, slot int) {
	m, here, there, slotThere := &s.memory, source, sink, slot
	if s.Options.Verb.Fetches() {
		here, there = sink, source
	}
	if s.Options.Verb == Atomic {
		slotThere = 0
	}
	wr.SGL[0] = m.region.SGE(m.slot(here, l.number, slot)[:s.pass.Size])
	wr.RemoteAddr = s.peerMemory + uint64(m.offset(there, l.number, slotThere))
}

// post posts a list of n requests, for which there must be room. With signal, the last gets a completion.
func (s *Session) post(l *lane, n uint64, signal bool) error {
	list := l.requests[:n]
	for i := range list {
		wr := &list[i]
		if l.varies {
			s.vary(wr, l)
		}
		l.posted++
		wr.ID, wr.Flags = uint64(l.number)<<laneShift|l.posted, l.flags|verbs.Unsignalled
		if l.untilSignal--; l.untilSignal == 0 || signal && i == len(list)-1 {
			wr.Flags, l.untilSignal = l.flags, l.signalEvery
		}
	}
	return l.qp.PostSend(list...)
}

func (s *Session) vary(wr *verbs.SendWR, l *lane) {
	wr.Imm = immediate(s.pass.Number, l.index())
	if wr.Op == verbs.OpCompareSwap {
		wr.Compare = counterStart + l.posted
		wr.Operand = wr.Compare + 1
	}
	if s.Options.Verify {
		s.pointAt(wr, l, int(l.index()))
	}
}
