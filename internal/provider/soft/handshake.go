package soft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link"
	"github.com/weft-rdma/weft/internal/provider/link/iwarp"
	"github.com/weft-rdma/weft/internal/provider/link/shm"
	"github.com/weft-rdma/weft/internal/wire/hello"
)

// A handshake is what follows MPA's request and reply. Between Weft peers the
// dialler sends a hello, the listener answers with its own and decides whether to
// move to shared memory, and the dialler confirms. Each is in RTS before it speaks
// its last, so the first request finds its peer ready. Where the socket is then
// closed, the listener confirms too, or the dialler could not tell if it had given up.
type handshake struct {
	*connection
	device *device
	tcp    *iwarp.Conn
	offer  provider.Offer
	own    hello.Hello
	link   *iwarp.Link // once that has taken tcp over
}

// A localError is a failure of the handshake that is this end's own.
type localError struct{ error }

func (e *localError) Unwrap() error { return e.error }

// newHandshake takes the request's connection. It lowers the Read limits to what the peer has offered.
func (r *request) newHandshake(target provider.QP, offer provider.Offer) (*handshake, error) {
	q, ok := target.(*qp)
	if !ok && target != nil {
		return nil, invalid("the queue pair is not one of %s", Name)
	}
	if r.answered.Swap(true) {
		return nil, errAnswered
	}
	peer := r.conn.Peer
	offer.ORD, offer.IRD = min(offer.ORD, peer.Offer.IRD), min(offer.IRD, peer.Offer.ORD)
	h := &handshake{
		connection: &connection{qp: q, peer: peer, ownsCQ: offer.OwnsCQ, done: make(chan struct{})},
		device:     r.device, tcp: r.conn, offer: offer,
		own: hello.Hello{Type: hello.NoQP, PSN: rand.Uint32N(mask24/2) + 1},
	}
	switch {
	case q != nil:
		h.device, h.own.Type, h.own.QPN, h.own.QKey = q.device, uint8(q.typ), q.num, q.Attr().QKey
	case r.space == provider.SpaceUDP:
		h.own.Type, h.own.QPN, h.own.QKey = uint8(provider.UD), offer.QPN&mask24, offer.QKey
	}
	if offer.SwapRNRRetry {
		h.own.RNRTries = 1 + offer.RNRRetry
	}
	self := &h.device.self
	h.own.LID, h.own.GID, h.own.Host = self.lid, self.gid, self.host
	return h, nil
}

func (h *handshake) say(sharedMemory bool) error {
	h.own.SharedMemory = sharedMemory
	return h.tcp.WriteHello(h.own.Append(nil))
}

func (h *handshake) hear(ctx context.Context) error {
	body, err := h.tcp.ReadHello(ctx)
	if err == nil {
		h.hello, err = hello.Parse(body)
	}
	return err
}

func (h *handshake) checkType() error {
	if h.hello.Type != h.own.Type {
		return invalid("the queue pair here is %s, and the peer's is %s", typeName(h.own), typeName(h.hello))
	}
	return nil
}

func typeName(h hello.Hello) string {
	if h.Type == hello.NoQP {
		return "absent"
	}
	return provider.QPType(h.Type).String()
}

func (h *handshake) looksUp() bool { return h.own.Type == uint8(provider.UD) }

func (h *handshake) wantsSharedMemory() bool {
	return h.qp != nil && !h.device.config.DisableSharedMemory
}

// nearby reports whether the peer can be reached by shared memory. Hosts that were
// cloned while running have one identity, so its address must be ours too.
func (h *handshake) nearby() bool {
	remote := h.peer.Remote.Addr()
	return h.hello.SharedMemory && h.wantsSharedMemory() && h.hello.Host == h.own.Host &&
		(remote == h.peer.Local.Addr() || isLocal(remote))
}

func (h *handshake) call(ctx context.Context) error {
	if !h.tcp.Native {
		return h.standard()
	}
	if err := h.say(h.wantsSharedMemory()); err != nil {
		return err
	}
	if err := h.hear(ctx); err != nil {
		return err
	}
	nearby := h.nearby()
	if nearby != h.hello.SharedMemory {
		return fmt.Errorf("the peer at %v claims to be on this host, and is not", h.peer.Remote)
	}
	if err := cmp.Or(h.checkType(), h.checkReach()); err != nil {
		return err
	}
	if err := h.bringUp(ctx, nearby); err != nil {
		return err
	}
	if err := h.say(nearby); err != nil {
		return err
	}
	if nearby {
		if _, err := h.tcp.ReadHello(ctx); err != nil {
			return err
		}
	}
	return h.takeOver(nearby)
}

func (h *handshake) answer(ctx context.Context) error {
	if !h.tcp.Native {
		return h.standard()
	}
	if err := h.hear(ctx); err != nil {
		return err
	}
	nearby, mismatch := h.nearby() && h.sharesMemory(ctx), h.checkType()
	if mismatch == nil {
		if err := h.bringUp(ctx, nearby); err != nil {
			return err
		}
	}
	if err := cmp.Or(h.say(nearby), mismatch); err != nil {
		return err
	}
	if _, err := h.tcp.ReadHello(ctx); err != nil {
		return err
	}
	if nearby {
		if err := h.say(nearby); err != nil {
			return err
		}
	}
	return h.takeOver(nearby)
}

