package transfer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
)

// maxRefused bounds the senders that can have a refusal queued for them.
const maxRefused = 64

type receiver struct {
	link
	buf     []byte
	written atomic.Uint64

	mu      sync.Mutex
	refused []netip.AddrPort // oldest first
}

// Receive writes the stream of the first sender to output, closes it, and
// returns how many bytes it wrote. The error is nil only if that was the whole
// stream. After a failure output is left open, and one Write may still be in progress.
func Receive(ctx context.Context, e *Endpoint, output io.WriteCloser) (uint64, error) {
	defer e.Close()
	r := &receiver{link: link{Endpoint: e}, buf: make([]byte, datagramSize)}
	if err := r.accept(ctx); err != nil {
		return 0, err
	}
	copying, finish := context.WithCancelCause(ctx)
	defer finish(nil)
	go func() { finish(r.watch(copying, kindReceiverAlive)) }()
	go func() { finish(r.copyTo(output)) }()
	<-copying.Done()
	r.dropRefusals()
	if err := context.Cause(copying); !errors.Is(err, errComplete) {
		r.sendFailure(ctx, kindReceiverFailed, err)
		return r.written.Load(), err
	}
	r.sendLast(ctx, frame{kind: kindConfirm, position: r.written.Load()}, r.timeout)
	return r.written.Load(), nil
}

// accept waits without limit for a sender, and ties the link to it.
func (r *receiver) accept(ctx context.Context) error {
	defer context.AfterFunc(ctx, r.Close)()
	for {
		f, src, err := r.readFrame(r.buf)
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			return err
		case f.kind == kindOpen:
			r.peer, r.stream = src, f.stream
			_ = r.conn.Cancel(src) // a refusal of its predecessor may have failed
			return r.send(frame{kind: kindAccept})
		}
		r.refuse(f, src, "the receiver was restarted and has lost the stream's beginning")
	}
}

func (r *receiver) copyTo(output io.WriteCloser) error {
	for {
		f, src, err := r.readFrame(r.buf)
		switch {
		case err != nil:
			return err
		case src == r.peer && f.stream != r.stream && f.kind == kindOpen:
			reason := "the sender was restarted in mid-stream"
			successor := link{Endpoint: r.Endpoint, peer: src, stream: f.stream}
			successor.sendLast(context.Background(), frame{kind: kindRefuse, body: []byte(reason)}, farewellTimeout)
			return peerError{errors.New(reason)}
		case src != r.peer:
			r.refuse(f, src, "it is busy with another sender")
		case f.stream != r.stream:
		case f.kind == kindSenderFailed:
			return peerError{fmt.Errorf("the sender failed: %s", f.reason())}
		case f.kind != kindData && f.kind != kindEnd:
		case f.position != r.written.Load():
			return fmt.Errorf("the stream jumps from byte %d to byte %d", r.written.Load(), f.position)
		case f.kind == kindEnd:
			// Some file systems report a full disk only now.
			if err := output.Close(); err != nil {
				return err
			}
			return errComplete
		default:
			n, err := output.Write(f.body)
			if r.written.Add(uint64(n)); err != nil {
				return err
			}
		}
	}
}

// refuse answers a sender that would otherwise wait. It never blocks, and a refusal that fails harms nobody else.
func (r *receiver) refuse(f frame, src netip.AddrPort, reason string) {
	if f.kind >= kindSenderFailed {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Contains(r.refused, src) {
		r.refused = append(r.refused, src)
	}
	if len(r.refused) > maxRefused {
		r.cancelOldestRefusal()
	}
	_, _ = r.conn.TryWrite(frame{kind: kindRefuse, stream: f.stream, body: []byte(reason)}.append(nil), src)
}

// dropRefusals keeps the final flush from waiting for senders that have left.
func (r *receiver) dropRefusals() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for len(r.refused) > 0 {
		r.cancelOldestRefusal()
	}
}

func (r *receiver) cancelOldestRefusal() {
	if oldest := r.refused[0]; oldest != r.peer {
		_ = r.conn.Cancel(oldest)
	}
	r.refused = r.refused[1:]
}
