package perf

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/clock"
	"github.com/weft-rdma/weft/internal/wire/stress"
	"github.com/weft-rdma/weft/rds"
)

const (
	maxBatch      = 32
	maxBatchBytes = 256 << 10 // so that a batch is still in the cache when it is checked
	timedSendGap  = 16        // reading the clock costs as much as a small send, so few sends are timed
	retryDelay    = time.Millisecond
)

// A task is one RDS socket that converses with every task of the peer.
// A plain send never blocks, so one congested lane does not hold up the others.
// Those of RDMA could, but the sockets' buffers have room for all that is in flight.
type task struct {
	conn    *rds.Conn
	shape   *shape
	monitor bool        // wait for the congestion monitor rather than retry on a timer
	retry   *time.Timer // fires when a refused send is worth another try
	batch   []rds.Message
	notices chan stress.Notice // nil but in the first task of a run with Weft

	mu        sync.Mutex
	lanes     []lane // in the order of the peer's ports
	datagram  []byte // the pattern, behind room for a header
	mode      requestMode
	untimed   uint // requests to send before the next timed one
	sample    StressSample
	checked   uint64
	retryIdle bool
	rdma      *rdmaTask // nil in a run without transfers
}

// A requestMode says whether a task sends requests of its own. It acknowledges the peer's in any case.
type requestMode uint8

const (
	requestNever requestMode = iota
	requestNow
	// Oracle's active end binds its ports after the handshake, and Linux drops what comes earlier.
	requestOnceHeard
)

func newTask(conn *rds.Conn, peer netip.Addr, o stress.Options, want *shape, mode requestMode) *task {
	largest := max(want.requestSize, want.ackSize)
	t := &task{
		conn: conn, shape: want, monitor: o.CongestionMonitor, mode: mode,
		retry:    time.NewTimer(0), // the first pass sends the opening requests
		batch:    make([]rds.Message, min(max(maxBatchBytes/largest, 1), maxBatch)),
		datagram: make([]byte, largest),
	}
	copy(t.datagram[stress.FamilyOf(peer).HeaderLen():], want.pattern)
	for i := range t.batch {
		t.batch[i].Buf = make([]byte, largest)
	}
	for i := range int(o.Tasks) {
		t.lanes = append(t.lanes, newLane(conn.LocalAddrPort(), taskAddr(peer, o, i), int(o.Depth)))
	}
	return t
}

func (t *task) routines() []func(context.Context) error {
	routines := []func(context.Context) error{t.routineReceive, t.routineRetry, t.routineMonitor}
	if t.rdma != nil {
		routines = append(routines, t.routineComplete)
	}
	return routines
}

// routineReceive does the task's work: it checks what arrives and sends what that allows.
func (t *task) routineReceive(context.Context) error {
	for {
		n, readErr := t.conn.ReadBatch(t.batch)
		if err := t.handle(t.batch[:n]); err != nil {
			return err
		}
		if readErr != nil {
			return readErr
		}
	}
}

// routineRetry resumes the lanes whose sends were refused.
func (t *task) routineRetry(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-t.retry.C:
			if err := t.resume(0); err != nil {
				return err
			}
		}
	}
}

// routineMonitor resumes the lanes whose ports are no longer congested.
func (t *task) routineMonitor(ctx context.Context) error {
	for {
		cleared, err := t.conn.WaitCleared(ctx, rds.AllPortGroups)
		if err == nil {
			err = t.resume(cleared)
		}
		if err != nil {
			return err
		}
	}
}

