package socket

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/noescape"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/rdshook"
	"github.com/weft-rdma/weft/rds"
)

var errBoundElsewhere = provider.Errorf(unix.EBADF, "the socket was shared over fork, and works only in the process that bound it")

// An incoming is a receive that is under way.
type incoming struct {
	buf      []byte
	control  controlWriter
	flags    int
	blocking bool
	got      rdshook.Datagram // with no source, if a notice came instead
}

// Receive is recvmsg on the descriptor fd. It sets wait if it returns [ErrWait].
func (s *Socket) Receive(fd int, m *unix.Msghdr, flags int, wait *Wait) (int, error) {
	p, err := payloadOf(m)
	if err != nil {
		return 0, err
	}
	name, err := nameOf(m)
	if err != nil {
		return 0, err
	}
	in := incoming{flags: flags, blocking: flags&unix.MSG_DONTWAIT == 0 && !s.shared.Nonblocking.Load()}
	if m.Control != nil {
		in.control.room = unsafe.Slice(m.Control, min(m.Controllen, rds.MaxDatagram))
	}
	var isWhole bool
	if in.buf, isWhole = p.whole(); !isWhole {
		joined := newScratch(p.size)
		defer scratches.Put(joined)
		in.buf = joined.buf
	}
	if err := s.receive(fd, &in, wait); err != nil {
		return 0, err
	}

	n := min(in.got.Len, len(in.buf))
	if !isWhole {
		p.scatter(in.buf[:n])
	}
	if m.Name != nil {
		if m.Namelen = 0; in.got.From.IsValid() {
			m.Namelen = uint32(putName(name, in.got.From))
		}
	}
	m.Flags, m.Controllen = int32(flags&unix.MSG_CMSG_CLOEXEC), uint64(in.control.used)
	if in.control.truncated {
		m.Flags |= unix.MSG_CTRUNC
	}
	if n < in.got.Len {
		if m.Flags |= unix.MSG_TRUNC; flags&unix.MSG_TRUNC != 0 {
			n = in.got.Len
		}
	}
	return n, nil
}

func (s *Socket) receive(fd int, in *incoming, wait *Wait) error {
	b := s.bound.Load()
	switch {
	case in.flags&unix.MSG_OOB != 0:
		return nil
	case in.flags&unix.MSG_ERRQUEUE != 0:
		return unix.EAGAIN
	case b == nil:
		return s.receiveUnbound(fd, in, wait)
	}
	b.dropHint()
	found := b.take(in) || b.search(in, wait)
	if b.afterReceive(found, in.blocking); found {
		return nil
	}
	return s.nothingYet(in, wait)
}

func (s *Socket) nothingYet(in *incoming, wait *Wait) error {
	if !in.blocking {
		return unix.EAGAIN
	}
	wait.Timeout = time.Duration(s.shared.options.receiveTimeout.Load())
	return ErrWait
}

// receiveUnbound waits for another thread to bind the socket.
func (s *Socket) receiveUnbound(fd int, in *incoming, wait *Wait) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	wait.Ticket = s.shared.Readers.ticket()
	if s.bound.Load() != nil {
		s.shared.Readers.signal()
	} else if isPaired(fd) {
		return errBoundElsewhere
	}
	return s.nothingYet(in, wait)
}

// take looks only at what is at hand. Notices come before datagrams, and alone.
func (b *binding) take(in *incoming) bool {
	switch {
	case b.hasNotice() && b.takeNotices(&in.control):
		return true
	case in.flags&unix.MSG_PEEK != 0:
		return b.hook.Peek(in.buf, in.result()) && b.annotate(in)
	}
	return b.hook.Read(in.buf, in.result()) && b.annotate(in)
}

// result keeps in on the stack, though a method of an interface fills it.
func (in *incoming) result() *rdshook.Datagram { return noescape.Pointer(&in.got) }

// search looks further, and if it finds nothing for a call that blocks, readies that to sleep.
func (b *binding) search(in *incoming, wait *Wait) bool {
	if in.blocking {
		b.unsteer()
	}
	if in.flags&unix.MSG_PEEK == 0 && b.hook.Poll(in.buf, in.result(), in.blocking) {
		return b.annotate(in)
	}
	if !in.blocking {
		return false
	}
	for {
		if wait.Ticket = b.shared.Readers.ticket(); b.isClosed.Load() || !b.hasNotice() && !b.hook.Ready() {
			b.hook.Rest()
			return false
		}
		if b.take(in) {
			return true
		}
	}
}

// annotate counts a datagram and adds its control messages. It returns true.
func (b *binding) annotate(in *incoming) bool {
	if in.flags&unix.MSG_PEEK == 0 {
		b.received.add(in.got.Len)
	}
	if in.got.Cookie != 0 {
		in.control.putWords(unix.SOL_RDS, cmsgRDMADest, uint64(in.got.Cookie))
	}
	if kind := b.shared.options.timestamp.Load(); kind != 0 {
		now := time.Now()
		in.control.putWords(unix.SOL_SOCKET, kind, uint64(now.Unix()), uint64(now.Nanosecond()/1000))
	}
	return true
}

// takeNotices takes as many completions as fit and at least one, or else the congestion monitor's news.
func (b *binding) takeNotices(w *controlWriter) bool {
	var done [1]rds.Completion
	taken := 0
	for ; taken < max(len(w.room)/unix.CmsgSpace(sizeofNotify), 1) && b.conn.PollCompletions(done[:]) > 0; taken++ {
		if w.putStatus(done[0]); done[0].Status == rds.StatusRemoteError {
			bridge.Report("sendmsg", &rds.TransferError{Completion: done[0]}) // the status does not say why
		}
	}
	if taken > 0 {
		return true
	}
	cleared := b.cleared.Swap(0)
	if cleared != 0 {
		w.putWords(unix.SOL_RDS, cmsgCongUpdate, cleared)
	}
	return cleared != 0
}
