package session

import (
	"net/netip"
	"time"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

// An Offer is a waiting reader's buffer, into which one datagram for its socket
// may go directly. Call [Session.Withdraw] before the reader leaves with none.
type Offer struct {
	Inbox   *inbox.Inbox
	Message inbox.Message
	Taken   bool
}

func (o *Offer) isFor(in *inbox.Inbox) bool { return o != nil && !o.Taken && o.Inbox == in }

// input is the progress through the message that is arriving.
type input struct {
	header    [wire.HeaderLen]byte // one that came in parts
	headerLen int
	lastAt    time.Duration
	flooded   bool

	// While inBody, the header has been acted on and the payload is due.
	inBody       bool
	size, filled int
	consume      func(*Session, []byte) error // if set, takes it piece by piece
	finish       func(*Session) error         // called when it is complete; if neither is set, it is discarded
	to           *inbox.Inbox                 // nil unless it is a datagram
	from         netip.AddrPort
	cookie       wire.Cookie

	// It goes to one of these, chosen when its first byte is at hand.
	offer    *Offer
	assembly inbox.Assembly
}

func (in *input) midFrame() bool { return in.inBody || in.headerLen > 0 }

func (in *input) reset() {
	in.assembly.Discard()
	*in = input{}
}

// expect announces a payload of size bytes. A nil finish discards it.
func (in *input) expect(size int, finish func(*Session) error) {
	in.inBody, in.size, in.filled, in.consume, in.finish, in.to = true, size, 0, nil, finish, nil
}

func discard(*Session, []byte) error { return nil }

// expectDatagram announces a payload that finish will pass to place.
func (in *input) expectDatagram(size int, from netip.AddrPort, to *inbox.Inbox, finish func(*Session) error) {
	in.expect(size, finish)
	in.from, in.to, in.cookie = from, to, 0
}

// Input consumes all of b. After any error but ErrFlood, drop the connection.
// offer may be nil.
func (s *Session) Input(now time.Duration, b []byte, offer *Offer) error {
	s.now, s.in.lastAt = now, now
	for len(b) > 0 {
		var err error
		if s.in.inBody {
			b, err = s.inputBody(b, offer)
		} else {
			b, err = s.inputHeader(b, offer)
		}
		if err != nil {
			return err
		}
	}
	return s.afterInput()
}

func (s *Session) inputBody(b []byte, offer *Offer) (rest []byte, err error) {
	n := min(len(b), s.Awaited())
	if s.in.consume == nil {
		copy(s.Body(offer), b)
	} else if err := s.in.consume(s, b[:n]); err != nil {
		return nil, err
	}
	return b[n:], s.advance(n)
}

func (s *Session) inputHeader(b []byte, offer *Offer) (rest []byte, err error) {
	need := wire.HeaderLen
	if s.speaking == Weft {
		need = wire.FrameLen
		if s.in.headerLen == 0 {
			if b = s.passRun(s.placeRun(b, offer)); len(b) == 0 {
				return nil, nil
			}
		}
	}
	n := copy(s.in.header[s.in.headerLen:need], b)
	if s.in.headerLen += n; s.in.headerLen < need {
		return nil, nil
	}
	s.in.headerLen = 0
	if s.speaking == Weft {
		err = s.receiveFrame(s.in.header[:need])
	} else {
		err = s.receiveHeader(s.in.header[:need])
	}
	if err == nil && s.in.inBody {
		err = s.advance(0) // the payload may be empty
	}
	return b[n:], err
}

func (s *Session) afterInput() error {
	s.tellGuests()
	if s.in.midFrame() {
		s.checkBy(s.now + time.Second)
	}
	switch {
	case s.out.control.Len().Bytes+s.out.queuedControl+s.linux.notices.Len()*wire.HeaderLen > maxControl:
		return errNotReading
	case s.in.flooded:
		return ErrFlood
	}
	return nil
}

// PayloadSize returns the length of the current payload, or else of the last one, if it has a Body.
func (s *Session) PayloadSize() int {
	if s.in.consume != nil {
		return 0
	}
	return s.in.size
}

// Awaited returns how many bytes of the current payload have yet to arrive.
func (s *Session) Awaited() int { return s.in.size - s.in.filled }

// Body returns where the Awaited bytes belong, or nil if they must be passed to Input.
func (s *Session) Body(offer *Offer) []byte {
	in := &s.in
	if in.finish == nil || in.consume != nil {
		return nil
	}
	if in.offer == nil && !in.assembly.Exists() {
		if in.suits(offer) {
			in.offer = offer
		} else {
			in.assembly = inbox.NewAssembly(in.size)
		}
	}
	if in.offer != nil {
		return in.offer.Message.Buf[in.filled:in.size]
	}
	return in.assembly.Payload()[in.filled:]
}

func (in *input) suits(offer *Offer) bool {
	if !offer.isFor(in.to) || len(offer.Message.Buf) < in.size {
		return false
	}
	in.to.Mu.Lock()
	defer in.to.Mu.Unlock()
	return in.to.Empty()
}

// Filled records that n bytes were read into Body. Its errors are Input's.
func (s *Session) Filled(now time.Duration, n int) error {
	s.now, s.in.lastAt = now, now
	if err := s.advance(n); err != nil {
		return err
	}
	return s.afterInput()
}

func (s *Session) advance(n int) (err error) {
	in := &s.in
	if in.filled += n; in.filled < in.size {
		return nil
	}
	in.inBody = false
	if in.finish != nil {
		err = in.finish(s)
	}
	in.offer = nil
	in.assembly.Discard()
	return err
}

// Borrowing reports whether part of a datagram lies in an offered buffer.
func (s *Session) Borrowing() bool { return s.in.offer != nil }

// Withdraw moves a partial datagram out of the offered buffer.
func (s *Session) Withdraw() {
	if in := &s.in; in.offer != nil {
		if in.filled > 0 {
			in.assembly = inbox.NewAssembly(in.size)
			copy(in.assembly.Payload(), in.offer.Message.Buf[:in.filled])
		}
		in.offer = nil
	}
}

// place hands the finished datagram to its socket, unless that has closed or
// its queue exceeds its limit by more than tolerance. It returns that excess.
func (s *Session) place(tolerance int) (placed bool, excess int) {
	in := &s.in
	in.to.Mu.Lock()
	defer in.to.Mu.Unlock()
	switch excess = in.to.Excess(); {
	case in.to.Closed():
		return false, 0
	case in.offer != nil:
		m := &in.offer.Message
		in.offer.Taken, m.N, m.Addr, m.Cookie = true, in.size, in.from, in.cookie
		in.to.Reads++
	case excess > tolerance:
		return false, excess
	case in.assembly.Exists():
		in.to.Adopt(in.from, in.cookie, &in.assembly)
	default:
		in.to.Place(in.from, in.cookie, nil)
	}
	s.Received++
	return true, excess
}
