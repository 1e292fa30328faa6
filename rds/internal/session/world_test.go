package session

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

// A world is two hosts, their sockets and a TCP connection, with no clock and
// no randomness but its own. It keeps a ledger against which to check the promise.
type world struct {
	rand   *rand.Rand
	now    time.Duration
	hosts  [2]*host
	ledger []*account

	sendBuffer, receiveBuffer int
	asLinux                   bool          // both ends take the other for Linux
	downSince                 time.Duration // of the link, or Never
}

const (
	firstPort, portCount = 100, 3
	timeout              = 30 * time.Second
)

type host struct {
	world   *world
	addr    netip.Addr
	session *Session
	sockets [portCount]*socket // nil while unbound
	changed []uint16           // ports whose congestion the session has yet to hear of
	conn    *endpoint
}

type socket struct {
	inbox  *inbox.Inbox
	flows  [portCount]*account
	paused bool
	latest map[netip.AddrPort]int // the newest flow heard from each source
}

// An account follows one flow from outside.
type account struct {
	sender   Sender
	serial   int
	placed   uint64
	placedIn *socket
	crashed  bool // its sender did, so nobody is left to tell
	dropped  bool // its sender gave it up
}

func (*account) FlowEnded(*flow.Flow, *flow.Report) {}
func (*account) PortCleared(uint16)                 {}
func (*account) Completed(*flow.Flow, flow.Outcome) {}

// An endpoint is one host's end of a TCP connection.
type endpoint struct {
	peer     *endpoint
	unacked  []byte // written, and not yet at the peer's kernel
	received []byte // acknowledged to the peer, and not yet read
	arrived  int
	broken   bool
}

// violation is what a world panics with.
type violation string

func check(ok bool, format string, args ...any) {
	if !ok {
		panic(violation(fmt.Sprintf(format, args...)))
	}
}

func newWorld(r *rand.Rand, sendBuffer, receiveBuffer int) *world {
	w := &world{rand: r, downSince: Never, sendBuffer: sendBuffer, receiveBuffer: receiveBuffer}
	for i := range w.hosts {
		w.hosts[i] = &host{world: w, addr: netip.AddrFrom4([4]byte{192, 0, 2, byte(1 + i)})}
	}
	for _, h := range w.hosts {
		h.boot()
	}
	return w
}

func (h *host) other() *host {
	if h.world.hosts[0] == h {
		return h.world.hosts[1]
	}
	return h.world.hosts[0]
}

func (h *host) boot() {
	h.session = New(h, h.other().addr, h.world.rand.Uint32())
	for i := range h.sockets {
		h.bind(i)
	}
}

func (h *host) Inbox(port uint16) *inbox.Inbox {
	if i := port - firstPort; i < portCount && h.sockets[i] != nil {
		return h.sockets[i].inbox
	}
	return nil
}

func (h *host) BoundElsewhere(uint16) bool { return false }

func (h *host) Channel(uint16) *Channel { return nil }

func (h *host) MarkCongested(m *wire.CongestionMap) {
	for i, s := range h.sockets {
		if s != nil && s.inbox.Congested() {
			m.Set(uint16(firstPort + i))
		}
	}
}

func (h *host) bind(i int) {
	if h.sockets[i] == nil {
		in := inbox.New(h.world.receiveBuffer, func() { h.changed = append(h.changed, uint16(firstPort+i)) })
		h.sockets[i] = &socket{inbox: in, latest: map[netip.AddrPort]int{}}
	}
}

func (h *host) closeSocket(i int) {
	s := h.sockets[i]
	if s == nil {
		return
	}
	for to := range s.flows {
		h.cancel(i, to)
	}
	h.readQueue(s, 1<<30) // what it held was placed
	s.inbox.Close()
	h.sockets[i] = nil
	h.session.PortClosed(uint16(firstPort + i))
}

