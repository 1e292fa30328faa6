package node

import (
	"errors"
	"fmt"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/region"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/flow"
	"github.com/weft-rdma/weft/rds/internal/inbox"
	"github.com/weft-rdma/weft/rds/internal/session"
)

// From this size a datagram is written from the caller's buffer, and copied for
// replay while the peer is already reading it.
const writeThroughFrom = 64 << 10

// A guest gathers this much for one wake-up of its host, which costs more than a write does.
const guestGather = 3 * sock.GatherBytes

// A server with requests still to read writes its transfers in parts of this size, so
// that its client can be taking one and asking for more while the next is made.
const pipelinedGather = 48 << 10

// crypto/tls cannot be asked for a new key, so a connection is replaced within RFC 8446's margin for AES-GCM.
const bytesPerKey = 256 << 30

var errKeyWorn = errors.New("its TLS key has been used enough")

// writer is the sending state of a peer's connection.
type writer struct {
	writing   bool // a goroutine is, with peer.mu released
	blocked   bool // the socket is full
	scheduled bool // the peer's goroutine has been asked to write
	hangingUp bool
	vector    sock.Vector

	gatherLimit int
	gathered    int // bytes enqueued since the last write began
	burst       sock.Burst
}

// A sender is a flow to another host.
type sender struct {
	session.Sender
	peer   *peer
	waiter spin.Waiter
	polled bool // a goroutine is using waiter
}

// Open starts a flow to another host.
func (n *Node) Open(params flow.Params) (*flow.Flow, error) {
	p, err := n.lockPeerToSend(params.Dst.Addr())
	if err != nil {
		return nil, err
	}
	defer p.mu.Unlock()
	s := &sender{peer: p}
	s.Init(params, &p.mu, s)
	if err := p.session.Add(clock.Now(), &s.Sender); err != nil {
		return nil, err
	}
	p.start()
	p.settle()
	return &s.Flow, nil
}

func (s *sender) Name() string { return "tcp" }

func (s *sender) Put(datagram []byte) flow.Verdict {
	verdict := s.Admit()
	if verdict == flow.Accepted && !s.fill(s.peer.session.Enqueue(&s.Sender, len(datagram)), datagram) {
		s.push()
	}
	return verdict
}

func (s *sender) Admits() flow.Verdict { return s.Admit() }

func (s *sender) CarriesRDMA() error { return s.peer.session.CarriesRDMA() }

func (s *sender) Copy(*flow.Transfer) (uint64, bool) { return 0, false }

func (s *sender) PutRecords(r *flow.Records) {
	slot := s.peer.session.EnqueueRecords(&s.Sender, r)
	s.peer.gathered += wire.FrameLen + wire.StepLen + len(r.Datagram)
	switch p := s.peer; {
	case s.fill(slot, r.Payload) || !r.Ends():
	case p.gathered+len(r.Payload) > pipelinedGather && s.Inbox.HasUnread():
		p.write()
		p.schedule()
	default:
		s.push()
	}
}

func (s *sender) PutRun(messages []inbox.Message) (count int) {
	written := true
	for ; count < len(messages) && s.Suits(&messages[count]) && s.Admit() == flow.Accepted; count++ {
		m := &messages[count]
		m.N = len(m.Buf)
		if written = s.fill(s.peer.session.Enqueue(&s.Sender, m.N), m.Buf); written {
			return count + 1 // the lock was released, so the socket may be closing
		}
	}
	if !written {
		s.push()
	}
	return count
}

// fill completes the record that has just been enqueued, and reports whether it was time to write.
func (s *sender) fill(slot, datagram []byte) (written bool) {
	p := s.peer
	p.gathered += wire.FrameLen + len(datagram)
	if len(datagram) >= writeThroughFrom {
		p.writeThrough(slot, datagram)
	} else if copy(slot, datagram); p.gathered+len(datagram) > p.gatherLimit && p.canWrite() {
		p.write()
	} else {
		return false
	}
	p.schedule()
	s.collectAcks()
	return true
}

// push writes now, or leaves that to the peer's goroutine. It expects
// more from a socket that has more to read, and so to answer.
func (s *sender) push() {
	switch p := s.peer; {
	case p.scheduled || !p.canWrite():
	case p.burst.Inline() && (p.burst.IsFirst() || !s.Inbox.HasUnread()):
		p.write()
	default:
		p.scheduled = true
		p.node.deferred.Store(p)
		spin.Signal(p.wake)
	}
	s.peer.schedule()
}

// PushDeferred writes what was last left to a peer's goroutine. A caller that is
// about to wait for an answer has nothing better to do, and may hold the only CPU.
func (n *Node) PushDeferred() {
	if n.deferred.Load() == nil {
		return
	}
	if p := n.deferred.Swap(nil); p != nil {
		p.mu.Lock()
		p.write()
		p.schedule()
		p.mu.Unlock()
	}
}

