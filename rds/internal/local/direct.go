package local

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/region"
	"github.com/weft-rdma/weft/internal/ring"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/rdma"
)

// At its first transfer a flow makes a second connection to its receiver, and asks for
// the board of its regions. That connection then shows the receiver that it is alive.

const lanesBytes = int(unsafe.Sizeof(region.Lanes{}))

// A direct copy must not overtake steps that are still in the ring, and in a busy flow
// there always are some. So once enough has gone the slow way, the sender lets it drain.
const (
	missCost      = 4 << 10 // of a transfer, beside its bytes
	drainAfter    = 64 << 10
	drainPatience = time.Millisecond
	drainPenalty  = 16 << 20
)

var errOtherUser = errors.New("only a process of the same user may copy directly")

// invite serves a sender that wants to copy by itself, until either end closes.
func (r *Receiver) invite(c *net.UnixConn, from netip.AddrPort) error {
	if caller, err := shm.Peer(c); err != nil || !region.MayShareWith(caller.Uid) {
		return errOtherUser
	}
	arena, err := region.ArenaFD()
	if err != nil {
		return err
	}
	lanes, err := shm.NewSegment(lanesBytes)
	if err != nil {
		return err
	}
	leave, err := r.inbox.Regions.Invite(from, (*region.Lanes)(unsafe.Pointer(&lanes.Mem[0])), func(invitation rdma.Invitation, board int) error {
		message, _ := binary.Append(nil, binary.NativeEndian, invitation) // it has a fixed size
		return shm.SendFiles(c, message, board, arena, lanes.FD)
	})
	if unix.Close(lanes.FD); err == nil {
		_ = c.SetReadDeadline(time.Time{})
		_, _ = c.Read(make([]byte, 1)) // nothing is ever sent
		leave()
	}
	shm.Unmap(lanes.Mem)
	return err
}

// A directRoute is a sender's way into its receiver's memory.
type directRoute struct {
	region.Route // its Peer is nil until there is one
	conn         *net.UnixConn
	lanes        []byte

	sought bool
	missed int
}

func (d *directRoute) close() {
	if d.Peer != nil {
		d.Peer.Close()
		shm.Unmap(d.lanes)
		d.conn.Close()
		d.Peer = nil
	}
}

// seekRoute fails silently, since the ring always works.
func (s *sender) seekRoute() {
	c, err := shm.Dial(name(s.Dst))
	if err != nil {
		return
	}
	stop := context.AfterFunc(s.ctx, func() { _ = c.CloseRead() })
	route, err := askForRoute(c, s.Src)
	if stop(); err != nil {
		c.Close()
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.direct = route; s.HasEnded() {
		s.direct.close()
	}
}

func askForRoute(c *net.UnixConn, from netip.AddrPort) (d directRoute, err error) {
	owner, err := shm.Peer(c)
	if err != nil || int(owner.Uid) != unix.Geteuid() {
		return d, errOtherUser
	}
	if _, err := c.Write([]byte(directPrefix + from.String())); err != nil {
		return d, err
	}
	message, files, err := shm.ReceiveFiles(c)
	defer files.Close()
	var invitation rdma.Invitation
	if _, malformed := binary.Decode(message, binary.NativeEndian, &invitation); err != nil || malformed != nil || len(files) != 3 || invitation.Gate >= region.Gates {
		return d, errors.New("the receiver has declined")
	}
	if d.lanes, err = shm.Map(files[2], 0, lanesBytes); err != nil {
		return d, err
	}
	config := region.PeerConfig{
		BoardFD: files[0], ArenaFD: files[1], BoardAddress: invitation.BoardAddress, Identity: invitation.Identity,
		Lanes: (*region.Lanes)(unsafe.Pointer(&d.lanes[0])), PID: int(owner.Pid),
	}
	raw, _ := c.SyscallConn()                                     // fails only for a nil connection
	_ = raw.Control(func(fd uintptr) { config.Socket = int(fd) }) // c stays open for as long as the peer does
	if d.Peer, err = region.NewPeer(config); err != nil {
		shm.Unmap(d.lanes)
		return d, err
	}
	d.conn, d.Gate, d.Ticket, d.sought = c, int(invitation.Gate), invitation.Ticket, true
	return d, nil
}

// Copy leaves every refusal to the ring, where the owner gives the reason.
func (s *sender) Copy(t *flow.Transfer) (old uint64, ok bool) {
	d := &s.direct
	if !d.sought && s.Reachable {
		d.sought = true
		s.running.Go(s.seekRoute)
	}
	if d.Peer == nil || s.Unsettled > 0 && !s.drainFor(t) || !d.open(t) {
		return 0, false
	}
	defer d.Close()
	if t.Op.IsAtomic() {
		old = rdma.Apply(t.Op, d.Mem, t.Operands)
	} else if !d.Copy(t.Op == wire.OpWrite, t.Local, t.Len) {
		return 0, false
	}
	if spin.OrderStores(); t.Spends() {
		d.Spend()
	}
	return old, true
}

func (d *directRoute) open(t *flow.Transfer) bool {
	key, addr := rdma.Locate(t.Cookie, t.Offset)
	if !d.Open(key, rdma.Need(t.Op), addr, uint32(t.Len)) {
		return false
	}
	// The ring's two copies, on two cores, beat the kernel's one, unless somebody waits for the outcome.
	if d.Mem == nil && (t.IsPosted() || t.Op.IsAtomic()) || t.Op.IsAtomic() && !region.Aligned(d.Mem) {
		d.Close()
		return false
	}
	return true
}

// drainFor reports whether the ring's steps have been carried out, waiting if that is worth it.
func (s *sender) drainFor(t *flow.Transfer) bool {
	d := &s.direct
	if s.readAcks(); !s.Reachable || s.Unsettled == 0 {
		s.Changed()
		return s.Reachable
	}
	if !d.open(t) {
		return false
	}
	d.Close()
	if d.missed += missCost + t.Len; d.missed < drainAfter {
		return false
	}
	for giveUpAt := clock.Now() + drainPatience; s.Reachable && s.Unsettled > 0; s.update() {
		s.ask(ring.WantDrain)
		if spin.Yield(false); clock.Now() > giveUpAt {
			d.missed = -drainPenalty
			return false
		}
	}
	d.missed = 0
	return s.Reachable
}
