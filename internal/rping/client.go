package rping

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/verbs"
)

// grace is how long an interrupted client waits for the ping in flight, so that
// the server sees an orderly end.
const grace = time.Second

var errInterrupted = errors.New("interrupted while waiting for the server")

// A Client pings one server.
type Client struct {
	Options
	From  netip.Addr // by default the routing table decides
	Size  int
	Count uint64 // 0 for no end
}

// Run pings the server at "host:port" until the count is reached or ctx ends,
// neither of which is an error.
func (c Client) Run(ctx context.Context, server string) (Result, error) {
	if c.Size < MinSize || c.Size > MaxSize {
		return Result{}, fmt.Errorf("the size (-S) is %d; choose from %d to %d", c.Size, MinSize, MaxSize)
	}
	s := &session{Options: c.Options}
	if err := c.dial(ctx, s, server); err != nil {
		return Result{}, err
	}
	return s.run(context.WithoutCancel(ctx), func(patient context.Context) error {
		defer context.AfterFunc(ctx, func() { time.AfterFunc(grace, func() { s.watchdog.Stop(errInterrupted) }) })()
		for ctx.Err() == nil && (c.Count == 0 || s.result.Pings < c.Count) {
			if err := s.ping(patient); err != nil {
				return err
			}
		}
		return nil
	})
}

func (c Client) dial(ctx context.Context, s *session, server string) error {
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	params := s.params(2*c.Size, verbs.LocalWrite|verbs.RemoteRead|verbs.RemoteWrite)
	_, err := cm.Config{Device: c.Device, LocalAddr: c.From}.Dial(ctx, server, params)
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("%w; start rping -s there first, and check -a and -p", err)
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("%w; no answer within %v (--timeout)", err, c.Timeout)
	}
	return err
}

func (s *session) ping(ctx context.Context) error {
	size := len(s.data.Bytes()) / 2
	source, sink := s.data.Bytes()[:size], s.data.Bytes()[size:]
	fill(source, s.result.Pings)
	for _, offset := range []int{0, size} {
		o := offer{addr: s.data.Addr() + uint64(offset), rkey: s.data.RKey(), size: uint32(size)}
		if err := s.send(ctx, o); err != nil {
			return err
		}
		if _, err := s.receive(ctx); err != nil {
			return err
		}
	}
	if s.Validate {
		if err := compare(sink, source); err != nil {
			return err
		}
	}
	s.show(sink)
	s.finishPing(2 * size)
	return nil
}