// collectAcks reads for a streaming sender, which spares the poller a wake-up per acknowledgement.
func (s *sender) collectAcks() {
	if n := s.peer.node; n.Busy() {
		s.Mu.Unlock()
		n.Poll(nil)
		s.Mu.Lock()
	}
}

func (s *sender) Solicit(bool) bool {
	p := s.peer
	acked := s.Acked
	if s.Outstanding() {
		p.session.Solicit(&s.Sender)
	}
	p.write()
	p.schedule()
	if !s.Reachable || s.polled || !p.node.Busy() && !p.session.AwaitsTCP() {
		return s.Acked != acked
	}
	s.polled = true
	s.Mu.Unlock()
	news := s.waiter.WaitUnlocked(func() bool {
		got := p.node.Poll(nil) || p.node.readable.Glance()
		s.Mu.Lock()
		defer s.Mu.Unlock()
		if p.conn != nil && p.collectTCPAcks() {
			p.settle()
		}
		return got || s.Acked != acked
	})
	s.Mu.Lock()
	s.polled = false
	return news
}

func (s *sender) Park() { s.peer.node.RelyOnPoller(s.Wait) }

func (s *sender) Abandon(cause error) {
	if !s.HasEnded() {
		s.peer.session.End(&s.Sender, cause)
		s.peer.settle()
	}
}

func (p *peer) canWrite() bool { return p.conn != nil && !p.writing && !p.blocked && !p.conn.finished }

// write sends a batch of the session's output, if nobody else is sending, and
// leaves the rest to the peer's goroutine. It releases mu meanwhile.
func (p *peer) write() { p.writeThrough(nil, nil) }

// writeThrough is write when slot, a payload just enqueued, has yet to be filled
// from datagram.
func (p *peer) writeThrough(slot, datagram []byte) {
	if !p.canWrite() {
		copy(slot, datagram)
		return
	}
	c, offered := p.conn, 0
	slotPending := slot != nil
	for _, segment := range p.session.Output() {
		data := segment.Data
		offered += len(data)
		if at := region.Address(slot) - region.Address(data); slotPending && at < uintptr(len(data)) {
			p.vector.Add(data[:at])
			p.vector.Add(datagram)
			data, slotPending = data[int(at)+len(slot):], false
		}
		p.vector.Add(data)
	}
	if slotPending {
		copy(slot, datagram) // it is not in this batch, so nothing holds its memory
		slot = nil
	}
	p.gathered = 0
	if offered > 0 {
		credit := c.credit
		p.writing = true
		p.mu.Unlock()
		var n int
		var err error
		switch {
		case c.tls != nil:
			n, err = c.tls.Write(p.vector)
		case c.host != nil:
			n, err = c.tcp.Write(p.vector)
		default:
			n = c.writeToHost(p.vector, credit)
		}
		copy(slot, datagram)
		p.mu.Lock()
		p.wrote(n, offered, err)
	}
	switch more := p.session.HasOutput(); {
	case c.finished || more && !p.blocked && !p.scheduled:
		p.scheduled = true
		spin.Signal(p.wake)
	case p.hangingUp && !more && !p.blocked:
		p.blocked = true
		c.tcp.CloseWrite()
	}
}

func (p *peer) wrote(n, offered int, err error) {
	c := p.conn
	p.writing = false
	p.burst.Wrote()
	p.vector.Reset()
	p.session.Wrote(n)
	p.watchAnswer(c)
	if c.written += uint64(n); c.tls != nil && c.written > bytesPerKey {
		c.cut(errKeyWorn)
	}
	if c.host == nil {
		c.credit -= n
		p.blocked = c.credit <= 0
	} else if n < offered || c.tls != nil && c.tls.Backlogged() {
		p.block(err)
	}
}

// block stops writing until the socket has room, or for good after an error.
func (p *peer) block(err error) {
	c := p.conn
	p.blocked = true
	if err == nil {
		if c.onWritable == nil {
			c.onWritable = c.writable
		}
		err = c.host.writable.Watch(c.tcp.FD(), c.onWritable)
	}
	if err != nil {
		c.cut(fmt.Errorf("the connection broke: %w", err))
	}
}

// writable is the poller's handler.
func (c *conn) writable() {
	p := c.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conn != c || !p.blocked {
		return
	}
	var err error
	if c.tls != nil {
		var flushed bool
		if flushed, err = c.tls.Flush(); !flushed && err == nil {
			return
		}
	}
	c.host.writable.Ignore(c.tcp.FD())
	if err != nil {
		p.block(err)
		return
	}
	p.blocked = false
	p.write()
	p.schedule()
}
