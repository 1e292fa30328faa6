package soft

import (
	"time"

	"github.com/weft-rdma/weft/internal/clock"
)

// A program with two CQs tends to wait for its Send, and then for the answer. If the
// acknowledgement rides on the answer, the second wait starts late. One of its own, in a ring,
// saves a quarter of ib_send_lat between cores that share a cache, and costs a fifth between
// others. A virtual machine's cores change from one to the other, so it is timed now and then.

const (
	acksPerTiming = 64
	cheapAck      = 90 * time.Nanosecond // with one reading of the clock
)

type earlyAcks struct {
	count uint32
	cost  time.Duration
}

// ackEarly sends the acknowledgement that is owed, if that pays. No batch may be open.
func (q *qp) ackEarly() {
	e := &q.earlyAcks
	if q.channel == nil || q.hasReplies() || q.doom != nil {
		return
	}
	e.count++
	switch {
	case e.count%acksPerTiming == 0:
		start := clock.Now()
		q.sendAck()
		q.endBatch()
		e.cost = (3*e.cost + min(clock.Now()-start, 2*cheapAck)) / 4
	case e.cost < cheapAck:
		q.sendAck()
		q.endBatch()
	}
}
