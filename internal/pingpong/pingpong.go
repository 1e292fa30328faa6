// Package pingpong is the engine of libibverbs' four pingpong tools, whose ends
// swap the numbers of their queue pairs over TCP and then bounce a message.
//
// The originals close that connection after the swap, and then wait for ever for
// a peer that has died. A Weft end keeps it open, without another byte, and set to
// be reset unless its run succeeds. So a reset means that the peer has failed, and
// a plain close means nothing. A time limit covers stock peers and lost messages.
package pingpong

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/weft-rdma/weft/internal/control"
	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/watchdog"
	"github.com/weft-rdma/weft/verbs"
)

var (
	errInterrupted = errors.New("interrupted")
	errPeerGone    = errors.New("the peer went away: it failed, or was interrupted or killed")
)

// lastWords is how long a run goes on after its peer has gone, since a completion may tell why.
const lastWords = 100 * time.Millisecond

// A Result is what a run has done, whether or not it ended well.
type Result struct {
	Local, Remote []verbs.Endpoint
	Link          string // empty for UD
	Iterations    int
	Elapsed       time.Duration
}

// Dial is a client's run, with the server at "host:port". The options must be valid.
func Dial(ctx context.Context, server string, o Options) (Result, error) {
	conn, err := (&net.Dialer{Timeout: o.Timeout}).DialContext(ctx, "tcp", server)
	if err != nil {
		return Result{}, fmt.Errorf("%w; start the server first, and check its address and -p", err)
	}
	return (&session{Options: o, conn: conn.(*net.TCPConn), isClient: true}).run(ctx)
}

// A session is one end of a run.
type session struct {
	Options
	conn     *net.TCPConn
	heard    []byte // what a server has already read from conn
	isClient bool
	config   verbs.Config
	result   Result
}

func (s *session) run(ctx context.Context) (_ Result, err error) {
	defer s.conn.Close()
	if err := s.conn.SetLinger(0); err != nil {
		return Result{}, err
	}
	if s.config, err = control.DeviceConfig(s.conn); err != nil {
		return Result{}, err
	}
	q, err := openQueues(s.Options, s.config)
	if err != nil {
		return Result{}, err
	}
	r, err := s.setUp(ctx, q)
	if err != nil {
		err = fmt.Errorf("set up with %v: %w", s.conn.RemoteAddr(), err)
	} else if err = s.play(ctx, r); err != nil {
		err = fmt.Errorf("after %d of %d iterations with %v (local QP %#06x, remote QP %#06x): %w",
			s.result.Iterations, s.Iterations, s.conn.RemoteAddr(), s.result.Local[0].QPN, s.result.Remote[0].QPN, err)
	}
	if err = errors.Join(err, q.close()); err == nil {
		err = s.conn.SetLinger(-1)
	}
	return s.result, err
}

// setUp swaps endpoints with the peer, and connects.
func (s *session) setUp(ctx context.Context, q *queues) (r *rally, connectErr error) {
	if s.result.Local = q.endpoints(); s.ShowLocal != nil {
		s.ShowLocal(s.result.Local)
	}
	connect := func(remote []verbs.Endpoint) {
		if s.result.Remote = remote; s.ShowRemote != nil {
			s.ShowRemote(remote)
		}
		r, connectErr = newRally(q, s.routable(remote), s.isClient)
	}

	limited, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	stop := context.AfterFunc(limited, func() { _ = s.conn.SetDeadline(time.Now()) })
	var remote []verbs.Endpoint
	var err error
	if s.isClient {
		remote, err = swapAsClient(s.conn, s.result.Local, s.records())
	} else {
		// It answers even if it cannot connect, so that the client can name a mismatch too.
		stream := struct {
			io.Reader
			io.Writer
		}{io.MultiReader(bytes.NewReader(s.heard), s.conn), s.conn}
		err = swapAsServer(stream, s.result.Local, s.records(), connect)
	}
	const hint = "both ends must be the same tool"
	switch inTime := stop(); {
	case connectErr != nil:
	case ctx.Err() != nil:
		return nil, errInterrupted
	case !inTime:
		return nil, fmt.Errorf("no answer within %v (--timeout); %s", s.Timeout, hint)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return nil, fmt.Errorf("the peer hung up; see its output: %s, and a stock one on Ethernet needs -g at both", hint)
	case err != nil:
		return nil, fmt.Errorf("%w; %s", err, hint)
	case s.isClient:
		connect(remote)
	}
	return r, connectErr
}

// routable gives a GID to endpoints on another host that came without. A LID holds
// only the low bits of an address, which do not lead out of the subnet.
func (s *session) routable(remote []verbs.Endpoint) []verbs.Endpoint {
	host := control.Host(s.conn.RemoteAddr())
	routed := append([]verbs.Endpoint(nil), remote...)
	for i, e := range routed {
		if s.config.Addr != "" && e.GID == (verbs.GID{}) && e.LID == provider.LIDOf(host) {
			routed[i].GID = verbs.GIDOf(host)
		}
	}
	return routed
}

func (s *session) play(ctx context.Context, r *rally) error {
	causes := "it is stopped or dead, or has a lower -n"
	if s.Type != verbs.RC {
		causes = fmt.Sprintf("%v does not resend a lost message, or else %s", s.Type, causes)
	}
	watched, dog := watchdog.Start(ctx, s.Timeout, fmt.Errorf("nothing from the peer for %v (--timeout); %s", s.Timeout, causes))
	defer dog.Stop(nil)
	go func() { // ends when the connection is closed
		if _, err := s.conn.Read(make([]byte, 1)); err != nil && !errors.Is(err, io.EOF) {
			select {
			case <-time.After(lastWords):
				dog.Stop(errPeerGone)
			case <-watched.Done():
			}
		}
	}()

	start := time.Now()
	err := r.play(watched, dog.Progress)
	s.result.Elapsed, s.result.Iterations, s.result.Link = time.Since(start), r.completed(), r.lanes[0].qp.Link()
	switch {
	case errors.Is(err, verbs.StatusRetryExceeded):
		return fmt.Errorf("the peer went away, has a lower -n, or cannot be reached: %w", err)
	case err == nil, watched.Err() == nil:
		return err
	case ctx.Err() != nil:
		return errInterrupted
	}
	return context.Cause(watched)
}
