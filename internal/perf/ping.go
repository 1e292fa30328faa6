package perf

import (
	"context"
	"errors"
	"iter"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/rds"
)

// A Ping is a series of round trips to the RDS node of one address.
type Ping struct {
	Dst      netip.Addr
	Count    uint          // 0 goes on until the context ends
	Interval time.Duration // from the start of one to the start of the next
	Timeout  time.Duration // for each answer
}

// ErrNoAnswer is the outcome of a ping that outlasted its timeout.
var ErrNoAnswer = errors.New("no answer")

// Run sends one ping at a time and yields each outcome. One that ctx cuts short has none.
func (p Ping) Run(ctx context.Context, conn *rds.Conn) iter.Seq2[time.Duration, error] {
	return func(yield func(time.Duration, error) bool) {
		for sent := uint(1); ; sent++ {
			next := time.Now().Add(p.Interval)
			rtt, err := p.once(ctx, conn)
			if ctx.Err() != nil || !yield(rtt, err) || sent == p.Count || !sleep(ctx, time.Until(next)) {
				return
			}
		}
	}
}

func (p Ping) once(ctx context.Context, conn *rds.Conn) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, p.Timeout)
	defer cancel()
	rtt, err := conn.Ping(ctx, p.Dst)
	if err != nil && ctx.Err() != nil {
		return 0, ErrNoAnswer
	}
	return rtt, err
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
