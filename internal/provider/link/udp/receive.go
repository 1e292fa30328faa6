package udp

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/wire/datagram"
)

var errNoTaker = errors.New("no queue pair has that number or is in that group")

// An audience says which datagrams a socket is for. The zero value means unicast.
type audience struct {
	group      provider.GID
	exceptFrom map[provider.GID]bool
}

func (a *audience) admits(dst uint32, grh []byte) bool {
	if !a.group.IsMulticast() {
		return dst != provider.MulticastQPN
	}
	return dst == provider.MulticastQPN && provider.GID(grh[provider.GRHDestination:]) == a.group &&
		!a.exceptFrom[provider.GID(grh[provider.GRHSource:])]
}

// A receiver is the [link.Input] of one socket.
type receiver struct {
	port   *Port
	fd     int
	source *link.Source
	from   link.Link // what owners are told; it cannot carry an answer
	audience

	// The rest is guarded by the source.
	watched     bool
	ledger      ledger
	granter     controlWriter
	credited    bool // a grant has come for which owners may be waiting
	packet      link.Packet
	entered     link.Owner
	next, count int
	messages    [batchLen]message
	envelopes   [batchLen]envelope
	buffers     *[batchLen][datagram.MaxLen + 1]byte // a longer datagram is cut to a length that is still too long
}

// startReceiver takes over fd, even if it fails.
func (p *Port) startReceiver(fd int, a audience) (*receiver, error) {
	r := &receiver{port: p, fd: fd, audience: a, watched: true, buffers: new([batchLen][datagram.MaxLen + 1]byte)}
	for i := range r.messages {
		r.messages[i] = r.envelopes[i].wrap(r.buffers[i][:])
	}
	if !a.group.IsMulticast() {
		r.ledger.budget = sizeForUnicast(fd)
	}
	r.source = p.engine.NewSource(r, true)
	r.from = &route{sender: &p.out, port: p, source: r.source, peer: p.home.addr}
	if err := p.engine.Readable.Watch(fd, r.source.Serve); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *receiver) close() {
	r.source.Close()
	r.port.engine.Readable.Ignore(r.fd)
	unix.Close(r.fd)
}

func (r *receiver) Drain(round *link.Round) (found, buffered bool) {
	if r.next == r.count {
		// The socket is not connected, so the only error is that nothing has come.
		r.count, _ = transfer(unix.SYS_RECVMMSG, r.fd, r.messages[:])
		r.next = 0
	}
	found = r.count > 0
	for ; r.next < r.count && !round.Full(); r.next++ {
		if err := r.deliver(round, r.buffers[r.next][:r.messages[r.next].length]); err != nil {
			debug(r.port.engine, "dropped a datagram that arrived", &r.envelopes[r.next].peer, err)
		}
	}
	if r.enter(round, nil); r.credited {
		r.credited = false
		r.port.out.release()
	}
	return found, r.next < r.count
}

func (r *receiver) deliver(round *link.Round, b []byte) error {
	if len(b) == datagram.ControlLen && !r.group.IsMulticast() {
		return r.control(b, &r.envelopes[r.next].peer)
	}
	h, payload, err := datagram.Parse(b)
	if err != nil {
		return err
	}
	if !r.admits(h.DstQPN, payload) {
		return errNoTaker
	}
	if h.DstQPN == provider.MulticastQPN {
		for _, member := range r.port.dir.Members(r.group) {
			r.handTo(round, member, h, payload)
		}
		return nil
	}
	owner := r.port.dir.Owner(h.DstQPN)
	if owner == nil {
		return errNoTaker
	}
	r.handTo(round, owner, h, payload)
	return nil
}

func (r *receiver) control(b []byte, from *sockaddr) error {
	switch c, err := datagram.ParseControl(b); {
	case err != nil:
		return err
	case c.Kind == datagram.Probe:
		r.granter.write(r.fd, from, r.ledger.grant(from.addrPort(), c.Position, clock.Now()))
	case r.port.out.granted(from.addrPort(), c):
		r.credited = true
	}
	return nil
}

func (r *receiver) handTo(round *link.Round, owner link.Owner, h datagram.Header, payload []byte) {
	r.enter(round, owner)
	r.packet = packetOf(h)
	owner.Receive(round, r.from, &r.packet, payload)
}

// enter leaves the last owner, unless the next is the same. The next may be nil.
func (r *receiver) enter(round *link.Round, next link.Owner) {
	if r.entered == next {
		return
	}
	if r.entered != nil {
		r.entered.Leave(round)
	}
	if r.entered = next; next != nil {
		next.Enter()
	}
}

func packetOf(h datagram.Header) link.Packet {
	p := link.Packet{
		Op: link.Datagram, Flags: link.First | link.Last,
		Src: h.SrcQPN, Dst: h.DstQPN, RKey: h.QKey, Tag: uint32(h.SrcLID),
	}
	if h.Flags&datagram.Solicited != 0 {
		p.Flags |= link.Solicited
	}
	if h.Flags&datagram.HasImm != 0 {
		p.Flags |= link.HasImm
		p.Imm = h.Imm
	}
	return p
}

func (r *receiver) Watch() bool {
	if !r.watched {
		r.watched = r.port.engine.Readable.Watch(r.fd, r.source.Serve) == nil
	}
	return r.watched && r.next == r.count
}

func (r *receiver) Unwatch() bool {
	r.watched = false
	r.port.engine.Readable.Ignore(r.fd)
	return true
}
