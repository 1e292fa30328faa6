package iwarp

import (
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/wire/mpa"
	"github.com/weft-rdma/weft/internal/wire/rdmap"
)

// input is the receiving half of a link.
//
// Between drains it holds a buffer only for FPDUs that are incomplete, or that a
// full round had no room for: 4 KiB for up to that many bytes, and 256 KiB for more.
type input struct {
	buf     buffer
	decoder decoder
	begun   bool // an FPDU has arrived
	watched bool
	ended   bool
	serve   func()
}

func (in *input) holdsFPDU() bool { return in.buf.len() >= mpa.NextLen(in.buf.bytes()) }

// A receiver is a link as a [link.Input].
type receiver Link

func (rc *receiver) Drain(r *link.Round) (found, buffered bool) {
	l, in := (*Link)(rc), &rc.in
	if l.due.Load() {
		found = l.catchUp(false)
	}
	if in.ended || !l.started.Load() {
		return found, false
	}
	if r.Full() {
		return found, in.holdsFPDU()
	}
	var end *ending
	if !in.holdsFPDU() {
		in.buf.ensure(largeBuffer / 2)
		n, err := l.tcp.Read(in.buf.room())
		if in.buf.end += n; err != nil {
			end = l.lost(err)
		}
		found = found || n > 0
	}
	if in.holdsFPDU() {
		found, end = true, l.deliver(r)
	}
	if end != nil {
		l.finish(end)
		return true, false
	}
	if buffered = in.holdsFPDU(); !buffered {
		in.buf.trim()
	}
	return found, buffered
}

// deliver passes the whole FPDUs in the buffer to the owner, until the round is full.
func (l *Link) deliver(r *link.Round) (end *ending) {
	in := &l.in
	if !l.heard.Load() {
		l.heard.Store(true)
	}
	l.owner.Enter()
	if !in.begun {
		in.begun = true
		l.noteFirstFPDU()
	}
	b := in.buf.bytes()
	for end == nil && len(b) >= mpa.NextLen(b) && !r.Full() {
		segment, rest, err := mpa.ParseFPDU(b)
		if err != nil {
			end = breach(rdmap.BadCRC, "%v", err)
			break
		}
		b = rest
		var payload []byte
		var act action
		switch payload, act, end = in.decoder.decode(segment); {
		case end != nil:
			end.culprit.Set(segment)
		case act == pass:
			l.owner.Receive(r, l, &in.decoder.packet, payload)
		case act == answer:
			l.Tell(&in.decoder.packet)
		}
	}
	l.owner.Leave(r)
	in.buf.start = in.buf.end - len(b)
	return end
}

// lost is the ending for an error from the socket.
func (l *Link) lost(err error) *ending {
	l.mu.Lock()
	// A write may have taken the real error. EPIPE only says that the peer closed first.
	if failure := l.out.failure; failure != nil && !errors.Is(failure, syscall.EPIPE) {
		err = failure
	}
	l.mu.Unlock()
	end := &ending{Break: link.Break{Status: provider.StatusRetryExceeded}}
	switch in := &l.in; {
	case errors.Is(err, io.EOF) && (in.buf.len() > 0 || in.decoder.midRequest || in.decoder.midResponse):
		end.Cause = "the peer closed the connection in the middle of a message; it probably exited or was killed"
	case errors.Is(err, io.EOF):
		end.Cause, end.Orderly = "the peer closed the connection", true
	case errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		end.Cause = "the connection was reset; the peer probably exited or was killed"
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, errSilent):
		end.Cause = errSilent.Error()
	default:
		end.Cause = "the connection failed: " + err.Error()
	}
	return end
}

// finish tells the owner that the link has ended, and winds it up.
func (l *Link) finish(end *ending) {
	l.in.ended = true
	(*receiver)(l).Unwatch()
	if end.breach {
		l.terminate(end.cause, &end.culprit)
	}
	l.mu.Lock()
	l.out.muted = true
	// The owner may close the engine as soon as it is told. The lock orders this
	// with a Detach, and so with the engine's wait that follows one.
	l.engine.Running.Add(1)
	defer l.engine.Running.Done()
	l.mu.Unlock()
	l.owner.Broken(l, &end.Break)
	l.Detach(l.owner)
}

// Watch always succeeds, since the poller keeps calling while the socket holds anything.
func (rc *receiver) Watch() bool {
	l, in := (*Link)(rc), &rc.in
	if in.watched || in.ended || !l.started.Load() {
		return true
	}
	if in.serve == nil {
		in.serve = l.source.Serve
	}
	in.watched = true
	if err := l.engine.Readable.Watch(l.tcp.FD(), in.serve); err != nil {
		l.finish(l.lost(fmt.Errorf("cannot watch the socket: %w", err)))
	}
	return true
}

func (rc *receiver) Unwatch() bool {
	if rc.in.watched {
		rc.in.watched = false
		rc.engine.Readable.Ignore(rc.tcp.FD())
	}
	return true
}
