package rping

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/verbs"
)

// MaxClients is how many clients [Server.ServeAll] has at once. Further ones wait.
const MaxClients = 256

// A Server answers pings of any size up to [MaxSize].
type Server struct {
	options  Options
	listener *cm.Listener
}

// Listen starts a server on "host:port".
func Listen(address string, options Options) (*Server, error) {
	listener, err := cm.Config{Device: options.Device}.Listen(address)
	if err != nil {
		return nil, err
	}
	return &Server{options, listener}, nil
}

// Addr returns the address that the server has.
func (srv *Server) Addr() netip.AddrPort { return srv.listener.Addr() }

// ServeOne closes the listener once it has a client, and serves that until it
// disconnects between two pings or ctx ends, neither of which is an error.
func (srv *Server) ServeOne(ctx context.Context) (Result, error) {
	stopListening := sync.OnceFunc(func() { _ = srv.listener.Close() })
	defer stopListening()
	request, err := srv.listener.Next(ctx)
	if err != nil {
		return Result{}, unlessEnded(ctx, err)
	}
	return srv.serve(ctx, request, stopListening)
}

// ServeAll serves clients side by side until ctx ends, and then closes the
// listener. It passes the outcome of each to finished, one call at a time.
func (srv *Server) ServeAll(ctx context.Context, finished func(Result, error)) error {
	defer srv.listener.Close()
	var clients sync.WaitGroup
	defer clients.Wait()
	var reporting sync.Mutex
	places := make(chan struct{}, MaxClients)
	for {
		places <- struct{}{} // ctx ends the clients too, which frees their places
		request, err := srv.listener.Next(ctx)
		if err != nil {
			return unlessEnded(ctx, err)
		}
		clients.Go(func() {
			result, err := srv.serve(ctx, request, func() {})
			<-places
			reporting.Lock()
			defer reporting.Unlock()
			finished(result, err)
		})
	}
}

func unlessEnded(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func (srv *Server) serve(ctx context.Context, request *cm.Request, accepted func()) (Result, error) {
	s := &session{Options: srv.options}
	handshake, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	if _, err := request.Accept(handshake, s.params(MaxSize, verbs.LocalWrite)); err != nil {
		return Result{}, unlessEnded(ctx, err)
	}
	accepted()
	return s.run(ctx, func(watched context.Context) error { return unlessEnded(ctx, s.answerAll(watched)) })
}

func (s *session) answerAll(ctx context.Context) error {
	var expected []byte
	if s.Validate {
		expected = make([]byte, MaxSize)
	}
	source, err := s.receiveOffer(ctx)
	for err == nil {
		if err := s.echo(ctx, source, expected); err != nil {
			return err
		}
		// A client that has finished may hang up before this Send has completed.
		if err = s.send(ctx, offer{}); err == nil {
			source, err = s.receiveOffer(ctx)
		}
	}
	if errors.Is(err, cm.ErrDisconnected) && !s.hasReceived {
		return nil
	}
	return err
}

func (s *session) receiveOffer(ctx context.Context) (offer, error) {
	message, err := s.receive(ctx)
	if err != nil {
		return offer{}, err
	}
	return parseOffer(message)
}

// echo reads source, and writes its text to the buffer that the client offers next.
func (s *session) echo(ctx context.Context, source offer, expected []byte) error {
	data := s.data.Bytes()[:source.size]
	if err := s.transfer(ctx, verbs.OpRead, data, source); err != nil {
		return err
	}
	s.show(data)
	if s.Validate {
		fill(expected[:len(data)], s.result.Pings)
		if err := compare(data, expected[:len(data)]); err != nil {
			return err
		}
	}
	if err := s.send(ctx, offer{}); err != nil {
		return err
	}
	sink, err := s.receiveOffer(ctx)
	if err != nil {
		return err
	}
	reply := data[:min(len(text(data))+1, len(data))]
	if len(reply) > int(sink.size) {
		return fmt.Errorf("it offers %d bytes for the echo of %d", sink.size, len(reply))
	}
	if err := s.transfer(ctx, verbs.OpWrite, reply, sink); err != nil {
		return err
	}
	s.finishPing(len(data) + len(reply))
	return nil
}

func (s *session) transfer(ctx context.Context, op verbs.Opcode, local []byte, remote offer) error {
	return s.do(ctx, verbs.SendWR{Op: op, SGL: s.data.SGL(local), RemoteAddr: remote.addr, RKey: remote.rkey})
}
