package soft

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"sync"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/provider/link/iwarp"
	"github.com/weft-rdma/weft/internal/provider/link/shm"
	"github.com/weft-rdma/weft/internal/wire/hello"
)

// A connection is what package cm has made.
type connection struct {
	qp    *qp
	peer  provider.Peer
	hello hello.Hello // the peer's, if that is Weft

	ownsCQ bool

	once sync.Once
	done chan struct{}
	err  error
}

func (c *connection) Peer() provider.Peer   { return c.peer }
func (c *connection) Done() <-chan struct{} { return c.done }

func (c *connection) Datagram() (provider.AHAttr, uint32, uint32) {
	return provider.AHAttr{LID: c.hello.LID, GID: c.hello.GID}, c.hello.QPN, c.hello.QKey
}

func (c *connection) Err() error {
	select {
	case <-c.done:
		return c.err
	default:
		return nil
	}
}

func (c *connection) end(err error) {
	if c != nil {
		c.once.Do(func() {
			c.err = err
			close(c.done)
		})
	}
}

func (c *connection) Disconnect() { c.abort(provider.ErrDisconnected, true) }

func (c *connection) abort(cause error, asked bool) {
	q := c.qp
	q.mu.Lock()
	defer q.unlockAndSettle()
	if q.conn == c {
		q.fail(failure{cause: cause, asked: asked})
	}
	c.end(cause)
}

// A handshake is what follows MPA's request and reply. Between Weft peers the
// dialler sends a hello, the listener answers with its own and decides whether to
// move to shared memory, and the dialler confirms. Each is in RTS before it speaks
// its last, so the first request finds its peer ready. Where the socket is then
// closed, the listener confirms too, or the dialler could not tell if it had given up.
type handshake struct {
	*connection
	tcp   *iwarp.Conn
	offer provider.Offer
	psn   uint32
	link  *iwarp.Link // once that has taken tcp over
}

// A localError is a failure of the handshake that is this end's own.
type localError struct{ error }

func (e *localError) Unwrap() error { return e.error }

func newHandshake(target provider.QP, offer provider.Offer) (*handshake, error) {
	q, ok := target.(*qp)
	if !ok {
		return nil, invalid("the queue pair is not one of %s", Name)
	}
	return &handshake{connection: &connection{qp: q, ownsCQ: offer.OwnsCQ, done: make(chan struct{})}, offer: offer, psn: rand.Uint32N(mask24/2) + 1}, nil
}

// meet lowers the Read limits to what the peer has offered.
func (h *handshake) meet(tcp *iwarp.Conn) {
	h.tcp, h.peer = tcp, tcp.Peer
	h.offer.ORD = min(h.offer.ORD, h.peer.Offer.IRD)
	h.offer.IRD = min(h.offer.IRD, h.peer.Offer.ORD)
}

func (h *handshake) say(sharedMemory bool) error {
	q, self := h.qp, &h.qp.device.self
	return h.tcp.WriteHello(hello.Hello{
		Type: uint8(q.typ), SharedMemory: sharedMemory, LID: self.lid, GID: self.gid, Host: self.host,
		QPN: q.num, PSN: h.psn, QKey: q.Attr().QKey,
	}.Append(nil))
}

func (h *handshake) hear(ctx context.Context) error {
	body, err := h.tcp.ReadHello(ctx)
	if err == nil {
		h.hello, err = hello.Parse(body)
	}
	return err
}

func (h *handshake) checkType() error {
	if theirs := provider.QPType(h.hello.Type); theirs != h.qp.typ {
		return invalid("the queue pair here is %v, and the peer's is %v", h.qp.typ, theirs)
	}
	return nil
}

// nearby reports whether the peer can be reached by shared memory. Hosts that were
// cloned while running have one identity, so its address must be ours too.
func (h *handshake) nearby() bool {
	d, remote := h.qp.device, h.peer.Remote.Addr()
	return h.hello.SharedMemory && !d.config.DisableSharedMemory && h.hello.Host == d.self.host &&
		(remote == h.peer.Local.Addr() || isLocal(remote))
}

func (h *handshake) call(ctx context.Context) error {
	if !h.tcp.Native {
		return h.standard()
	}
	if err := h.say(!h.qp.device.config.DisableSharedMemory); err != nil {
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
	d := h.qp.device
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
	if h.qp.typ != provider.UD {
		return nil
	}
	dest, _, _ := h.Datagram()
	_, err := h.qp.device.resolve(dest)
	return err
}

// standard connects to a peer that speaks only iWARP.
func (h *handshake) standard() error {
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
	if q.attr.State != provider.StateInit {
		return nil, &localError{q.wrongState("connecting", provider.StateInit)}
	}
	attr := provider.DefaultAttr(0)
	attr.State, attr.Access, attr.QKey = provider.StateRTS, q.attr.Access, q.attr.QKey
	if q.typ != provider.UD {
		attr.Dest, attr.DestQPN = provider.AHAttr{LID: h.hello.LID, GID: h.hello.GID}, h.hello.QPN
		attr.SendPSN, attr.RecvPSN, attr.RNRRetry = h.psn, h.hello.PSN, h.offer.RNRRetry
		attr.IRD, attr.ORD = h.offer.IRD, h.offer.ORD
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
	if nearby || q.typ == provider.UD {
		h.tcp.Close()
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
		h.qp.Resume()
	}
	return h.connection, nil
}
