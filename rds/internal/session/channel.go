package session

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/records"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
)

// A host passes frames between its connection and its guests by their ports, and
// acknowledges nothing. So all that is lost with it is a connection.

// ChannelWindow is how many bytes a guest may pass to a channel beyond those it has been credited for.
const ChannelWindow = 2 << 20

const (
	creditStep = 256 << 10

	// A guest that has this much waiting is not keeping up, and must not hold up the
	// connection. Its records are dropped, to be sent again when it has caught up.
	maxGuestBacklog = 32 << 20
)

var (
	relayedBytes = inspect.RDSCounters.New("relay_bytes")
	relayDrops   = inspect.RDSCounters.New("relay_drop_backlog")
	relayForged  = inspect.RDSCounters.New("relay_drop_not_owner")
)

var errOverdrawn = errors.New("the process sends more than its channel allows")

// A Guest is the far end of a [Channel]: the session of another process of this address.
type Guest interface {
	// Owns reports whether the process holds port.
	Owns(port uint16) bool
	// Deliver passes on bytes for that session's Input.
	Deliver(b []byte)
	// Backlog returns how many bytes the process has yet to take.
	Backlog() int
	// Credit lets it pass so many more bytes to Send.
	Credit(bytes int)
}

// guestState is what a host's session knows of its guests.
type guestState struct {
	channels []*Channel
	arriving *Channel   // that the current payload is for
	queuing  []*Channel // that have frames in output.queued
	senders  int        // that stand in for guests' flows to Linux
	owed     []*Sender  // those whose guests are owed an Ack
}

// A Channel is one guest's share of one connection.
type Channel struct {
	session *Session
	guest   Guest
	closed  bool
	missed  bool

	// The guest's flows, so that their other ends can be told if it dies.
	sending, receiving map[ports]uint32

	header    [wire.FrameLen]byte // of a frame that has come in part
	partial   *records.Chunk
	filled    int
	unpaid    int // bytes taken and not credited
	queued    int // of those, whole frames that wait for the connection
	creditDue int
}

// OpenChannel starts a guest on the current connection, with which the channel ends.
func (s *Session) OpenChannel(g Guest) *Channel {
	c := &Channel{session: s, guest: g, sending: map[ports]uint32{}, receiving: map[ports]uint32{}}
	s.guests.channels = append(s.guests.channels, c)
	return c
}

// Close ends the channel of a guest whose ports have all been lost.
func (c *Channel) Close() {
	c.session.guests.channels = slices.DeleteFunc(c.session.guests.channels, func(other *Channel) bool { return other == c })
	c.close()
}

func (c *Channel) close() {
	maps.DeleteFunc(c.session.pings, func(_ uint16, p ping) bool { return p.channel == c })
	if c.closed = true; c.partial != nil {
		c.partial.Release()
		c.partial = nil
	}
}

func (s *Session) closeChannels() {
	for _, c := range s.guests.channels {
		c.close()
	}
	s.guests.channels, s.guests.arriving, s.guests.queuing = nil, nil, nil
}

// PortLost ends the flows of a port that a guest no longer holds.
func (s *Session) PortLost(port uint16) {
	for _, c := range s.guests.channels {
		for _, key := range portsOf(c.sending, func(p ports) bool { return p.src == port }) {
			s.sendFrame(wire.Frame{Kind: wire.End, SrcPort: key.src, DstPort: key.dst, Flow: c.sending[key]})
			delete(c.sending, key)
		}
		for _, key := range portsOf(c.receiving, func(p ports) bool { return p.dst == port }) {
			s.refuse(wire.Frame{SrcPort: key.src, DstPort: key.dst, Flow: c.receiving[key]}, wire.Unknown)
			delete(c.receiving, key)
		}
	}
	if s.guests.senders > 0 {
		for _, key := range portsOf(s.senders, func(p ports) bool { return p.src == port }) {
			if sender := s.senders[key]; sender.guest != nil {
				s.End(sender, errGuestGone)
			}
		}
	}
	s.linuxPortChanged(port)
}

func portsOf[V any](flows map[ports]V, match func(ports) bool) (keys []ports) {
	for key := range maps.Keys(flows) {
		if match(key) {
			keys = append(keys, key)
		}
	}
	slices.SortFunc(keys, func(a, b ports) int { return int(a.src) + int(a.dst) - int(b.src) - int(b.dst) }) // one of the two is equal
	return keys
}

// note follows a flow through a frame that passes either way. It reports false if there are too many.
func note(flows map[ports]uint32, f *wire.Frame) bool {
	switch key := (ports{f.SrcPort, f.DstPort}); {
	case f.Kind == wire.Open || f.Kind == wire.Resume:
		if _, known := flows[key]; !known && len(flows) >= maxReceivers {
			return false
		}
		flows[key] = f.Flow
	case (f.Kind == wire.End || f.Kind == wire.Refuse) && flows[key] == f.Flow:
		delete(flows, key)
	}
	return true
}

// flowsOf returns the table that a frame belongs in.
func (c *Channel) flowsOf(f *wire.Frame, fromGuest bool) map[ports]uint32 {
	if fromSender := f.Kind < wire.Ack; fromSender == fromGuest {
		return c.sending
	}
	return c.receiving
}