func (h *host) cancel(from, to int) {
	if s := h.sockets[from]; s != nil && s.flows[to] != nil && !s.flows[to].sender.HasEnded() {
		s.flows[to].dropped = true
		h.session.End(&s.flows[to].sender, errors.New("cancelled"))
	}
}

func (h *host) crash() {
	for i, s := range h.sockets {
		if s == nil {
			continue
		}
		for _, a := range s.flows {
			if a != nil && !a.sender.HasEnded() {
				a.crashed = true
			}
		}
		h.readQueue(s, 1<<30)
		h.sockets[i] = nil
	}
	h.conn.reset()
	h.conn, h.changed = nil, nil
	h.boot()
}

var filler = func() []byte {
	b := make([]byte, wire.MaxPayload+256)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// Every datagram starts with its flow's serial and its own number.
const labelLen = 8

func (h *host) write(from, to, size int) {
	w, s := h.world, h.sockets[from]
	if s == nil {
		return
	}
	a := s.flows[to]
	if a == nil || a.sender.HasEnded() {
		a = &account{serial: len(w.ledger)}
		a.sender.Init(flow.Params{
			Src: netip.AddrPortFrom(h.addr, uint16(firstPort+from)), Dst: netip.AddrPortFrom(h.other().addr, uint16(firstPort+to)),
			SendBuffer: w.sendBuffer, Timeout: timeout, Owner: a,
		}, new(spin.Mutex), nil)
		check(h.session.Add(w.now, &a.sender) == nil, "a flow was refused")
		s.flows[to], w.ledger = a, append(w.ledger, a)
	}
	if a.sender.Admit() == flow.Accepted {
		number := a.sender.Accepted
		slot := h.session.Enqueue(&a.sender, size)
		copy(slot, filler[uint8(number):])
		binary.LittleEndian.PutUint64(slot, uint64(a.serial)<<32|number)
	}
}

func (h *host) readQueue(s *socket, most int) {
	for m := []inbox.Message{{Buf: readBuffer}}; most > 0 && !s.inbox.Empty(); most-- {
		s.inbox.Take(m)
		h.record(s, m[0])
	}
}

var readBuffer = make([]byte, wire.MaxPayload)

// record checks a datagram that reached s against all that came before.
func (h *host) record(s *socket, m inbox.Message) {
	label := binary.LittleEndian.Uint64(m.Buf)
	serial, number := int(label>>32), uint64(uint32(label))
	check(m.N >= labelLen && serial < len(h.world.ledger), "a datagram that nobody sent")
	a := h.world.ledger[serial]
	check(bytes.Equal(m.Buf[labelLen:m.N], filler[uint8(number):][labelLen:m.N]), "flow %d: datagram %d is damaged", serial, number)
	check(m.Addr == a.sender.Src && h.sockets[a.sender.Dst.Port()-firstPort] == s, "flow %d has the wrong ends", serial)
	check(number == a.placed, "flow %d: datagram %d arrived in place of %d", serial, number, a.placed)
	check(a.placedIn == nil || a.placedIn == s, "flow %d continued into its socket's successor", serial)
	check(serial >= s.latest[m.Addr], "flow %d arrived after its successor", serial)
	a.placed, a.placedIn, s.latest[m.Addr] = a.placed+1, s, serial
}

func (w *world) connect() {
	a, b := w.hosts[0], w.hosts[1]
	if w.downSince != Never || a.conn != nil || b.conn != nil {
		return
	}
	a.conn, b.conn = &endpoint{}, &endpoint{}
	a.conn.peer, b.conn.peer = b.conn, a.conn
	dialect := map[bool]Dialect{true: Linux, false: Weft}[w.asLinux]
	a.session.Connected(w.now, dialect, dialect)
	b.session.Connected(w.now, dialect, dialect)
}

func (e *endpoint) reset() {
	if e != nil {
		e.broken, e.peer.broken = true, true
	}
}

// send writes at most n bytes of the session's output.
func (h *host) send(n int) {
	if h.conn == nil || h.conn.broken || !h.session.HasOutput() {
		return
	}
	written := 0
	for _, segment := range h.session.Output() {
		part := segment.Data[:min(len(segment.Data), n-written)]
		h.conn.unacked, written = append(h.conn.unacked, part...), written+len(part)
	}
	h.session.Wrote(written)
}

// carry moves at most n bytes to the peer's kernel. The acknowledgement may lag.
func (h *host) carry(n int) {
	e := h.conn
	if e == nil || e.broken || h.world.downSince != Never {
		return
	}
	n = min(n, len(e.unacked))
	e.peer.received, e.unacked = append(e.peer.received, e.unacked[:n]...), e.unacked[n:]
	e.peer.arrived += n
	if h.world.rand.IntN(4) > 0 || n == 0 {
		h.session.Acknowledged(len(e.unacked))
	}
}

// receive reads at most n bytes, as a node does, perhaps for a reader that waits on a socket.
func (h *host) receive(n int, waiting *socket) {
	e, s := h.conn, h.session
	if e == nil {
		return
	}
	if len(e.received) == 0 && e.broken {
		h.disconnect(errors.New("reset"))
		return
	}
	var offer *Offer
	if waiting != nil && !waiting.paused {
		offer = &Offer{Inbox: waiting.inbox, Message: inbox.Message{Buf: readBuffer[:h.world.rand.IntN(len(readBuffer))]}}
	}
	for range 2 {
		data := e.received[:min(n, len(e.received))]
		var err error
		if s.Awaited() > 0 && len(data) > 0 && h.world.rand.IntN(2) == 0 && s.Body(offer) != nil {
			data = data[:copy(s.Body(offer), data)]
			err = s.Filled(h.world.now, len(data))
		} else {
			err = s.Input(h.world.now, data, offer)
		}
		check(err == nil, "an honest peer was blamed: %v", err)
		e.received = e.received[len(data):]
	}
	s.Withdraw()
	if offer != nil && offer.Taken {
		h.record(waiting, offer.Message)
	}
}

func (h *host) disconnect(cause error) {
	h.conn = nil
	h.session.Disconnected(h.world.now, cause)
}

func (h *host) announceCongestion() {
	for _, port := range h.changed {
		h.session.PortChanged(port)
	}
	h.changed = h.changed[:0]
}

func (w *world) pass(d time.Duration) {
	w.now += d
	for _, h := range w.hosts {
		if w.now >= h.session.Due() && h.session.Tick(w.now, min(w.now, w.downSince)) != nil {
			h.conn.reset()
		}
	}
}

// runSmoothly does one round of everything that a healthy system does.
func (w *world) runSmoothly(d time.Duration) {
	w.connect()
	for range 4 {
		for _, h := range w.hosts {
			h.announceCongestion()
			h.send(1 << 30)
			h.carry(1 << 30)
			h.other().receive(1<<30, nil)
			for _, s := range h.sockets {
				if s != nil && !s.paused {
					h.readQueue(s, 1<<30)
				}
			}
		}
	}
	w.pass(d)
}

func (w *world) settled() bool {
	for _, a := range w.ledger {
		if !a.crashed && !a.sender.HasEnded() && a.sender.Outstanding() {
			return false
		}
	}
	return true
}

// audit checks what each sender was told against what arrived, and counts the flows that failed.
func (w *world) audit() (failures int) {
	for _, a := range w.ledger {
		f := &a.sender.Flow
		least, most := f.Accepted, f.Accepted
		if r := f.Report(); r != nil {
			most -= uint64(r.NotDelivered)
			least = most - uint64(r.InDoubt)
			if !a.dropped {
				failures++
			}
		} else if a.crashed {
			least = f.Acked
		}
		check(least <= a.placed && a.placed <= most,
			"flow %d: %d of %d arrived, but its sender believes %d to %d did", a.serial, a.placed, f.Accepted, least, most)
	}
	return failures
}
