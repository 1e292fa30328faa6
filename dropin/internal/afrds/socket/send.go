package socket

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/rds"
)

// maxPings bounds those of one socket that await their answers.
const maxPings = 4096

var errTooManyPings = provider.Errorf(unix.ENOBUFS, "%d pings are unanswered", maxPings)

// An outgoing is a message that has passed its checks.
type outgoing struct {
	dst  netip.AddrPort
	data []byte
	request
}

// Send is sendmsg. It sets wait if it returns [ErrWait].
func (s *Socket) Send(m *unix.Msghdr, flags int, wait *Wait) (int, error) {
	p, err := payloadOf(m)
	if err != nil {
		return 0, err
	}
	if flags&^unix.MSG_DONTWAIT != 0 {
		return 0, unix.EOPNOTSUPP
	}
	var out outgoing
	b := s.bound.Load()
	if out.dst, err = s.destination(b, m); err != nil {
		return 0, err
	}
	if p.size > min(rds.MaxDatagram, s.shared.options.sendLimit()) {
		return 0, unix.EMSGSIZE
	}
	if m.Controllen > 0 {
		if out.request, err = requestOf(m); err != nil {
			return 0, err
		}
	}
	var isWhole bool
	if out.data, isWhole = p.whole(); !isWhole {
		joined := newScratch(p.size)
		defer scratches.Put(joined)
		out.data = joined.buf
		p.gather(out.data)
	}
	if b.dropHint() {
		b.steer()
	}
	if out.kind != 0 || !b.hook.Write(out.data, out.dst) {
		if err := b.sendSlowly(&out, flags&unix.MSG_DONTWAIT == 0 && !s.shared.Nonblocking.Load(), wait); err != nil {
			return 0, err
		}
	}
	b.sent.add(p.size)
	return p.size, nil
}

func requestOf(m *unix.Msghdr) (request, error) {
	control, err := controlOf(m)
	if err != nil {
		return request{}, err
	}
	return parseControl(control)
}

func (s *Socket) destination(b *binding, m *unix.Msghdr) (dst netip.AddrPort, err error) {
	name, err := nameOf(m)
	if len(name) > 0 {
		dst, err = parseName(name, sendErrors)
	} else if peer := s.peer.Load(); peer != nil {
		dst = *peer
	}
	switch {
	case err != nil:
	case b == nil || !dst.IsValid():
		err = unix.ENOTCONN
	case dst.Addr().Is4() != b.addr.Addr().Is4():
		err = unix.EOPNOTSUPP
	}
	return dst, err
}

// sendSlowly asks to be told of a change between two tries, since that could come at any moment.
func (b *binding) sendSlowly(out *outgoing, blocking bool, wait *Wait) error {
	if out.dst.Port() <= probePort {
		return b.sendToNode(out)
	}
	err := b.try(out)
	switch {
	case blocking && isRefusal(err):
		wait.Ticket = b.shared.Writers.ticket()
		err = b.try(out)
	case errors.Is(err, unix.ENOBUFS):
		b.refused.Or(rds.PortGroup(out.dst.Port()))
		err = b.try(out)
	}
	if !isRefusal(err) {
		return err
	}
	b.hook.Rest()
	if wait.Timeout = 0; errors.Is(err, unix.EAGAIN) {
		b.steerFrom(func(d *descriptor) { d.setWritable(false) })
		wait.Timeout = time.Duration(b.shared.options.sendTimeout.Load()) // Linux has none for congestion
	}
	if blocking {
		return ErrWait
	}
	return plain(err, unix.EAGAIN, unix.ENOBUFS)
}

func isRefusal(err error) bool { return errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.ENOBUFS) }

func (b *binding) try(out *outgoing) (err error) {
	switch out.kind {
	case 0:
		_, err = b.conn.TryWrite(out.data, out.dst)
	case cmsgRDMADest:
		_, err = b.conn.TryWriteCookie(out.data, out.dst, rds.Cookie(word(out.args, 0)))
	case cmsgRDMAMap:
		err = b.tryMap(out)
	default:
		err = b.tryTransfer(out)
	}
	switch {
	case errors.Is(err, rds.ErrBadCookie):
		return fmt.Errorf("%w: %w", err, unix.EINVAL)
	case errors.Is(err, net.ErrClosed):
		return unix.EAGAIN // the process is exiting, which its other threads are not to notice
	}
	return err
}

func (b *binding) tryMap(out *outgoing) error {
	cookie, err := b.register(out.args)
	if err != nil {
		return err
	}
	if _, err = b.conn.TryWriteCookie(out.data, out.dst, cookie); err != nil {
		_ = b.conn.Release(cookie) // no peer has it
	}
	return err
}

func (b *binding) tryTransfer(out *outgoing) error {
	t, err := parseTransfer(out.request, b.shared.options.recvErr.Load())
	if err != nil {
		return err
	}
	t.DontWait, t.Silent = true, t.Silent && len(out.data) == 0
	if t.Op != rds.OpWrite {
		b.usesMemory.Store(true)
	}
	return b.conn.RDMA(&t, out.data, out.dst)
}

// sendToNode handles the two ports that no socket has. Linux answers at one, and ignores the other.
func (b *binding) sendToNode(out *outgoing) error {
	if out.kind != 0 {
		return provider.Errorf(unix.EINVAL, "port %d has no socket to make a transfer with", out.dst.Port())
	}
	if out.dst.Port() != pingPort {
		return nil
	}
	dst := out.dst
	if isLocal, _ := sock.IsLocal(dst.Addr()); isLocal { // whether or not any process has it bound
		b.hook.PlaceEmpty(dst)
		return nil
	}
	if b.pings.Add(1) > maxPings {
		b.pings.Add(-1)
		return errTooManyPings
	}
	go func() {
		defer b.pings.Add(-1)
		if _, err := b.conn.Ping(b.ctx, dst.Addr()); err == nil {
			b.hook.PlaceEmpty(dst)
		} else if b.ctx.Err() == nil {
			bridge.ReportLater("sendmsg", err)
		}
	}()
	return nil
}