// passToGuest reports whether a frame from the peer, of which b is the header, is for a guest.
func (s *Session) passToGuest(f wire.Frame, header []byte) bool {
	_, port := f.Route()
	c := s.host.Channel(port)
	if c == nil {
		return false
	}
	s.in.expect(f.Len()-wire.FrameLen, nil)
	if f.IsRecord() && c.isBehind() {
		relayDrops.Add(1)
		return true
	}
	if !note(c.flowsOf(&f, false), &f) {
		s.in.flooded = true
		return true
	}
	if f.Kind == wire.Ack || f.IsRecord() {
		s.otherProgress++
	}
	c.guest.Deliver(header)
	s.guests.arriving, s.in.consume = c, (*Session).consumeForGuest
	return true
}

func (c *Channel) isBehind() bool {
	c.missed = c.missed || c.guest.Backlog() > maxGuestBacklog
	return c.missed
}

func (s *Session) consumeForGuest(part []byte) error {
	if c := s.guests.arriving; !c.closed {
		relayedBytes.Add(uint64(len(part)))
		c.guest.Deliver(part)
	}
	return nil
}

// passRun is the fast path of passToGuest, for the whole records at the start of b that
// are for the same port as each other, once a guest has had a frame.
func (s *Session) passRun(b []byte) (rest []byte) {
	if s.guests.arriving == nil {
		return b
	}
	port, bytes := wire.RecordsToOnePort(b)
	if bytes == 0 {
		return b
	}
	c := s.host.Channel(port)
	if c == nil || c.isBehind() {
		return b
	}
	relayedBytes.Add(uint64(bytes))
	c.guest.Deliver(b[:bytes])
	return b[bytes:]
}

// TakeMissed reports whether records have been dropped since the last call. The caller
// has the guest call [Session.Missed].
func (c *Channel) TakeMissed() (missed bool) {
	missed, c.missed = c.missed, false
	return missed
}

// Send takes a guest's output, which it may rewrite meanwhile: all is copied before
// it is looked at. Only whole frames go on, so that a guest that stops holds up no other.
// After an error, drop the guest.
func (c *Channel) Send(b []byte) (err error) {
	if c.closed {
		return nil
	}
	if c.unpaid += len(b); c.unpaid > ChannelWindow {
		return errOverdrawn
	}
	if c.filled > 0 {
		b, err = c.continueFrame(b)
	}
	if len(b) > 0 && err == nil {
		chunk := records.NewChunk(len(b))
		copy(chunk.Bytes(), b)
		if b, err = c.forward(chunk); err == nil {
			_, err = c.continueFrame(b)
		}
		chunk.Release()
	}
	c.session.tellGuests()
	return err
}

// continueFrame adds to the frame that has come in part, and returns what lies beyond its end.
func (c *Channel) continueFrame(b []byte) (rest []byte, err error) {
	if c.partial == nil {
		n := copy(c.header[c.filled:], b)
		if c.filled, b = c.filled+n, b[n:]; c.filled < wire.FrameLen {
			return nil, nil
		}
		f, err := wire.ParseFrame(c.header[:])
		if err != nil {
			return nil, err
		}
		c.partial = records.NewChunk(f.Len())
		copy(c.partial.Bytes(), c.header[:])
	}
	n := copy(c.partial.Bytes()[c.filled:], b)
	if c.filled += n; c.filled == len(c.partial.Bytes()) {
		_, err = c.forward(c.partial)
		c.partial.Release()
		c.partial, c.filled = nil, 0
	}
	return b[n:], err
}

// forward passes on the whole frames that start a chunk, and returns the rest.
func (c *Channel) forward(chunk *records.Chunk) (rest []byte, err error) {
	s, b := c.session, chunk.Bytes()
	run := 0 // bytes at the start of b that may go
	for len(b)-run >= wire.FrameLen {
		f, err := wire.ParseFrame(b[run:])
		if err != nil {
			return nil, err
		}
		size := f.Len()
		if size > len(b)-run {
			break
		}
		from, _ := f.Route()
		switch allowed := c.guest.Owns(from) || f == (wire.Frame{Kind: wire.AckNow}); {
		case allowed && s.speaking == Weft:
			if !note(c.flowsOf(&f, true), &f) {
				return nil, fmt.Errorf("the process has opened more than %d flows", MaxFlows)
			}
			if f.Kind == wire.Data {
				_, bytes := f.Run(b[run:])
				size = bytes
			}
			run += size
			continue
		case allowed:
			err = c.standIn(f, b[run+wire.FrameLen:run+size])
		default:
			relayForged.Add(1) // or its socket has just closed
		}
		c.queue(b[:run], chunk)
		c.pay(size)
		if b, run = b[run+size:], 0; err != nil {
			return nil, err
		}
	}
	c.queue(b[:run], chunk)
	return b[run:], nil
}

func (c *Channel) queue(frames []byte, chunk *records.Chunk) {
	if len(frames) == 0 {
		return
	}
	if c.queued == 0 {
		c.session.guests.queuing = append(c.session.guests.queuing, c)
	}
	c.queued += len(frames)
	relayedBytes.Add(uint64(len(frames)))
	c.session.out.queue(frames, chunk)
}

// creditGuests follows the commitment of all that was queued.
func (s *Session) creditGuests() {
	for i, c := range s.guests.queuing {
		c.pay(c.queued)
		c.queued, s.guests.queuing[i] = 0, nil
	}
	s.guests.queuing = s.guests.queuing[:0]
}

func (c *Channel) pay(bytes int) {
	if c.creditDue += bytes; c.creditDue >= creditStep && !c.closed {
		c.guest.Credit(c.creditDue)
		c.unpaid, c.creditDue = c.unpaid-c.creditDue, 0
	}
}
