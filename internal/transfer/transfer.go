// Package transfer moves one byte stream from [Send] to [Receive] over RDS.
//
// The sender opens the stream and waits to be accepted, sends the data, and
// ends it. The receiver confirms once it has written the last byte. RDS supplies
// order, repair and flow control. An end that fails says why; one that dies is
// found out because its peer keeps sending it small datagrams, which RDS reports
// as undeliverable. An end that is merely slow is waited for without limit.
package transfer

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/rds"
)

const (
	// farewellTimeout bounds the attempt to tell the peer of a failure.
	farewellTimeout = time.Second
	// lastWordDelay lets a peer's last frame be read before its leaving counts as a failure.
	lastWordDelay = 500 * time.Millisecond
)

// An Endpoint is the socket of one end. It serves one call of [Send] or [Receive], which closes it.
type Endpoint struct {
	conn    *rds.Conn
	timeout time.Duration
}

// Listen binds addr. A peer that is absent or unreachable is waited for as long as config.Timeout, which must be positive.
func Listen(addr netip.AddrPort, config rds.Config) (*Endpoint, error) {
	conn, err := config.Listen(addr.String())
	if err != nil {
		return nil, err
	}
	return &Endpoint{conn: conn, timeout: config.Timeout}, nil
}

// Addr returns the bound address.
func (e *Endpoint) Addr() netip.AddrPort { return e.conn.LocalAddrPort() }

// Close releases the socket at once, dropping what is still queued.
func (e *Endpoint) Close() {
	expired, cancel := context.WithCancel(context.Background())
	cancel()
	_ = e.conn.Shutdown(expired)
}

// readFrame returns the next frame, passing over datagrams that are none. Its body aliases buf.
func (e *Endpoint) readFrame(buf []byte) (frame, netip.AddrPort, error) {
	for {
		n, src, err := e.conn.ReadFromAddrPort(buf)
		if errors.Is(err, rds.ErrTruncated) {
			continue
		}
		if err != nil {
			return frame{}, src, err
		}
		if f, ok := parseFrame(buf[:n]); ok {
			return f, src, nil
		}
	}
}

// A link is an endpoint's tie to its one peer.
type link struct {
	*Endpoint
	peer   netip.AddrPort
	stream streamID
}

func (l link) send(f frame) error {
	f.stream = l.stream
	_, err := l.conn.WriteToAddrPort(f.append(nil), l.peer)
	return err
}

// sendLast sends a final frame and gives it some time to arrive. Nothing is left to do if it does not.
func (l link) sendLast(ctx context.Context, f frame, patience time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = l.conn.SetWriteDeadline(time.Now()) })()
	if l.send(f) == nil {
		_ = l.conn.Flush(ctx)
	}
}

// sendFailure tells the peer why this end gives up, unless the peer is the reason.
func (l link) sendFailure(ctx context.Context, k kind, cause error) {
	if _, byPeer := errors.AsType[peerError](cause); !byPeer {
		reason := frame{body: []byte(cause.Error())}.reason()
		l.sendLast(context.WithoutCancel(ctx), frame{kind: k, body: []byte(reason)}, farewellTimeout)
	}
}

// watch returns when ctx ends or the peer is gone. RDS notices a dead peer only while it has something to deliver.
func (l link) watch(ctx context.Context, alive kind) error {
	beat := frame{kind: alive, stream: l.stream}.append(nil)
	ticker := time.NewTicker(min(max(l.timeout/4, time.Millisecond), time.Second))
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-ticker.C:
		}
		_, err := l.conn.TryWrite(beat, l.peer)
		if err != nil && !errors.Is(err, syscall.ENOBUFS) && !errors.Is(err, syscall.EAGAIN) {
			return l.lost(ctx, err)
		}
	}
}

// lost explains a failed write. A peer that left on purpose has said so first, and then ctx ends meanwhile.
func (l link) lost(ctx context.Context, cause error) error {
	if _, undelivered := errors.AsType[*rds.DeliveryError](cause); !undelivered {
		return cause
	}
	select {
	case <-ctx.Done():
	case <-time.After(lastWordDelay):
	}
	return peerError{fmt.Errorf("lost contact with %v: %w", l.peer, cause)}
}

// A peerError is a failure that the peer caused, and so need not be told of.
type peerError struct{ error }

func (e peerError) Unwrap() error { return e.error }

// errComplete ends the context of a transfer that succeeded.
var errComplete = errors.New("transfer complete")
