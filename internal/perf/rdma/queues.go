package rdma

import (
	"context"
	"fmt"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/spin"
	"github.com/weft-rdma/weft/verbs"
)

const pollBatch = 64

// queues is the state of the measuring loops, which allocate nothing.
type queues struct {
	pd         *verbs.PD
	cq         *verbs.CQ // for sends and receives alike, so that one wait serves both
	srq        *verbs.SRQ
	lanes      []lane
	laneOfQP   map[uint32]*lane
	memory     memory
	peerMemory uint64
	peerKey    uint32

	completions  [pollBatch]verbs.WC
	receives     []verbs.RecvWR // one for each slot of the sink, whose number is its ID
	used         []verbs.RecvWR // to be posted again
	receiveCount int            // posted and used together
	spinner      spin.Waiter
	inspects     bool // each receive needs a look, and not only counting

	pass                      pass
	completed                 uint64 // requests, of all lanes and passes
	received                  uint64 // messages of this pass
	firstArrival, lastArrival time.Duration
	expected                  []byte // the verifier's scratch space
}

func (s *Session) makeQueues() (err error) {
	o := &s.Options
	if s.pd, err = s.device.NewPD(); err != nil {
		return err
	}
	s.own(s.pd.Close)
	if err := s.makeMemory(); err != nil {
		return err
	}
	if s.cq, err = s.device.NewCQ(o.requests()); err != nil {
		return err
	}
	s.own(s.cq.Close)
	size := verbs.QPCap{SendWR: o.TxDepth, RecvWR: 1, SendSGE: 1, RecvSGE: 1, Inline: o.Inline}
	if o.UseSRQ {
		if s.srq, err = s.pd.NewSRQ(verbs.SRQAttr{WR: o.QueuePairs * o.receiveDepth(), SGE: 1}); err != nil {
			return err
		}
		s.own(s.srq.Close)
	} else if o.usesReceives() {
		size.RecvWR = o.RxDepth
	}
	s.lanes, s.laneOfQP = make([]lane, o.QueuePairs), make(map[uint32]*lane)
	for i := range s.lanes {
		if err := s.makeLane(i, size); err != nil {
			return err
		}
	}
	s.inspects = o.Verify || !o.reliable()
	if !o.usesReceives() {
		return nil
	}
	return s.postReceives()
}

func (s *Session) makeLane(number int, size verbs.QPCap) error {
	qp, err := s.pd.NewQP(verbs.QPConfig{Type: s.Options.qpType(), SendCQ: s.cq, SRQ: s.srq, Cap: size})
	if err != nil {
		return err
	}
	s.own(qp.Close)
	s.lanes[number] = newLane(number, qp, &s.Options)
	s.laneOfQP[qp.Num()] = &s.lanes[number]
	endpoint := qp.Endpoint()
	endpoint.LID, endpoint.GID = s.port.LID, s.port.GIDs[s.config.GIDIndex]
	s.Local = append(s.Local, endpoint)
	return qp.Init()
}

// postReceives fills the receive queues. Unless the data is verified, a lane's receives share one slot.
func (s *Session) postReceives() error {
	m, copies := &s.memory, s.Options.receiveDepth()
	if s.Options.Verify {
		copies = 1
	}
	for lane := range s.lanes {
		for slot := range m.slots {
			receive := verbs.RecvWR{ID: uint64(len(s.receives)), SGL: m.region.SGL(m.slot(sink, lane, slot))}
			s.receives = append(s.receives, receive)
			for range copies {
				s.used = append(s.used, receive)
			}
		}
	}
	s.receiveCount = len(s.used)
	return s.replenish()
}

// replenish posts the used receives again, with one call for each run of the same lane.
func (s *Session) replenish() error {
	used := s.used
	s.used = used[:0]
	if s.srq != nil && len(used) > 0 {
		return s.srq.PostRecv(used...)
	}
	for len(used) > 0 {
		n, lane := len(used), 0
		if len(s.lanes) > 1 {
			lane = int(used[0].ID) / s.memory.slots
			for n = 1; n < len(used) && used[n].ID == used[0].ID; {
				n++
			}
		}
		if err := s.lanes[lane].qp.PostRecv(used[:n]...); err != nil {
			return err
		}
		used = used[n:]
	}
	return nil
}

// poll takes the completions that are ready, and reports whether there were any.
func (s *Session) poll() (bool, error) {
	n, err := s.cq.Poll(s.completions[:])
	if n == 0 {
		return false, err
	}
	return true, s.take(s.completions[:n])
}

// wait takes at least one completion, or fails with ctx's error.
func (s *Session) wait(ctx context.Context) error {
	if s.Options.Events {
		return s.sleep(ctx)
	}
	n, err := s.cq.Wait(ctx, s.completions[:])
	if err != nil {
		return err
	}
	return s.take(s.completions[:n])
}

func (s *Session) sleep(ctx context.Context) error {
	for armed := false; ; armed = !armed {
		if took, err := s.poll(); took || err != nil {
			return err
		}
		if !armed {
			if err := s.cq.Arm(false); err != nil {
				return err
			}
			continue
		}
		select {
		case <-s.cq.Notified():
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *Session) take(completions []verbs.WC) error {
	before := s.received
	for i := range completions {
		wc := &completions[i]
		switch {
		case wc.Err != nil:
			return fmt.Errorf("a request failed: %w", wc.Err)
		case wc.Op != verbs.OpRecv && wc.Op != verbs.OpRecvWriteImm:
			s.completed += s.lanes[wc.ID>>laneShift].complete(wc.ID)
			continue
		case !s.inspects:
			s.received++
		case wc.Flags&verbs.WithImm == 0 || passOf(wc.Imm) == s.pass.Number:
			s.received++
			if err := s.verifyArrival(wc); err != nil {
				return err
			}
		}
		s.used = append(s.used, s.receives[wc.ID])
	}
	if s.inspects && s.received > before && !s.Options.Latency {
		if s.lastArrival = clock.Now(); before == 0 {
			s.firstArrival = s.lastArrival
		}
	}
	return nil
}
