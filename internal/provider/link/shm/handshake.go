package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-rdma/weft/internal/region"
	"github.com/weft-rdma/weft/internal/shm"
	"github.com/weft-rdma/weft/internal/sock"
)

// Each end sends a greeting. The dialler's comes with the segment, and either comes
// with its sender's board and arena, if the other may copy directly.
type greeting struct {
	Version      [8]byte
	Identity     uint64
	BoardAddress uint64
	Slot         uint32
}

var version = [8]byte{'w', 'e', 'f', 't', 0, 0, 0, 1}

const (
	greetingTimeout = 5 * time.Second
	redialPause     = time.Millisecond
	maxHandshakes   = 4 * LastSlot
)

// When two devices dial each other, the lower slot's connection is the one to keep.
var errCrossed = errors.New("crossed")

func parseGreeting(message []byte) (g greeting, ok bool) {
	n, err := binary.Decode(message, binary.NativeEndian, &g)
	return g, err == nil && n == len(message) && g.Version == version && g.Slot >= FirstSlot && g.Slot <= LastSlot
}

func (h *Hub) greet(conn *net.UnixConn, peer unix.Ucred, files ...int) (sharing bool, err error) {
	g := greeting{Version: version, Identity: h.config.Identity, Slot: uint32(h.slot)}
	if h.shares(peer) {
		if arena, err := region.ArenaFD(); err == nil {
			var board int
			board, g.BoardAddress = h.config.Board.Share()
			files, sharing = append(files, board, arena), true
		}
	}
	message, _ := binary.Append(nil, binary.NativeEndian, g) // it has a fixed size
	return sharing, shm.SendFiles(conn, message, files...)
}

func (h *Hub) shares(peer unix.Ucred) bool {
	return h.config.Board != nil && region.MayShareWith(peer.Uid)
}

// track lets Close interrupt a handshake. It reports false, having closed conn, if there is to be none.
func (h *Hub) track(conn *net.UnixConn, limit int) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed || len(h.handshakes) >= limit {
		conn.Close()
		return false
	}
	h.handshakes[conn] = struct{}{}
	return true
}

func (h *Hub) untrack(conn *net.UnixConn) {
	conn.Close()
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.handshakes, conn)
}

// dial sees to it that c comes up or ends. It waits for a peer that is stopped. conn may be nil.
func (h *Hub) dial(c *Channel, conn *net.UnixConn) {
	for ; c.is(connecting); time.Sleep(redialPause) {
		var err error
		if conn == nil {
			conn, err = shm.Dial(socketName(c.slot))
		}
		if err == nil {
			err = h.offer(c, conn)
		}
		switch conn = nil; {
		case err == nil:
			return
		case errors.Is(err, errCrossed) || errors.Is(err, syscall.EAGAIN):
		case c.is(connecting):
			if isHangUp(err) {
				err = errNobody
			}
			c.end(err.Error())
		}
	}
	if conn != nil {
		conn.Close()
	}
}

func isHangUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

func (h *Hub) offer(c *Channel, conn *net.UnixConn) error {
	if !h.track(conn, math.MaxInt) {
		return net.ErrClosed
	}
	defer h.untrack(conn)
	peer, err := shm.Peer(conn)
	if err != nil {
		return err
	}
	segment, err := shm.NewSegment(segmentSize)
	if err != nil {
		return err
	}
	m := meeting{peer: peer, mem: segment.Mem, ours: 0, theirs: 1}
	defer m.discard()
	m.sharing, err = h.greet(conn, peer, segment.FD)
	if unix.Close(segment.FD); err != nil {
		return err
	}
	var message []byte
	var ok bool
	if message, m.files, err = shm.ReceiveFiles(conn); err != nil {
		return err
	}
	if m.greeting, ok = parseGreeting(message); !ok {
		if string(message) == errCrossed.Error() {
			return errCrossed
		}
		return fmt.Errorf("its process refused shared memory: %q", message)
	}
	if m.bell, err = sock.Detach(conn); err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if !c.is(connecting) {
		m.bell.Close()
		return net.ErrClosed
	}
	m.establish(c, m.bell)
	return nil
}

func (h *Hub) accepted(conn *net.UnixConn) {
	if h.track(conn, maxHandshakes) {
		h.engine.Running.Go(func() {
			defer h.untrack(conn)
			if err := h.answer(conn); err != nil {
				shm.Refuse(conn, err)
			}
		})
	}
}

