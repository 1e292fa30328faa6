package cmid

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/dropin/internal/bridge"
	"github.com/weft-rdma/weft/internal/provider"
)

const (
	// A program may tell its peer the port that it has bound, and only then listen. On an
	// adapter it wins that race, since the peer's resolving takes longer.
	holdRequests = 5 * time.Second

	// So many requests wait on the channel, whatever the program's backlog. Further ones wait their turn.
	backlog = 1024
)

type listener struct {
	provider.Listener
	stop    context.CancelFunc
	started chan struct{} // closed when the program listens
	untaken chan struct{} // has an element for each request on the channel
}

func (l *listener) requestTaken() { <-l.untaken }

func (l *listener) close() {
	l.stop()
	_ = l.Close() // fails only the second time
}

func (id *ID) openListener() (port uint16, err error) {
	impl, err := provider.Unwrap(id.device).Listen(id.port)
	if err != nil {
		return 0, err
	}
	ctx, stop := context.WithCancel(context.Background())
	id.listener = &listener{impl, stop, make(chan struct{}), make(chan struct{}, backlog)}
	go id.serve(ctx, id.listener)
	return impl.Addr().Port(), nil
}

// Listen starts to raise ConnectRequest events. Without an address, it binds to any port of IPv4.
func (id *ID) Listen() error {
	mu.Lock()
	defer mu.Unlock()
	switch {
	case id.state == listening:
		return nil
	case id.state > bound:
		return id.wrongState("listening")
	case id.state == idle:
		if err := id.bind(netip.AddrPortFrom(netip.IPv4Unspecified(), 0), true); err != nil {
			return err
		}
	}
	if id.listener == nil {
		if _, err := id.openListener(); err != nil {
			return fmt.Errorf("%v: %w", id.port.Addr, err)
		}
	}
	id.state = listening
	close(id.listener.started)
	return nil
}

func (id *ID) serve(ctx context.Context, l *listener) {
	for {
		request, err := l.Next(ctx)
		if err != nil {
			return
		}
		if !l.admit(ctx) || !id.announce(l, request) {
			request.Drop()
		}
	}
}

// admit waits until the program listens and the backlog has room.
func (l *listener) admit(ctx context.Context) bool {
	select {
	case <-l.started:
	case <-time.After(holdRequests):
		return false
	case <-ctx.Done():
		return false
	}
	select {
	case l.untaken <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (id *ID) announce(l *listener, request provider.Request) bool {
	mu.Lock()
	defer mu.Unlock()
	if id.listener != l {
		return false
	}
	peer := request.Peer()
	child := New(id.device, id.channel, id.port.Space)
	child.state, child.request, child.ackTimeout = requested, request, id.ackTimeout
	child.route.Local, child.route.OnDevice, child.route.HasPath = peer.Local, true, true
	child.setRemote(peer.Remote)
	child.terms = child.mirror(peer.Offer)
	id.channel.push(Event{Kind: ConnectRequest, ID: child, Listener: id, Params: child.terms})
	return true
}

// Accept answers a request. Nil params take the dialler's Read limits. The identifier's queue pair
// is in RTS at once. Established or an error follows, except in the UDP port space.
func (id *ID) Accept(params *Params) error {
	mu.Lock()
	defer mu.Unlock()
	if id.state != requested {
		return id.wrongState("accepting")
	}
	qp := id.Owner.QP()
	if err := id.setTerms(params, qp, id.terms); err != nil {
		return err
	}
	request, offer := id.request, id.offer()
	if id.looksUp() {
		// The answer outlives the identifier, which is of no further use.
		id.state, offer.Patience = finished, 0
		go func() {
			_, err := request.Accept(context.Background(), nil, offer)
			_ = bridge.Decline("rdma_accept", err) // there is no event for it
		}()
		return nil
	}
	if qp == nil {
		qp = id.programsQP()
	} else if err := id.bringUp(qp); err != nil {
		return err
	}
	id.Owner.ShowQPState()
	ctx := id.beginConnecting()
	go func() {
		conn, err := request.Accept(ctx, unwrap(qp), offer)
		id.conclude(attempt{call: "rdma_accept", qp: qp, conn: conn, err: err, success: &Event{Kind: Established}})
	}()
	return nil
}

// Reject turns down a request, or the response to one.
func (id *ID) Reject(privateData []byte) error {
	mu.Lock()
	defer mu.Unlock()
	switch id.state {
	case requested:
		_ = bridge.Decline("rdma_reject", reject(id.request, privateData)) // the dialler has gone
	case responded:
		id.response.Drop()
	default:
		return id.wrongState("rejecting")
	}
	id.state = finished
	return nil
}

// reject writes on another thread than the program's, which must get no SIGPIPE.
func reject(request provider.Request, privateData []byte) error {
	result := make(chan error)
	go func() { result <- request.Reject(privateData) }()
	return <-result
}
