package pingpong

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"
)

// maxSilent is how many connections a server holds while it waits for one of them to speak.
const maxSilent = 16

// A Server waits for its one client.
type Server struct {
	// Stranger, if set, is told of each connection that is passed over because it sent nothing. Calls may overlap.
	Stranger func(error)

	listener *net.TCPListener
}

// Listen starts a server on "host:port".
func Listen(address string) (*Server, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	return &Server{listener: listener.(*net.TCPListener)}, nil
}

// Addr returns the address that the server has.
func (srv *Server) Addr() netip.AddrPort { return srv.listener.Addr().(*net.TCPAddr).AddrPort() }

// Serve waits for a client, stops listening, and runs. The options must be valid.
func (srv *Server) Serve(ctx context.Context, o Options) (Result, error) {
	s, err := srv.awaitClient(ctx, o)
	if err != nil {
		return Result{}, err
	}
	return s.run(ctx)
}

// awaitClient takes the first connection that sends something. It hears several at
// once, since a port scanner's silence must not use up a client's time limit.
func (srv *Server) awaitClient(ctx context.Context, o Options) (*session, error) {
	waiting, stopWaiting := context.WithCancel(ctx)
	context.AfterFunc(waiting, func() { _ = srv.listener.Close() })
	var hearings sync.WaitGroup
	chosen, places := make(chan *session, 1), make(chan struct{}, maxSilent)
	conn, err := srv.listener.AcceptTCP()
	for ; err == nil; conn, err = srv.listener.AcceptTCP() {
		s := &session{Options: o, conn: conn}
		places <- struct{}{}
		hearings.Go(func() {
			defer func() { <-places }()
			if err := s.awaitFirstByte(waiting); err == nil {
				select {
				case chosen <- s:
					stopWaiting()
					return
				default:
				}
			} else if srv.Stranger != nil && waiting.Err() == nil {
				srv.Stranger(err)
			}
			_ = s.conn.Close()
		})
	}
	stopWaiting()
	hearings.Wait()
	_ = srv.listener.Close()
	switch {
	case len(chosen) > 0:
		return <-chosen, nil
	case ctx.Err() != nil:
		return nil, fmt.Errorf("%w while waiting for a client", errInterrupted)
	}
	return nil, err
}

func (s *session) awaitFirstByte(ctx context.Context) error {
	limited, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	stop := context.AfterFunc(limited, func() { _ = s.conn.SetDeadline(time.Now()) })
	s.heard = make([]byte, 1)
	_, err := s.conn.Read(s.heard)
	switch inTime := stop(); {
	case !inTime:
		return fmt.Errorf("%v said nothing for %v", s.conn.RemoteAddr(), s.Timeout)
	case err != nil:
		return fmt.Errorf("%v hung up without a word", s.conn.RemoteAddr())
	}
	return nil
}