func (h *Hub) answer(conn *net.UnixConn) error {
	_ = conn.SetReadDeadline(time.Now().Add(greetingTimeout))
	message, files, err := shm.ReceiveFiles(conn)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return errCrossed // a dialler that was stopped will try again
	} else if err != nil {
		return err
	}
	m := meeting{files: files, ours: 1, theirs: 0}
	defer m.discard()
	var ok bool
	switch m.greeting, ok = parseGreeting(message); {
	case h.config.Disabled:
		return errors.New("WEFT_SHM is off there, and must be the same at both ends")
	case !ok || len(files) == 0 || int(m.Slot) == h.slot:
		return errors.New("the two ends are different versions of Weft")
	}
	if m.peer, err = authenticate(conn, int(m.Slot)); err != nil {
		return err
	}
	if m.mem, err = shm.Map(files[0], 0, segmentSize); err != nil {
		return err
	}
	files[:1].Close()
	m.files = files[1:]
	return h.admit(conn, &m)
}

// authenticate checks that the caller is the process that holds slot.
func authenticate(conn *net.UnixConn, slot int) (unix.Ucred, error) {
	caller, err := shm.Peer(conn)
	if err != nil {
		return caller, err
	}
	holder, err := shm.Holder(socketName(slot))
	if err == nil && (holder.Uid != caller.Uid || holder.Pid != caller.Pid) {
		err = fmt.Errorf("the caller does not hold slot %d", slot)
	}
	return caller, err
}

func (h *Hub) admit(conn *net.UnixConn, m *meeting) (err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	slot := int(m.Slot)
	c := h.bySlot[slot].Load()
	switch {
	case h.closed:
		return net.ErrClosed
	case c == nil || c.hungUp():
		c = nil
	case c.is(up) || h.slot < slot:
		return errCrossed
	}
	if m.bell, err = sock.Detach(conn); err != nil {
		return err
	}
	if m.sharing, err = h.greet(conn, m.peer); err != nil {
		m.bell.Close()
		return err
	}
	if c == nil {
		c = h.add(slot)
	}
	m.establish(c, m.bell)
	return nil
}

// loopBack makes the channel between the device's own queue pairs, which is one ring. It needs mu.
func (h *Hub) loopBack() (*Channel, error) {
	segment, err := shm.NewSegment(halfBytes)
	if err != nil {
		return nil, err
	}
	unix.Close(segment.FD)
	m := meeting{mem: segment.Mem, peer: unix.Ucred{Pid: int32(os.Getpid())}, greeting: greeting{Identity: h.config.Identity}}
	defer m.discard()
	var pull sock.Socket
	if m.bell, pull, err = sock.Pair(); err != nil {
		return nil, err
	}
	if arena, err := region.ArenaFD(); err == nil && h.config.Board != nil {
		var board int
		board, m.BoardAddress = h.config.Board.Share()
		m.files, m.sharing = shm.Files{board, arena}, true
		defer func() { m.files = nil }() // they are only borrowed
	}
	c := h.add(h.slot)
	m.establish(c, pull)
	return c, nil
}

// A meeting is what a handshake has gathered.
type meeting struct {
	greeting
	peer         unix.Ucred
	files        shm.Files // the peer's board and arena, or none
	sharing      bool      // the peer has ours
	mem          []byte
	ours, theirs int // halves of mem
	bell         sock.Socket
}

func (m *meeting) discard() {
	m.files.Close()
	if m.mem != nil {
		shm.Unmap(m.mem)
	}
}

// establish needs the hub's lock.
func (m *meeting) establish(c *Channel, pull sock.Socket) {
	c.pid, c.bell, c.pull = int(m.peer.Pid), m.bell, pull
	ourLanes, theirLanes := c.install(m.mem, m.ours, m.theirs)
	if m.mem = nil; m.sharing {
		c.peerLanes = theirLanes
	}
	if len(m.files) == 2 && c.hub.config.Board != nil && (c.slot == c.hub.slot || int(m.peer.Uid) == os.Geteuid()) {
		c.direct, _ = region.NewPeer(region.PeerConfig{ // the rings do without it
			BoardFD: m.files[0], ArenaFD: m.files[1], BoardAddress: m.BoardAddress, Identity: m.Identity,
			Lanes: ourLanes, PID: c.pid, Socket: c.bell.FD(),
		})
	}
	c.start()
}
