// Package flow holds the sender's side of RDS's promise, whatever carries it.
//
// A flow is the records from one socket to one destination: datagrams, and the
// steps of RDMA. Each is counted as accepted, then sent, then acknowledged. When a
// flow ends with any that are not acknowledged, they all fail together and its
// owner gets a [Report].
package flow

import (
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/rdshook"
	"github.com/weft-rdma/weft/internal/records"
	"github.com/weft-rdma/weft/internal/spin"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/inbox"
)

// Why flows fail.
var (
	ErrUnbound    = errors.New("no socket is bound to that port")
	ErrPeerClosed = errors.New("the receiving socket closed")
	ErrPeerGone   = errors.New("the receiving socket is gone")
)

var (
	failedFlows  = inspect.RDSCounters.New("send_flows_failed")
	notDelivered = inspect.RDSCounters.New("send_not_delivered")
	inDoubt      = inspect.RDSCounters.New("send_in_doubt")
)

// A Verdict is the outcome of offering a datagram to a flow.
type Verdict uint8

// Any verdict but Accepted means that the datagram was not taken.
const (
	Accepted  Verdict = iota
	Congested         // the receiving port is
	Full              // the flow's send space is
	Ended
)

// A Report accounts for the datagrams that a failed flow held.
type Report struct {
	Dst                   netip.AddrPort
	NotDelivered, InDoubt int
	Cause                 error
}

// An Owner is the socket that a flow belongs to. It is called with the flow's lock held.
type Owner interface {
	// FlowEnded is called once. The report is nil if nothing was outstanding.
	FlowEnded(f *Flow, r *Report)
	// PortCleared says that a port that refused a datagram is worth trying again.
	PortCleared(port uint16)
	// Completed reports a transfer that failed, or that was asked about.
	Completed(f *Flow, o Outcome)
}

// A Transport carries one flow. It is called with the flow's lock held, and may
// release it for a while.
type Transport interface {
	// Put takes a copy of p if it can.
	Put(p []byte) Verdict
	// PutRun takes the first messages that are [Flow.Suits] and need no waiting,
	// which may be none, sets their N, and returns how many.
	PutRun(messages []inbox.Message) int
	// Admits is [Flow.Admit], once the transport has caught up with its receiver.
	Admits() Verdict
	// CarriesRDMA fails if the receiver is known to have none.
	CarriesRDMA() error
	// PutRecords takes copies of r's records, with no other in between.
	PutRecords(r *Records)
	// Copy makes a transfer by itself, or else reports false. It returns an atomic's old value.
	Copy(t *Transfer) (old uint64, ok bool)
	// Solicit asks the receiver for room, or else to acknowledge all, and polls
	// briefly. If it reports no news, that will come through [Flow.Changed].
	Solicit(all bool) bool
	// Park is [Flow.Wait], with whatever the transport needs to bring news meanwhile.
	Park()
	// Abandon ends the flow at once, unless it has ended.
	Abandon(cause error)
	// Name is "shm" or "tcp".
	Name() string
}

// Params are what a flow takes from its socket.
type Params struct {
	Src, Dst   netip.AddrPort
	SendBuffer int
	Timeout    time.Duration
	Owner      Owner
	Inbox      *inbox.Inbox
	Events     rdshook.Events // nil unless the socket is the drop-in's

	// DropUnbound fails datagrams for a port of this host that is not bound, without waiting for Timeout.
	DropUnbound bool
}

// A Flow is embedded by each transport's sender. Mu guards all but Params, of which it guards SendBuffer.
type Flow struct {
	Params
	Mu        *spin.Mutex
	Transport Transport

	Queue                 records.Queue // datagrams that only this process holds, or may have to send again
	Accepted, Sent, Acked uint64        // Sent counts those that may have left
	Reachable             bool          // the receiving socket is known to be within reach
	Congested             bool
	IsLocal               bool // the receiver is reached through shared memory
	transfers

	ended   bool
	refused bool // the owner awaits PortCleared
	filled  bool // Events awaits Drained
	report  *Report
	changed sync.Cond
}

// Init prepares a flow that is guarded by mu.
func (f *Flow) Init(p Params, mu *spin.Mutex, t Transport) {
	f.Params, f.Mu, f.Transport, f.changed.L = p, mu, t, mu
	f.Limit = NoLimit
}

// Admit says whether the flow can take another datagram. As in Linux, the last
// one admitted may overshoot the limit, so any size works with any buffer.
func (f *Flow) Admit() Verdict {
	switch {
	case f.ended:
		return Ended
	case f.Congested:
		return Congested
	case f.Queue.Len().Bytes >= f.SendBuffer:
		return Full
	}
	return Accepted
}

// Suits reports whether m is a datagram for this flow.
func (f *Flow) Suits(m *inbox.Message) bool { return m.Addr == f.Dst && len(m.Buf) <= wire.MaxPayload }

// Outstanding reports whether any record awaits its acknowledgement.
func (f *Flow) Outstanding() bool { return f.Acked < f.Accepted }

// IsIdle reports whether the flow could end with nobody the worse.
func (f *Flow) IsIdle() bool { return !f.Outstanding() && !f.transferring }

// HasEnded reports whether [Flow.End] was called.
func (f *Flow) HasEnded() bool { return f.ended }

// Report returns the account of a flow that has failed, or nil.
func (f *Flow) Report() *Report { return f.report }

// WatchCongestion asks for one call of PortCleared.
func (f *Flow) WatchCongestion() { f.refused = true }

// WatchRoom tells Events, if there are any, that the flow is full, and later that it is not.
func (f *Flow) WatchRoom() {
	if f.Events != nil && !f.filled {
		f.filled = true
		f.Events.Filled()
	}
}

func (f *Flow) wakeWaiters() {
	if f.filled && (f.ended || f.Admit() != Full && !f.transferring) {
		f.filled = false
		f.Events.Drained()
	}
	f.changed.Broadcast()
}

// Wait parks until [Flow.Changed].
func (f *Flow) Wait() { f.changed.Wait() }

// Changed wakes those who wait for space, acknowledgements or the end.
func (f *Flow) Changed() {
	if f.refused && (!f.Congested || f.ended) {
		f.refused = false
		f.Owner.PortCleared(f.Dst.Port())
	}
	f.wakeWaiters()
}

// End drops what is queued and tells the owner. A transport that knows that
// nothing after Acked arrived lowers Sent first.
func (f *Flow) End(cause error) {
	report, hadTransfers := Report{f.Dst, int(f.Accepted - f.Sent), int(f.Sent - f.Acked), cause}, f.Unsettled > 0 || f.transferring
	if f.dropSteps(&report); hadTransfers || report.NotDelivered+report.InDoubt > 0 {
		f.report = new(report)
		failedFlows.Add(1)
		notDelivered.Add(uint64(report.NotDelivered))
		inDoubt.Add(uint64(report.InDoubt))
	}
	f.ended, f.Reachable = true, false
	f.Queue.Clear()
	f.Owner.FlowEnded(f, f.report)
	f.Changed()
}

// Describe is the flow as rds-info shows it.
func (f *Flow) Describe() inspect.Flow {
	return inspect.Flow{
		Dst: f.Dst, Transport: f.Transport.Name(), Open: f.Reachable, Congested: f.Congested,
		Accepted: f.Accepted, Unsent: f.Accepted - f.Sent, Unacknowledged: f.Sent - f.Acked,
		QueuedBytes: f.Queue.Len().Bytes,
	}
}
