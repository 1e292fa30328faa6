package iwarp

import (
	"fmt"

	"github.com/weft-rdma/weft/internal/wire/mpa"
)

// A flusher is a link as a task for the engine.
type flusher Link

func (f *flusher) Run() { (*Link)(f).catchUp(true) }

// write gives the kernel what it has room for, and reports whether that was anything. It needs mu.
func (l *Link) write() bool {
	o := &l.out
	if o.closing || o.buf.len() == 0 {
		return false
	}
	mpa.Checksum(o.buf.bytes()[o.buf.len()-o.unsummed:])
	o.unsummed = 0
	n, err := l.tcp.Send(o.buf.bytes())
	if err != nil {
		l.cut(err)
		return true
	}
	if o.buf.start += n; o.buf.len() == 0 {
		o.buf.start, o.buf.end = 0, 0
	}
	o.burst.Wrote()
	l.expectAnswer()
	l.setStalled(o.buf.len() > 0)
	return n > 0
}

func (l *Link) setStalled(stalled bool) {
	if stalled == l.out.stalled {
		return
	}
	if l.out.stalled = stalled; !stalled {
		l.engine.Writable.Ignore(l.tcp.FD())
	} else if err := l.engine.Writable.Watch(l.tcp.FD(), l.onWritable); err != nil {
		l.cut(fmt.Errorf("cannot watch the socket: %w", err))
	}
}

func (l *Link) writable() { l.catchUp(false) }

// settle frees an empty buffer, and sees to it that whatever is left to do gets done. It needs mu.
func (l *Link) settle() {
	o := &l.out
	if o.closing {
		return
	}
	if o.buf.len() == 0 {
		o.buf.release()
	}
	due := o.buf.len() > 0 || o.mayResume()
	if due != l.due.Load() {
		l.due.Store(due)
	}
	if due && !o.stalled && !o.scheduled && !l.source.LeaveToCallers() {
		o.scheduled = true
		l.engine.Later((*flusher)(l))
	}
}

func (o *output) mayResume() bool { return o.refused && !o.stalled && !o.gated && !o.muted }

// catchUp does the writing that was put off, resumes the owner, and reports whether it did either.
func (l *Link) catchUp(asTask bool) bool {
	o := &l.out
	l.mu.Lock()
	if asTask {
		o.scheduled = false
	}
	wrote := l.write()
	resume := o.mayResume()
	if resume {
		o.refused = false
	}
	l.settle()
	l.mu.Unlock()
	if resume {
		l.owner.Resume()
	}
	return wrote || resume
}

// noteFirstFPDU lets a responder speak.
func (l *Link) noteFirstFPDU() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.out.peerSpoke, l.out.gated = true, false
	l.settle()
}

// cut ends the connection from this side. The receiving half then delivers what
// has arrived, finds the end of the stream, and reports the failure. It needs mu.
func (l *Link) cut(failure error) {
	o := &l.out
	if o.failure == nil {
		o.failure = failure
	}
	o.muted, o.buf.start, o.unsummed = true, o.buf.end, 0
	l.setStalled(false)
	l.tcp.Cut()
}
