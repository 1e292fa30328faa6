package rdma

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
)

// turnBytes bounds what one lane posts before the others, the completions and the time get a look.
const turnBytes = 1 << 20

// stream keeps the send queues full until each lane has posted count requests, or until ends.
// After an error the tally has the requests that had completed.
func (s *Session) stream(ctx, until context.Context, count uint64) (tally, error) {
	before, goal := s.completed, s.completed
	for i := range s.lanes {
		s.lanes[i].goal = s.lanes[i].posted + count
		goal += count
	}
	turn := uint64(max(turnBytes/s.pass.Size, 1))
	posted, start := s.completed, clock.Now()
	peak := peakMeter{window: uint64(max(4*s.Options.TxDepth*len(s.lanes), 256)), start: start, first: posted}
	var err error
	for stopping := false; err == nil && s.completed < goal; {
		if !stopping && until.Err() != nil {
			if err = ctx.Err(); err != nil {
				break
			}
			stopping, goal = true, s.cutShort()
		}
		var n uint64
		n, err = s.postTurn(turn)
		if posted += n; err == nil && n == 0 {
			err = s.wait(ctx)
		} else if err == nil {
			_, err = s.poll()
		}
		if err == nil {
			err = s.replenish()
		}
		peak.note(posted, s.completed)
	}
	return tally{Sent: s.completed - before, Elapsed: clock.Now() - start, Peak: peak.best}, err
}

// cutShort leaves each lane one more request, whose completion covers the unsignalled
// ones before it. It returns the lanes' total.
func (s *Session) cutShort() (goal uint64) {
	for i := range s.lanes {
		l := &s.lanes[i]
		l.goal = min(l.goal, l.posted+1)
		goal += l.goal
	}
	return goal
}

// postTurn has each lane post about turn requests if it can, and returns how many they posted.
func (s *Session) postTurn(turn uint64) (posted uint64, err error) {
	for i := range s.lanes {
		l := &s.lanes[i]
		list, start := uint64(len(l.requests)), l.posted
		for l.posted-start < turn {
			n := min(list, l.goal-l.posted, l.room())
			if n == 0 {
				break
			}
			if err := s.post(l, n, l.posted+n == l.goal); err != nil {
				return 0, err
			}
		}
		posted += l.posted - start
	}
	return posted, nil
}

// A peakMeter finds the best rate of any window of requests, from before the first is
// posted until the last has completed. It reads the clock once a window.
type peakMeter struct {
	window uint64
	first  uint64 // how many were posted before this window
	start  time.Duration
	best   float64
}

func (p *peakMeter) note(posted, completed uint64) {
	if completed >= p.first+p.window {
		now := clock.Now()
		p.best = max(p.best, perSecond(completed-p.first, now-p.start))
		p.first, p.start = posted, now
	}
}

// absorb takes messages until ctx ends.
func (s *Session) absorb(ctx context.Context) error {
	for ctx.Err() == nil {
		if err := s.absorbSome(ctx); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (s *Session) absorbSome(ctx context.Context) error {
	if err := s.wait(ctx); err != nil {
		return err
	}
	return s.replenish()
}

// settle takes the rest of what the peer has sent, and gives up on what was lost.
func (s *Session) settle(ctx context.Context, theirs tally) error {
	due, patience := theirs.Sent+theirs.WarmUp, s.lossPatience()
	if s.Options.reliable() {
		patience = s.config.Timeout
	} else if s.received == 0 {
		patience *= 5 // a slow start is likelier than the loss of everything, which fails the run
	}
	for s.received < due {
		quiet, cancel := context.WithTimeout(ctx, patience)
		err := s.absorbSome(quiet)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) {
			break
		} else if err != nil {
			return err
		}
	}
	if s.received > due || s.received < due && s.Options.reliable() {
		return fmt.Errorf("%s sent %d messages, but %d arrived", s.control.peer, due, s.received)
	}
	return nil
}
