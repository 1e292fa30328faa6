package secure

import (
	"errors"
	"sync"
	"syscall"

	"github.com/weft-rdma/weft/internal/sock"
)

// batchSize is the plain text of one system call: whole records, and at least
// what a caller gathers for one write, so that this is not split in two.
const batchSize = (sock.GatherBytes + maxPlaintext - 1) / maxPlaintext * maxPlaintext

var stages = sync.Pool{New: func() any { return new([maxPlaintext]byte) }}

// A Stream is a TLS connection that never blocks. One goroutine may call Read and
// Buffered while another calls the rest. The socket stays the caller's to close.
type Stream struct {
	conn   *Conn
	socket sock.Socket
	in     *inbound
	out    *outbound

	readErr  error
	reported bool // Read has returned readErr
}

// Read returns all that is at hand and fits, or 0 and no error if there is
// nothing. An error comes alone, after the last whole record: io.EOF, or
// io.ErrUnexpectedEOF if the connection ended within one.
func (s *Stream) Read(p []byte) (n int, _ error) {
	defer s.in.release()
	for drained := false; n < len(p) && s.readErr == nil; {
		switch {
		case s.in.ready():
			got, err := s.conn.Read(p[n:])
			if n += got; err != nil && !errors.Is(err, syscall.EAGAIN) {
				s.readErr = err
			}
		case drained:
			return n, nil
		default:
			drained, s.readErr = s.in.receive(s.socket)
		}
	}
	if n > 0 || s.readErr == nil {
		return n, nil
	}
	s.reported = true
	return 0, s.readErr
}

// Buffered reports whether Read may have something to return even if the socket is not readable.
func (s *Stream) Buffered() bool {
	if s.readErr != nil {
		return !s.reported
	}
	return s.in.ready()
}

// Write encrypts and sends a prefix of v, and returns its length. Ciphertext that
// the kernel has no room for is kept, at most 256 KiB, and nothing more is taken
// until it has gone. So even after taking all of v, the stream may be [Stream.Backlogged].
func (s *Stream) Write(v sock.Vector) (taken int, err error) {
	stage := stages.Get().(*[maxPlaintext]byte)
	defer stages.Put(stage)
	for rest := (cursor{v: v}); ; {
		more := rest.more()
		if done, err := s.out.flush(more); !done || !more {
			return taken, err
		}
		for limit := taken + batchSize; taken < limit && rest.more(); {
			n, err := s.conn.Write(rest.record(stage))
			if taken += n; err != nil {
				_, _ = s.Flush() // there may be an alert to send
				return taken, err
			}
		}
	}
}

// Flush sends kept ciphertext, and reports whether all of it has gone.
func (s *Stream) Flush() (done bool, err error) { return s.out.flush(false) }

// Backlogged reports whether ciphertext is kept, for Flush to send once the socket is writable.
func (s *Stream) Backlogged() bool { return s.out.backlogged.Load() }

// A cursor cuts a vector into records.
type cursor struct {
	v       sock.Vector // the segments after this one
	segment []byte
}

func (c *cursor) more() bool {
	for len(c.segment) == 0 && len(c.v) > 0 {
		c.segment, c.v = c.v.Segment(0), c.v[1:]
	}
	return len(c.segment) > 0
}

// record returns the next record's plain text, which it joins in stage only if that spans segments.
func (c *cursor) record(stage *[maxPlaintext]byte) (text []byte) {
	if n := min(len(c.segment), maxPlaintext); n == maxPlaintext || len(c.v) == 0 {
		text, c.segment = c.segment[:n], c.segment[n:]
		return text
	}
	filled := 0
	for filled < maxPlaintext && c.more() {
		n := copy(stage[filled:], c.segment)
		c.segment, filled = c.segment[n:], filled+n
	}
	return stage[:filled]
}
