package local

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/sock"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
)

var (
	errNoNode     = errors.New("no Weft process has that address bound")
	errUnanswered = errors.New("the process that hosts the address has not answered")
)

func pingName(addr netip.Addr) string { return name(netip.AddrPortFrom(addr, wire.PingPort)) }

// AnswerPings answers this host's pings to addr until stop is called.
func AnswerPings(addr netip.Addr) (stop func()) {
	l, err := shm.Listen(pingName(addr))
	if err != nil {
		return func() {} // whoever holds the name answers
	}
	go sock.Serve(l.AcceptUnix, func(c *net.UnixConn) {
		shm.NewDoorbell(c).Ring()
		c.Close()
	})
	return func() { l.Close() }
}

// Ping waits for an answer from the process that hosts a local address.
func Ping(ctx context.Context, addr netip.Addr, timeout time.Duration) error {
	attempts, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var backoff flow.Backoff
	for {
		obstacle := pingOnce(attempts, addr)
		if obstacle == nil {
			return nil
		}
		select {
		case <-time.After(backoff.Next(flow.MaxRetryDelay)):
		case <-attempts.Done():
			if ctx.Err() != nil {
				return fmt.Errorf("%w: %w", context.Cause(ctx), obstacle)
			}
			return flow.GaveUp(timeout, obstacle)
		}
	}
}

func pingOnce(ctx context.Context, addr netip.Addr) error {
	c, err := shm.Dial(pingName(addr))
	if err != nil {
		return errNoNode
	}
	bell := shm.NewDoorbell(c)
	defer bell.Close()
	defer context.AfterFunc(ctx, bell.Close)()
	if !bell.Wait() {
		return errUnanswered
	}
	return nil
}
