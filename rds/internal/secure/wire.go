package secure

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/weft-rdma/weft/internal/sock"
)

// The record layer (RFC 8446, section 5).
const (
	recordAlert     = 21
	recordHandshake = 22

	headerLen     = 5
	maxPlaintext  = 16 << 10
	maxCiphertext = maxPlaintext + 256
	overhead      = headerLen + 1 + 16 // with the content type and the tag
)

const (
	bufferSize        = 256 << 10
	handshakeReadSize = 4 << 10 // small, since anybody may connect
)

type buffer [bufferSize]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// A wire is the connection that crypto/tls sees. Once detached, it only moves
// bytes to and from memory, so that one system call serves many records.
type wire struct {
	net.Conn
	detached bool
	in       inbound
	out      outbound
}

// Read never crosses the end of a record. So crypto/tls holds no ciphertext
// that it has yet to decrypt, and inbound knows all that is buffered.
func (w *wire) Read(p []byte) (int, error) {
	in := &w.in
	if w.detached && !in.hasRecord() {
		return 0, syscall.EAGAIN // crypto/tls survives an error that is Temporary
	}
	for len(in.held) == 0 || in.left == 0 && len(in.held) < headerLen {
		if err := in.await(w.Conn); err != nil {
			return 0, err
		}
	}
	if in.left == 0 {
		if !in.heard && !LooksLikeTLS(in.held) {
			return 0, errPlainPeer
		}
		in.heard, in.left = true, recordLen(in.held)
		in.unread = in.left - overhead
	}
	n := copy(p, in.held[:min(in.left, len(in.held))])
	in.held, in.left = in.held[n:], in.left-n
	return n, nil
}

func (w *wire) Write(p []byte) (int, error) {
	if w.detached {
		return len(p), w.out.add(p)
	}
	return w.Conn.Write(p)
}

// recordLen includes the header. An oversized record ends there, for crypto/tls to refuse at once.
func recordLen(header []byte) int {
	if n := int(binary.BigEndian.Uint16(header[3:])); n <= maxCiphertext {
		return headerLen + n
	}
	return headerLen
}

// An inbound is ciphertext on its way to crypto/tls. It belongs to the reader.
type inbound struct {
	held   []byte
	pooled *buffer // what held is part of, if not nil
	left   int     // bytes of the current record that crypto/tls has yet to take
	unread int     // plain text of the current record not yet delivered; too high if it was padded
	heard  bool    // the peer began as TLS does
}

// hasRecord reports whether held reaches the end of a record.
func (in *inbound) hasRecord() bool {
	if in.left > 0 {
		return len(in.held) >= in.left
	}
	return len(in.held) >= headerLen && len(in.held) >= recordLen(in.held)
}

// ready reports whether crypto/tls can get on without more from the socket.
func (in *inbound) ready() bool { return in.left == 0 && in.unread > 0 || in.hasRecord() }

// delivered notes that crypto/tls returned n bytes when asked for more or as many.
func (in *inbound) delivered(n, asked int) {
	if in.unread -= n; n < asked && in.left == 0 {
		in.unread = 0
	}
}

// await blocks until more has arrived.
func (in *inbound) await(r io.Reader) error {
	space := make([]byte, handshakeReadSize)
	kept := copy(space, in.held)
	n, err := io.ReadAtLeast(r, space[kept:], 1)
	in.held = space[:kept+n]
	return err
}

// receive makes one system call, and reports whether that emptied the socket.
// What is held must be less than a record.
func (in *inbound) receive(s sock.Socket) (drained bool, err error) {
	if in.pooled == nil {
		in.pooled = buffers.Get().(*buffer)
	}
	kept := copy(in.pooled[:], in.held)
	n, err := s.Read(in.pooled[kept:])
	in.held = in.pooled[:kept+n]
	if errors.Is(err, io.EOF) && kept+in.left > 0 {
		err = io.ErrUnexpectedEOF
	}
	return kept+n < bufferSize, err
}

// release gives up the buffer if it is empty.
func (in *inbound) release() {
	if len(in.held) == 0 {
		if in.pooled != nil {
			buffers.Put(in.pooled)
		}
		in.held, in.pooled = nil, nil
	}
}

var errKeyUpdateFlood = errors.New("the peer keeps asking for TLS key updates, and does not read the answers")

// An outbound is ciphertext on its way to the socket. The reader adds to it too:
// alerts, and answers to key updates.
type outbound struct {
	socket     sock.Socket
	backlogged atomic.Bool

	mu         sync.Mutex // taken inside crypto/tls's locks
	pooled     *buffer    // nil while nothing is kept
	start, end int
	corked     bool // the writer is adding records, and will send them
	err        error
}

func (o *outbound) add(record []byte) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.err == nil && len(record) > bufferSize-o.end {
		o.err = errKeyUpdateFlood // a batch leaves room for thousands
	}
	if o.err != nil {
		return o.err
	}
	if o.pooled == nil {
		o.pooled = buffers.Get().(*buffer)
	}
	o.end += copy(o.pooled[o.end:], record)
	if !o.corked {
		o.sendLocked()
	}
	return o.err
}

// flush sends what it can. If that is all, and cork is set, further records wait for the next flush.
func (o *outbound) flush(cork bool) (done bool, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.sendLocked()
	done = o.pooled == nil && o.err == nil
	o.corked = cork && done
	return done, o.err
}

func (o *outbound) sendLocked() {
	if o.pooled == nil {
		return
	}
	if o.err == nil {
		var n int
		n, o.err = o.socket.Send(o.pooled[o.start:o.end])
		o.start += n
	}
	if o.start == o.end || o.err != nil {
		buffers.Put(o.pooled)
		o.pooled, o.start, o.end = nil, 0, 0
	}
	o.backlogged.Store(o.pooled != nil)
}
