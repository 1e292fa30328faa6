package cmid

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/verbs"
)

// These are about what InfiniBand's connection manager takes.
const (
	answerTimeout = time.Minute
	timewait      = 2 * time.Second
)

// perftest dials while its server is still to bind, and on an adapter resolving takes long
// enough for that to work. The pauses double, and come to half a second.
const (
	firstRedial = 2 * time.Millisecond
	lastRedial  = 256 * time.Millisecond
)

// Connect sends a request. Nil params give the device's Read limits. Established follows,
// or ConnectResponse if the identifier has no queue pair to connect, or an error.
func (id *ID) Connect(params *Params) error {
	mu.Lock()
	defer mu.Unlock()
	if id.state != routeResolved {
		return id.wrongState("connecting")
	}
	qp, limit := id.Owner.QP(), id.device.Attr().MaxReads
	if err := id.setTerms(params, qp, Params{IRD: limit, ORD: limit}); err != nil {
		return err
	}
	if id.looksUp() {
		qp = nil
	} else if qp != nil && qp.Attr().State > verbs.StateInit {
		return invalid("QP %#06x is in %v; to be connected, it must be in INIT", qp.Num(), qp.Attr().State)
	}
	ctx, local, to, offer := id.beginConnecting(), id.port, unmap(id.route.Remote), id.offer()
	go func() {
		ctx, cancel := context.WithTimeout(ctx, answerTimeout)
		defer cancel()
		response, err := id.dial(ctx, local, to, offer)
		if err != nil {
			id.conclude(attempt{call: "rdma_connect", qp: qp, err: err, unanswered: true})
			return
		}
		event := Event{Kind: Established, Params: id.mirror(response.Peer().Offer)}
		if proceed, err := id.takeResponse(response, qp, event.Params); err != nil {
			response.Drop()
			id.conclude(attempt{call: "rdma_connect", qp: qp, err: err})
		} else if proceed {
			conn, err := response.Establish(ctx, unwrap(qp), offer)
			id.conclude(attempt{call: "rdma_connect", qp: qp, conn: conn, err: err, success: &event})
		}
	}()
	return nil
}

// dial tries again for a while if nobody listens.
func (id *ID) dial(ctx context.Context, local provider.Port, to netip.AddrPort, offer provider.Offer) (provider.Response, error) {
	device := provider.Unwrap(id.device)
	response, err := device.Dial(ctx, local, to, offer)
	for pause := firstRedial; pause <= lastRedial && errors.Is(err, syscall.ECONNREFUSED); pause *= 2 {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, err
		}
		refused := err
		// A listener in another port space may have left our port in TIME_WAIT.
		if response, err = device.Dial(ctx, local, to, offer); errors.Is(err, syscall.EADDRNOTAVAIL) {
			err = refused
		}
	}
	return response, err
}

// takeResponse reports whether to establish the connection without waiting for the program.
func (id *ID) takeResponse(response provider.Response, qp *verbs.QP, theirs Params) (bool, error) {
	mu.Lock()
	defer mu.Unlock()
	if id.state != connecting {
		return false, context.Canceled
	}
	id.releasePort()
	id.terms.IRD, id.terms.ORD = min(id.terms.IRD, theirs.IRD), min(id.terms.ORD, theirs.ORD)
	switch {
	case id.looksUp():
		return true, nil
	case qp != nil:
		return true, id.bringUp(qp)
	}
	id.state, id.response = responded, response
	id.raise(Event{Kind: ConnectResponse, Params: theirs})
	return false, nil
}

// The handshake needs nothing of the listener's program, so it takes longer only if that process is stopped or out of reach.
const establishWait = 2 * time.Second

// Establish confirms a ConnectResponse. Only a failure raises an event.
//
// On InfiniBand the confirmation has left when the call returns, and the program may then disconnect,
// destroy its queue pair or exit. Here that would break off the handshake, so Establish waits for it.
func (id *ID) Establish() error {
	settled := make(chan struct{})
	if err := id.beginEstablishing(settled); err != nil {
		return err
	}
	select {
	case <-settled:
	case <-time.After(establishWait):
	}
	return nil
}

func (id *ID) beginEstablishing(settled chan<- struct{}) error {
	mu.Lock()
	defer mu.Unlock()
	if id.state != responded {
		return id.wrongState("establishing")
	}
	ctx, response, qp, offer := id.beginConnecting(), id.response, id.programsQP(), id.offer()
	go func() {
		ctx, cancel := context.WithTimeout(ctx, answerTimeout)
		defer cancel()
		conn, err := response.Establish(ctx, unwrap(qp), offer)
		id.conclude(attempt{call: "rdma_establish", qp: qp, conn: conn, err: err, settled: settled})
	}()
	return nil
}

