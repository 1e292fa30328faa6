package transfer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/weft-rdma/weft/rds"
)

// datagramSize is large enough to make the cost per datagram vanish, and small enough to stay in the cache.
const datagramSize = 256 << 10

type sender struct {
	link
	accepted chan struct{}
	sent     atomic.Uint64
	ended    atomic.Bool
}

// Send streams input to the receiver at dst and returns how many bytes it sent.
// The error is nil only if the receiver confirmed that it wrote them all. Input
// is not touched until the receiver accepts; after a failure, one Read may still be in progress.
func Send(ctx context.Context, e *Endpoint, dst netip.AddrPort, input io.Reader) (uint64, error) {
	defer e.Close()
	s := &sender{link: link{Endpoint: e, peer: dst, stream: streamID(rand.Uint64())}, accepted: make(chan struct{})}
	ctx, finish := context.WithCancelCause(ctx)
	defer finish(nil)
	go func() { finish(s.awaitVerdict()) }()
	go func() {
		if err := s.open(ctx); err != nil {
			finish(err)
			return
		}
		go func() { finish(s.watch(ctx, kindSenderAlive)) }()
		if err := s.copyFrom(ctx, input); err != nil {
			finish(err)
		}
	}()
	<-ctx.Done()
	err := context.Cause(ctx)
	if errors.Is(err, errComplete) {
		return s.sent.Load(), nil
	}
	s.sendFailure(ctx, kindSenderFailed, err)
	return s.sent.Load(), err
}

func (s *sender) open(ctx context.Context) error {
	if err := s.send(frame{kind: kindOpen}); err != nil {
		return err
	}
	select {
	case <-s.accepted:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(s.timeout):
		// If the request never arrived, RDS is giving up about now too, and knows why.
		ctx, cancel := context.WithTimeout(ctx, farewellTimeout)
		defer cancel()
		if report, ok := errors.AsType[*rds.DeliveryError](s.conn.Flush(ctx)); ok {
			return peerError{fmt.Errorf("no receiver answered at %v: %w; is weft recv running there?", s.peer, report.Err)}
		}
		return peerError{fmt.Errorf("no receiver answered at %v within %v; start weft recv there, or raise --timeout", s.peer, s.timeout)}
	}
}

// copyFrom sends each read as it comes, so that a slow input is not held back.
func (s *sender) copyFrom(ctx context.Context, input io.Reader) error {
	datagram := make([]byte, datagramSize)
	for {
		n, readErr := input.Read(datagram[headerLen:])
		if ctx.Err() != nil {
			return context.Cause(ctx) // Ctrl-C also ends a pipeline's producer, and that is not the input's end
		}
		if n > 0 {
			frame{kind: kindData, stream: s.stream, position: s.sent.Load()}.append(datagram[:0])
			if _, err := s.conn.WriteToAddrPort(datagram[:headerLen+n], s.peer); err != nil {
				return s.lost(ctx, err)
			}
			s.sent.Add(uint64(n))
		}
		if errors.Is(readErr, io.EOF) {
			s.ended.Store(true)
			return s.lost(ctx, s.send(frame{kind: kindEnd, position: s.sent.Load()}))
		}
		if readErr != nil {
			return readErr
		}
	}
}

// awaitVerdict reads what the receiver says until that settles the transfer.
func (s *sender) awaitVerdict() error {
	buf := make([]byte, headerLen+maxReasonLen)
	for accepted := false; ; {
		f, src, err := s.readFrame(buf)
		switch {
		case err != nil:
			return err
		case src != s.peer || f.stream != s.stream:
		case f.kind == kindAccept && !accepted:
			accepted = true
			close(s.accepted)
		case f.kind == kindRefuse:
			return peerError{fmt.Errorf("%v refused the stream: %s", s.peer, f.reason())}
		case f.kind == kindReceiverFailed:
			return peerError{fmt.Errorf("the receiver failed: %s", f.reason())}
		case f.kind == kindConfirm && s.ended.Load() && f.position == s.sent.Load():
			return errComplete
		case f.kind == kindConfirm:
			return fmt.Errorf("the receiver confirmed %d bytes, which is not the whole stream", f.position)
		}
	}
}