// sharesMemory reports whether a channel to the peer comes up. Either end may lack the descriptors.
func (h *handshake) sharesMemory(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout/2)
	defer cancel()
	d := h.device
	slot, _ := shm.Split(h.hello.QPN)
	channel, err := d.hub.Connect(slot)
	if err == nil {
		err = channel.Await(ctx)
	}
	if err != nil {
		d.config.Logger.Warn("using TCP, for want of shared memory", "peer", h.peer.Remote, "cause", err)
	}
	return err == nil
}

func (h *handshake) checkReach() error {
	if !h.looksUp() {
		return nil
	}
	dest, _, _ := h.Datagram()
	_, err := h.device.resolve(dest)
	return err
}

// standard connects to a peer that speaks only iWARP.
func (h *handshake) standard() error {
	if h.qp == nil {
		return errors.New("the peer is not Weft, and iWARP has no connection without a queue pair")
	}
	if h.qp.typ != provider.RC {
		return fmt.Errorf("the peer is not Weft, and iWARP has no %v", h.qp.typ)
	}
	if _, err := h.enterRTS(false); err != nil {
		return err
	}
	return h.takeOver(false)
}

// bringUp makes the queue pair ready for the peer's first request, direct ones too.
func (h *handshake) bringUp(ctx context.Context, nearby bool) error {
	if h.qp == nil {
		return nil
	}
	channel, err := h.enterRTS(nearby)
	if channel == nil {
		return err
	}
	if err := channel.Await(ctx); err != nil {
		return fmt.Errorf("cannot share memory with the peer: %w", err)
	}
	h.qp.ChannelUp()
	return nil
}

func (h *handshake) enterRTS(nearby bool) (*shm.Channel, error) {
	q := h.qp
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.typ == provider.UD && q.attr.State == provider.StateRTS {
		return nil, nil
	}
	attr := q.attr
	switch {
	case attr.State == provider.StateInit:
		attr = provider.DefaultAttr(0)
		attr.State, attr.Access, attr.QKey = provider.StateRTS, q.attr.Access, q.attr.QKey
		if q.typ != provider.UD {
			attr.IRD, attr.ORD, attr.RNRRetry = h.offer.IRD, h.offer.ORD, h.offer.RNRRetry
		}
	case attr.DestQPN == provider.ManagedQPN && q.pending != nil:
		q.pending, attr.ORD = nil, min(attr.ORD, h.peer.Offer.IRD)
		q.stopTimer()
	default:
		return nil, &localError{q.wrongState("connecting", provider.StateInit)}
	}
	if h.offer.SwapRNRRetry && h.hello.RNRTries > 0 {
		attr.RNRRetry = min(attr.RNRRetry, h.hello.RNRTries-1)
	}
	if q.typ != provider.UD {
		attr.Dest, attr.DestQPN = provider.AHAttr{LID: h.hello.LID, GID: h.hello.GID}, h.hello.QPN
		attr.SendPSN, attr.RecvPSN = h.own.PSN, h.hello.PSN
		q.paused = true // until the peer is ready too
		if q.conn, q.peer = h.connection, h.peer.Remote.String(); nearby {
			if q.attachChannel(attr.DestQPN); q.lost != nil {
				return nil, fmt.Errorf("cannot share memory with the peer: %s", q.lost.Cause)
			}
		}
	}
	q.enter(attr, provider.AttrSendPSN|provider.AttrRecvPSN)
	return q.channel, nil
}

// takeOver makes the TCP connection the link, if it is still needed.
func (h *handshake) takeOver(nearby bool) error {
	q := h.qp
	switch {
	case nearby || h.looksUp():
		h.tcp.Close()
		return nil
	case q == nil:
		h.watch(h.tcp)
		return nil
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.conn != h.connection || q.attr.State == provider.StateError {
		return &localError{invalid("%v was changed while it was being connected", q)}
	}
	tcp := h.tcp
	h.tcp = nil
	l, err := tcp.NewLink(q.device.engine, q, q.device.config.AssumeRFC7306)
	if err != nil {
		return &localError{err}
	}
	h.link = l
	q.attach(l)
	return nil
}

func (h *handshake) finish(err error) (provider.Conn, error) {
	if err != nil {
		if h.tcp != nil {
			h.tcp.Close()
		}
		h.abort(err, false)
		return nil, err
	}
	if h.link != nil {
		h.link.Start()
	}
	if q := h.qp; q != nil {
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.conn == h.connection {
			q.paused = false
			q.pump(nil)
		}
	}
	return h.connection, nil
}

// awaitManager leaves the peer to a handshake. It is called on the way to RTR.
func (q *qp) awaitManager() { q.pending, q.traits = new(pendingLink), link.Traits{Native: true} }
