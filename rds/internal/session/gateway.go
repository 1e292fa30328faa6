package session

import (
	"errors"
	"fmt"
	"net/netip"

	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
)

// Linux numbers all that passes between two addresses in one sequence, so only the
// host can speak to it. For a guest's flow the host plays the receiver, sends the datagrams
// on as a flow of its own, and acknowledges them when that does. A new host knows no such
// flow, so it fails with a report. Datagrams from Linux go through [Host.Inbox].

var errGuestGone = errors.New("the process that sent them has given up, or has gone")

// A guestFlow is the flow that a [Sender] stands in for.
type guestFlow struct {
	channel *Channel // on which it was last named
	id      uint32
	owed    bool
}

func (*guestFlow) FlowEnded(*flow.Flow, *flow.Report) {}
func (*guestFlow) PortCleared(uint16)                 {}
func (*guestFlow) Completed(*flow.Flow, flow.Outcome) {}

// standIn handles a guest's frame on a connection to Linux.
func (c *Channel) standIn(f wire.Frame, payload []byte) error {
	s := c.session
	sender := s.senders[ports{f.SrcPort, f.DstPort}]
	known := sender != nil && sender.guest != nil && sender.guest.id == f.Flow
	switch {
	case f.Kind == wire.Ping:
		// If too many are waiting, this one goes unanswered.
		if token, err := s.Ping(0, func() { c.answer(f, wire.Pong, 0) }); err == nil {
			s.pings[token] = ping{pong: s.pings[token].pong, channel: c}
		}
	case f.Kind == wire.AckNow && f.SrcPort == 0:
		s.Heartbeat()
	case (f.Kind == wire.Open || f.Kind == wire.Resume) && known:
		sender.guest.channel = c
		s.oweGuest(sender)
	case f.Kind == wire.Resume:
		c.answer(f, wire.Refuse, wire.Unknown)
	case f.Kind == wire.Open && f.DstPort > wire.ProbePort:
		if sender != nil {
			s.End(sender, errGuestGone)
		}
		c.openStandIn(f)
	case !known:
	case f.Kind == wire.End:
		s.End(sender, errGuestGone)
	case f.Kind == wire.Data && f.Seq == uint32(sender.Accepted):
		if sender.Queue.Len().Bytes > inFlightBytes {
			return fmt.Errorf("the process ignores the window of its flow to port %d", f.DstPort)
		}
		copy(s.Enqueue(sender, len(payload)), payload)
		s.out.urgent = true
	}
	return nil
}

func (c *Channel) openStandIn(f wire.Frame) {
	s := c.session
	sender := &Sender{guest: &guestFlow{channel: c, id: f.Flow}}
	sender.Init(flow.Params{
		Src: netip.AddrPortFrom(netip.Addr{}, f.SrcPort), Dst: netip.AddrPortFrom(s.peer, f.DstPort),
		Timeout: checkEvery, Owner: sender.guest,
	}, nil, nil)
	if s.Add(s.now, sender) != nil {
		c.answer(f, wire.Refuse, wire.Unbound) // so that it tries again
	} else {
		s.guests.senders++
	}
}

func (c *Channel) answer(f wire.Frame, kind wire.Kind, arg int) {
	if !c.closed {
		var b [wire.FrameLen]byte
		f.Kind, f.Arg = kind, arg
		f.Put(b[:])
		c.guest.Deliver(b[:])
	}
}

func (s *Session) oweGuest(sender *Sender) {
	if !sender.guest.owed {
		sender.guest.owed, s.guests.owed = true, append(s.guests.owed, sender)
	}
}

// tellGuests sends the acknowledgements that have become due.
func (s *Session) tellGuests() {
	for i, sender := range s.guests.owed {
		sender.guest.owed, s.guests.owed[i] = false, nil
		if !sender.Reachable {
			continue
		}
		flags := 0
		if sender.Congested {
			flags = wire.AckCongested
		}
		f := sender.header
		f.Flow, f.Seq = sender.guest.id, uint32(sender.Acked)
		sender.guest.channel.answer(f, wire.Ack, flags)
	}
	s.guests.owed = s.guests.owed[:0]
}

// QueryStandIns asks a guest that has a new channel which of its flows to Linux it still has.
func (c *Channel) QueryStandIns() {
	if s := c.session; s.guests.senders > 0 {
		for _, sender := range s.sortedSenders() {
			if f := sender.header; sender.guest != nil && c.guest.Owns(f.SrcPort) {
				f.Flow = sender.guest.id
				c.answer(f, wire.Query, 0)
			}
		}
	}
}
