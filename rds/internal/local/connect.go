package local

import (
	"errors"
	"net"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/rds/internal/flow"
)

// This file is a sender's goroutine, which finds the receiver and then listens for its doorbell.

func (s *sender) run() {
	deadline := clock.Now() + s.Timeout
	var backoff flow.Backoff
	for s.ctx.Err() == nil {
		s.mu.Lock()
		accepted := s.Accepted
		s.mu.Unlock()
		obstacle := s.connectAndServe()
		left := deadline - clock.Now()
		s.mu.Lock()
		switch {
		case left <= 0:
			s.Abandon(flow.GaveUp(s.Timeout, obstacle))
		case s.DropUnbound && errors.Is(obstacle, flow.ErrUnbound) && accepted > 0 && accepted == s.Accepted:
			s.Abandon(obstacle) // all of them were written before the port was found unbound
		}
		s.mu.Unlock()
		select {
		case <-time.After(min(left, backoff.Next(flow.MaxRetryDelay))):
		case <-s.ctx.Done():
		}
	}
}

// connectAndServe returns why it could not connect, or nil after the flow's end.
func (s *sender) connectAndServe() error {
	c, err := shm.Dial(name(s.Dst))
	if errors.Is(err, syscall.ECONNREFUSED) {
		return flow.ErrUnbound
	} else if err != nil {
		return err
	}
	bell := shm.NewDoorbell(c)
	defer bell.Close()
	s.mu.Lock()
	ended := s.HasEnded()
	s.bell = bell
	s.mu.Unlock()
	if ended {
		return nil
	}
	if err := s.handshake(c); err != nil {
		return err
	}
	for alive := true; alive; {
		alive = bell.Wait()
		s.mu.Lock()
		if s.update(); !alive {
			s.Abandon(flow.ErrPeerGone)
		}
		s.mu.Unlock()
	}
	return nil
}

// handshake has no time limit: a process that holds the port is alive.
func (s *sender) handshake(c *net.UnixConn) error {
	if _, err := c.Write([]byte(helloPrefix + s.Src.String())); err != nil {
		return flow.ErrUnbound
	}
	mem, err := shm.Receive(c, ring.ControlSize+ring.MaxSize+answerRingBytes)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	records, answers := splitRings(mem)
	if s.ring, err = ring.NewWriter(records); err != nil || s.HasEnded() {
		shm.Unmap(mem)
		return err
	}
	s.answers, _ = ring.NewReader(answers) // the size is valid, since the first one was
	s.mem, s.Reachable = mem, true
	s.update()
	return nil
}