func (t *task) handle(batch []rds.Message) error {
	now := clock.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range batch {
		m := &batch[i]
		l := t.laneFrom(m.Addr)
		if l == nil || m.N < len(l.awaited) && t.takeNotice(m.Buf[:m.N]) {
			continue
		}
		op, slot, err := l.accept(m.Buf[:m.N], m.Cookie, t.shape)
		if err == nil && l.rdma != nil {
			err = t.acceptRDMA(l, op, slot, m)
		}
		if err != nil {
			return fmt.Errorf("datagram from %v to %v: %w", m.Addr, t.conn.LocalAddrPort(), err)
		}
		l.heard, l.heardAt = true, now
		t.checked++
		t.sample.Bytes += uint64(m.N)
		if op == stress.OpAck {
			t.sample.RTT.Record(max(now-l.sentAt[slot], 0))
		} else {
			t.sample.RequestsReceived++
		}
		if err := t.pump(l); err != nil {
			return err
		}
	}
	return t.pollCompletions()
}

// laneFrom returns nil for a sender that has no part in the run.
func (t *task) laneFrom(src netip.AddrPort) *lane {
	if i := int(src.Port() - t.lanes[0].dst.Port()); i < len(t.lanes) && t.lanes[i].dst == src {
		return &t.lanes[i]
	}
	return nil
}

func (t *task) resume(clearedGroups uint64) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.retryIdle = true
	for i := range t.lanes {
		l := &t.lanes[i]
		if clearedGroups&rds.PortGroup(l.dst.Port()) != 0 {
			l.congested = false
		}
		if err := t.pump(l); err != nil {
			return err
		}
	}
	return nil
}

// pump sends the acks that a lane owes, then as many requests as its depth allows.
func (t *task) pump(l *lane) error {
	if err := t.startUnfencedReads(l); err != nil {
		return err
	}
	for l.theirs.length > 0 && (l.rdma == nil || l.rdma.canAck(l.theirs.oldest)) {
		if sent, err := t.send(l, stress.OpAck, l.theirs.oldest); !sent {
			return err
		}
		l.theirs.pop()
	}
	for !l.ours.full() && (t.mode == requestNow || t.mode == requestOnceHeard && l.heard) {
		slot, start := l.ours.next(), clock.Now()
		if sent, err := t.send(l, stress.OpRequest, slot); !sent {
			return err
		}
		l.sentAt[slot] = start
		l.ours.push()
		t.sample.RequestsSent++
		if t.untimed == 0 {
			t.untimed = timedSendGap
			t.sample.sendTime += clock.Now() - start
			t.sample.sendsTimed++
		}
		t.untimed--
	}
	return nil
}

// send returns false and no error when the lane must wait, having arranged for it to be resumed.
func (t *task) send(l *lane, op stress.Op, slot int) (sent bool, err error) {
	if l.congested {
		return false, nil
	}
	datagram := t.datagram[:t.shape.size(op)]
	copy(datagram, l.outgoing)
	stress.Restamp(datagram, l.sendSeq, uint16(slot), op)
	switch {
	case l.rdma == nil:
		_, err = t.conn.TryWrite(datagram, l.dst)
	case op == stress.OpRequest:
		err = t.sendWithCookie(l, slot, datagram)
	default:
		err = t.sendAfterTransfer(l, slot, datagram)
	}
	switch {
	case err == nil:
		l.sendSeq++
		t.sample.Bytes += uint64(len(datagram))
		return true, nil
	case t.monitor && errors.Is(err, syscall.ENOBUFS):
		l.congested = true
	case !errors.Is(err, syscall.ENOBUFS) && !errors.Is(err, syscall.EAGAIN):
		return false, err
	case t.retryIdle:
		t.retryIdle = false
		t.retry.Reset(retryDelay)
	}
	return false, nil
}

// collect moves what the task has measured since the last call into sample.
func (t *task) collect(sample *StressSample) {
	t.mu.Lock()
	defer t.mu.Unlock()
	sample.add(&t.sample)
	t.sample = StressSample{}
}

func (t *task) stopRequesting() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.mode = requestNever
}

// findLane returns the peer of the first lane that matches.
func (t *task) findLane(match func(*lane) bool) (dst netip.AddrPort, found bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range t.lanes {
		if match(&t.lanes[i]) {
			return t.lanes[i].dst, true
		}
	}
	return netip.AddrPort{}, false
}
