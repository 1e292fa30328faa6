package local

import (
	"context"
	"encoding/binary"
	"sync"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/records"
	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

// What does not fit into the ring waits in the flow's queue, the backlog, as a
// length, which is marked for a step, and the payload. The header counts against the send buffer.
const backlogHeader = 16

const (
	// A ring that has been written is looked at this often, until it has given
	// back its pages, if it has touched more than keptBytes.
	tidyEvery = 500 * time.Millisecond
	keptBytes = 8 << 10
)

// A sender is a flow to a socket of this host. mu guards all of it.
type sender struct {
	flow.Flow
	mu      spin.Mutex
	ctx     context.Context // of its goroutines
	cancel  context.CancelFunc
	running *sync.WaitGroup
	bell    *shm.Doorbell // of the latest attempt to connect

	// Valid while the flow is Reachable.
	mem     []byte
	ring    ring.Writer
	answers ring.Reader
	waiter  spin.Waiter

	begun int // bytes of the backlog's first record that are in the ring already

	direct directRoute

	tidy                                  *time.Timer
	tidying                               bool
	tidyAt, releasedAt, answersReleasedAt uint64 // ring positions
}

// Open starts a flow to a socket of this host, which need not exist yet. Its
// goroutines count in running. With direct, it tries to make transfers by itself.
func Open(params flow.Params, direct bool, running *sync.WaitGroup) *flow.Flow {
	s := &sender{running: running}
	s.Init(params, &s.mu, s)
	s.IsLocal, s.Pace, s.direct.sought = true, pace, !direct
	s.tidy = clock.StoppedTimer(s.tidyUp)
	s.ctx, s.cancel = context.WithCancel(context.Background())
	running.Go(s.run)
	return &s.Flow
}

func (s *sender) Name() string { return "shm" }
func (s *sender) Park()        { s.Wait() }

// isClear reports whether a datagram may go straight into the ring.
func (s *sender) isClear() bool {
	return s.Reachable && s.ring.Flags() == 0 && !s.Congested && s.Queue.Len().Records == 0 && s.Accepted < s.Limit
}

func (s *sender) Put(p []byte) flow.Verdict {
	if !s.isClear() {
		if verdict := s.catchUp(); verdict != flow.Accepted {
			return verdict
		}
		if !s.isClear() {
			s.Accepted++
			s.keep(p, 0)
			return flow.Accepted
		}
	}
	if s.ring.PutSmall(p) {
		s.Accepted, s.Sent = s.Accepted+1, s.Sent+1
	} else {
		s.putPieces(p)
	}
	s.commit()
	return flow.Accepted
}

func (s *sender) PutRun(messages []inbox.Message) (count int) {
	if !s.isClear() {
		return 0
	}
	for count < len(messages) {
		small := s.putSmallRun(messages[count:])
		s.Accepted, s.Sent, count = s.Accepted+uint64(small), s.Sent+uint64(small), count+small
		if count == len(messages) || !s.Suits(&messages[count]) {
			break
		}
		m := &messages[count]
		if m.N, count = len(m.Buf), count+1; !s.putPieces(m.Buf) {
			break
		}
	}
	s.commit()
	return count
}

// putSmallRun is apart from PutRun so that its loop has few values to keep across calls.
func (s *sender) putSmallRun(messages []inbox.Message) int {
	for i := range messages {
		m := &messages[i]
		if m.Addr != s.Dst || !s.ring.PutSmall(m.Buf) {
			return i
		}
		m.N = len(m.Buf)
	}
	return len(messages)
}

// putPieces accepts any datagram, and reports whether all of it went into the ring.
func (s *sender) putPieces(p []byte) bool {
	if s.ring.WorthRestarting(len(p)) && s.ring.Consumed() == s.Sent {
		s.ring.Restart()
	}
	s.Accepted++
	written, done := s.write(p, 0, true)
	if done {
		s.Sent++
	} else {
		s.begun = written
		s.keep(p, written)
	}
	return done
}

// keep adds p to the backlog. Its first written bytes are not needed again.
func (s *sender) keep(p []byte, written int) {
	record := s.Queue.Append(backlogHeader + len(p))
	binary.LittleEndian.PutUint32(record, uint32(len(p)))
	copy(record[backlogHeader+written:], p[written:])
	s.ask(ring.WantSpace)
}

// catchUp is the slow start of Put. It empties the backlog if the reader keeps
// up, so that a backlog does not put an extra copy on a fast stream for good.
func (s *sender) catchUp() flow.Verdict {
	if s.readFlags(); s.Reachable && s.Limit != flow.NoLimit {
		s.readAcks()
	}
	if s.Reachable && !s.Congested {
		s.pump(true)
	}
	verdict := s.Admit()
	if verdict != flow.Accepted {
		s.ask(ring.WantSpace)
	}
	return verdict
}

// write puts p into the ring from byte written on, and returns how far it got
// and whether that is all. If patient, it polls briefly whenever the ring is full.
func (s *sender) write(p []byte, written int, patient bool) (int, bool) {
	for {
		n, ok := s.ring.Put(p[written:])
		if written += n; ok && written == len(p) {
			return written, true
		}
		s.commit() // the reader can start on the pieces so far
		if !ok && (!patient || !s.waiter.Wait(func() bool { return s.ring.HasRoom(len(p) - written) })) {
			return written, false
		}
	}
}

// pump moves the backlog into the ring, as far as that goes.
func (s *sender) pump(patient bool) {
	before := s.Sent
	for s.Queue.Len().Records > 0 && s.Sent < s.Limit {
		record := s.Queue.Front().Data()
		length := int(binary.LittleEndian.Uint32(record))
		size := backlogHeader + length&^ring.Marked
		var done bool
		if length&ring.Marked != 0 && s.begun == 0 {
			s.begun, done = s.beginStep(record[backlogHeader:size], nil, patient)
		}
		if !done && (s.begun > 0 || length&ring.Marked == 0) {
			s.begun, done = s.write(record[backlogHeader:size], s.begun, patient)
		}
		if !done {
			s.ask(ring.WantSpace)
			break
		}
		s.Queue.Drop(records.Span{Records: 1, Bytes: size})
		s.begun = 0
		s.Sent++
	}
	if s.Sent != before {
		s.commit()
		s.hasten()
		s.Changed()
	}
}

func (s *sender) commit() {
	if s.ring.Commit() {
		s.bell.Ring()
	}
	if !s.tidying {
		s.tidying = true
		s.tidy.Reset(tidyEvery)
	}
}

func (s *sender) ask(r ring.Request) {
	if s.Reachable && s.ring.Ask(r) {
		s.bell.Ring()
	}
}

func (s *sender) readFlags() {
	if !s.Reachable {
		return
	}
	flags := s.ring.Flags()
	if flags&flagClosed != 0 {
		s.Abandon(flow.ErrPeerClosed)
	} else if congested := flags&flagCongested != 0; congested != s.Congested {
		s.Congested = congested
		s.Changed()
	}
}

// readAcks ends the flow if the receiver's answers make no sense.
func (s *sender) readAcks() (news bool) {
	before := s.Acked
	if err := s.settleConsumed(); err != nil {
		s.Abandon(err)
		return true
	}
	return s.Acked != before
}

func (s *sender) settleConsumed() error {
	// A receiver that miscounts only misinforms us about its own datagrams.
	consumed := min(max(s.ring.Consumed(), s.Acked), s.Sent)
	if s.Unsettled > 0 {
		if err := s.readAnswers(); err != nil {
			return err
		}
	}
	s.Acked = consumed
	s.Settle()
	return nil
}

// update takes in whatever the receiver has done.
func (s *sender) update() {
	if s.readFlags(); !s.Reachable {
		return
	}
	if s.readAcks(); !s.Reachable {
		return
	}
	s.pump(false)
	if s.hasten(); s.Congested {
		s.ask(ring.WantSpace) // answered when the port clears
	}
	s.Changed()
}

func (s *sender) Solicit(all bool) bool {
	if !s.Reachable || !all {
		return false // Put has polled and asked
	}
	if s.pump(true); s.readAcks() || !s.Congested && s.waiter.Wait(s.readAcks) {
		s.update()
		return true
	}
	s.ask(ring.WantDrain)
	return false
}

func (s *sender) Abandon(cause error) {
	if s.HasEnded() {
		return
	}
	if s.Reachable {
		closed := s.ring.Flags()&flagClosed != 0
		if s.settleConsumed() == nil && closed {
			s.Sent, cause = s.Acked, flow.ErrPeerClosed
		}
		shm.Unmap(s.mem)
	}
	if s.bell != nil {
		// Now, or a late hello could displace this flow's successor at the receiver.
		s.bell.Close()
	}
	s.direct.close()
	s.tidy.Stop()
	s.cancel()
	s.End(cause)
}

// tidyUp gives back the pages of a ring that is idle, or so slow that it would
// only creep through its whole length.
func (s *sender) tidyUp() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.Reachable {
		return
	}
	position := s.ring.Position()
	recent := position - s.tidyAt
	s.tidyAt = position
	if s.readAcks() {
		s.update()
	}
	switch {
	case !s.Reachable:
		return
	case s.Outstanding() && recent == 0:
		s.ask(ring.WantDrain)
	case !s.Outstanding() && recent < uint64(len(s.ring.Data())):
		if position-s.releasedAt > keptBytes {
			s.releasedAt = position
			shm.Release(s.ring.Data())
		}
		if answered := s.answers.Position(); answered-s.answersReleasedAt > keptBytes {
			s.answersReleasedAt = answered
			shm.Release(s.answers.Data())
		}
		s.tidying = false
		return
	}
	s.tidy.Reset(tidyEvery)
}
