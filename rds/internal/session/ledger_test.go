package session

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"

	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

// An account follows one flow of a world from outside. It is the flow's owner, and as much of its transport as RDMA needs.
type account struct {
	flow.Transport
	sender Sender
	serial int
	from   *socket
	target *socket // that held the port when the flow began, if any
	term   int     // of its machine, then

	datagrams []datagram
	passed    int // of those, how many have arrived or been skipped
	placedIn  *socket

	transfers  []*transfer // a transfer's token is its place here
	unfinished *transfer
	fence      *transfer // the latest

	orphaned  bool // its sender died, so nobody is left to tell
	cancelled bool
}

// A datagram starts with its flow's serial and its own place in the account.
type datagram struct {
	record   uint64
	size     int
	arrived  bool
	cookieOf *region
	ackOf    *transfer
	behind   *transfer // a fence
}

const labelLen = 8

var filler = func() []byte {
	b := make([]byte, 2*wire.MaxPayload)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

func (a *account) PortCleared(uint16)   {}
func (a *account) Admits() flow.Verdict { return a.sender.Admit() }

func (a *account) PutRecords(r *flow.Records) {
	copy(a.from.session.EnqueueRecords(&a.sender, r), r.Payload)
}

func (a *account) FlowEnded(_ *flow.Flow, r *flow.Report) {
	if w := a.from.world; r != nil && !a.cancelled {
		w.seen[flowFailed]++
		w.seen[leftInDoubt] += r.InDoubt
		check(w.outages || a.target == nil || a.target.closed || w.linux && a.term != a.from.terms,
			"flow %d failed, though both its sockets live: %v", a.serial, r.Cause)
	}
}

// flowTo starts one if need be.
func (s *socket) flowTo(port int) *account {
	if a := s.flows[port]; a != nil && !a.sender.HasEnded() {
		return a
	}
	w := s.world
	a := &account{serial: len(w.ledger), from: s, target: s.other().sockets[port], term: s.terms}
	if s.uplink != nil && s.uplink.hostGone {
		a.term-- // it has yet to hear
	}
	a.sender.Init(flow.Params{
		Src: s.address(s.port), Dst: s.other().address(port), SendBuffer: w.sendBuffer, Timeout: timeout, Owner: a,
	}, new(spin.Mutex), a)
	check(s.session.Add(w.now, &a.sender) == nil, "a flow was refused")
	if w.rdma && !w.bulk {
		piece := 1 << (3 + w.rand.IntN(7))
		a.sender.Pace = flow.Pace{WritePiece: 1 << (3 + w.rand.IntN(7)), ReadPiece: piece, Window: (flow.AnswerCost + piece) << w.rand.IntN(4)}
	}
	s.flows[port], w.ledger = a, append(w.ledger, a)
	return a
}

func (s *socket) write(to, size int) {
	if a := s.flowTo(to); a.Admits() == flow.Accepted {
		a.label(s.session.Enqueue(&a.sender, size))
		a.enter(datagram{size: size})
	}
}

// label fills in the flow's next datagram.
func (a *account) label(payload []byte) []byte {
	copy(payload, filler[uint8(len(a.datagrams)):])
	binary.LittleEndian.PutUint64(payload, uint64(a.serial)<<32|uint64(len(a.datagrams)))
	return payload
}

// enter follows the acceptance of a datagram.
func (a *account) enter(d datagram) {
	d.record, d.behind = a.sender.Accepted-1, a.fence
	a.datagrams = append(a.datagrams, d)
}

// record checks a datagram that reached s against all that came before.
func (s *socket) record(m inbox.Message) {
	label := binary.LittleEndian.Uint64(m.Buf)
	serial, number := int(label>>32), int(uint32(label))
	check(m.N >= labelLen && serial < len(s.world.ledger) && number < len(s.world.ledger[serial].datagrams), "a datagram that nobody sent")
	a := s.world.ledger[serial]
	d := &a.datagrams[number]
	check(m.N == d.size && bytes.Equal(m.Buf[labelLen:m.N], filler[uint8(number):][labelLen:m.N]), "flow %d: datagram %d is damaged", serial, number)
	check(m.Addr == a.sender.Src && s.address(s.port) == a.sender.Dst, "flow %d has the wrong ends", serial)
	for a.passed < number && a.datagrams[a.passed].ackOf != nil { // the audit checks that it was refused
		a.passed++
	}
	check(number == a.passed, "flow %d: datagram %d arrived in place of %d", serial, number, a.passed)
	check(a.placedIn == nil || a.placedIn == s, "flow %d continued into its socket's successor", serial)
	check(serial >= s.latest[a.from.port], "flow %d arrived after its successor", serial)
	a.passed, a.placedIn, d.arrived, s.latest[a.from.port] = number+1, s, true, serial
	s.world.seen[delivered]++
	s.recordRDMA(a, d, m.Cookie)
}

func (w *world) settled() bool {
	for _, a := range w.ledger {
		if !a.orphaned && !a.sender.HasEnded() && a.sender.Outstanding() {
			return false
		}
	}
	return true
}

// audit checks what each sender was told against what happened.
func (w *world) audit() {
	for _, a := range w.ledger {
		a.audit()
		for _, t := range a.transfers {
			t.auditOutcome()
			t.auditEffect()
		}
	}
	for _, r := range w.regions {
		r.audit()
	}
}

func (a *account) audit() {
	acknowledged := 0
	for acknowledged < len(a.datagrams) && a.datagrams[acknowledged].record < a.sender.Acked {
		acknowledged++
	}
	most := len(a.datagrams)
	least := most
	if r := a.sender.Report(); r != nil {
		check(r.NotDelivered >= 0 && r.InDoubt >= 0, "flow %d reports %+v", a.serial, r)
		most -= r.NotDelivered
		least = most - r.InDoubt
	} else if a.orphaned {
		least = acknowledged
	}
	check(least == acknowledged, "flow %d reports %d datagrams, and %d were unacknowledged",
		a.serial, len(a.datagrams)-least, len(a.datagrams)-acknowledged)
	check(a.passed <= most, "flow %d: %d arrived, but its sender believes that at most %d did", a.serial, a.passed, most)
	for i, d := range a.datagrams[:least] {
		check(d.arrived || d.ackOf != nil && d.ackOf.refusal != nil, "flow %d: datagram %d was lost with no report", a.serial, i)
	}
}