func (id *ID) beginConnecting() (ctx context.Context) {
	id.state = connecting
	ctx, id.abandon = context.WithCancel(id.life)
	return ctx
}

// An attempt is the outcome of a handshake.
type attempt struct {
	call       string
	qp         *verbs.QP
	conn       provider.Conn
	success    *Event // to raise then, if any
	err        error
	unanswered bool            // err came in place of the listener's acceptance
	settled    chan<- struct{} // to close once the identifier knows the outcome, if not nil
}

// Programs such as libfabric destroy a queue pair when they hear that it is disconnected, and so lose
// its last completions. On an adapter those come well before; here the news waits for them to be
// polled, in pauses that double and come to half a second.
const lastLook = 256 * time.Millisecond

// conclude reports an attempt, and then the end of the connection that it made.
func (id *ID) conclude(a attempt) {
	isConnected := id.settle(a)
	if a.settled != nil {
		close(a.settled)
	}
	if isConnected {
		<-a.conn.Done()
		for pause := time.Millisecond; pause <= lastLook && id.life.Err() == nil && a.conn.Unpolled(); pause *= 2 {
			time.Sleep(pause)
		}
		mu.Lock()
		defer mu.Unlock()
		if id.state == connected {
			id.disconnected()
		}
	}
}

func (id *ID) settle(a attempt) (isConnected bool) {
	mu.Lock()
	defer mu.Unlock()
	switch {
	case id.state != connecting:
		if a.err == nil {
			a.conn.Disconnect()
		}
		return false
	case a.err != nil:
		id.state = finished
		id.releasePort()
		flush(a.qp)
		id.raise(id.failure(a))
		return false
	}
	if a.success != nil {
		if a.success.Dest, a.success.QPN, a.success.QKey = a.conn.Datagram(); id.looksUp() {
			id.route.Dest = a.success.Dest
		}
		id.raise(*a.success)
	}
	if id.state, id.conn = connected, a.conn; id.looksUp() {
		id.state = finished
	}
	return id.state == connected
}

// failure returns the event for a failed attempt. It logs the causes that the event cannot convey.
func (id *ID) failure(a attempt) Event {
	event, log := Event{Kind: Rejected, Status: RejectedByProgram}, bridge.Decline
	var rejection *provider.RejectError
	hungUp := errors.Is(a.err, provider.ErrAbandoned)
	switch {
	case errors.As(a.err, &rejection):
		event.PrivateData = rejection.PrivateData
	case errors.Is(a.err, context.DeadlineExceeded):
		event = Event{Kind: Unreachable, Status: statusOf(syscall.ETIMEDOUT)}
	case a.unanswered && (hungUp || errors.Is(a.err, syscall.ECONNREFUSED)):
		event.Status = RejectedNoListener
	case a.unanswered:
		event, log = Event{Kind: Unreachable, Status: statusOf(a.err)}, bridge.Refuse
	case !hungUp:
		event, log = Event{Kind: ConnectError, Status: statusOf(a.err)}, bridge.Refuse
	}
	_ = log(a.call, a.err) // the event has a status of its own
	if id.looksUp() {
		switch event.Kind = Unreachable; event.Status {
		case RejectedNoListener:
			event.Status = LookUpNoListener
		case RejectedByProgram:
			event.Status = LookUpRejected
		}
	}
	return event
}

// ErrNotConnected is the error of a Disconnect that comes before any attempt to connect.
var ErrNotConnected = invalid("the identifier has no connection")

// Disconnect ends the connection, and flushes the identifier's queue pair. Each end gets one
// Disconnected, whoever asks first; due says whether this end has or will have an event.
func (id *ID) Disconnect() (due bool, err error) {
	mu.Lock()
	defer mu.Unlock()
	defer id.Owner.ShowQPState()
	defer flush(id.Owner.QP())
	switch {
	case id.looksUp() || id.state <= requested:
		return false, ErrNotConnected
	case id.state == finished:
		due, id.conn = id.conn != nil, nil
		return due, nil
	case id.state == responded:
		id.response.Drop()
	case id.state == connecting:
		id.abandon()
	default:
		id.conn.Disconnect()
	}
	id.conn = nil
	id.disconnected()
	return true, nil
}

func (id *ID) disconnected() {
	id.state = finished
	id.raise(Event{Kind: Disconnected})
	timer := time.AfterFunc(timewait, func() { id.Post(TimewaitExit, 0, 0) })
	context.AfterFunc(id.life, func() { timer.Stop() })
}

// Notify takes the news that a request has arrived, which the handshake has no need of.
func (id *ID) Notify() error {
	mu.Lock()
	defer mu.Unlock()
	switch id.state {
	case connecting:
		return nil
	case connected:
		return provider.Errorf(syscall.EISCONN, "the connection is established")
	}
	return id.wrongState("notifying")
}
