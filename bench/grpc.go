package main

import (
	"context"
	"crypto/tls"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
)

const (
	grpcName       = "gRPC " + grpc.Version
	grpcStreamName = grpcName + " stream"
	grpcUnaryName  = grpcName + " unary"
)

// A grpcEnd is a client or a server. As an endpoint, it is one end of a single bidirectional stream.
type grpcEnd struct {
	network  string // "tcp" or "unix"
	addr     string
	sender   bool
	creds    credentials.TransportCredentials
	accepted chan grpc.ServerStream // nil at the sender
	stream   interface {
		SendMsg(any) error
		RecvMsg(any) error
	}
	in, out rawMessage // kept here so that passing them allocates nothing
	close   func() error
}

var grpcStream = grpc.StreamDesc{StreamName: "Stream", ClientStreams: true, ServerStreams: true}

func openGRPC(s spec) (endpoint, error) {
	e, err := newGRPCEnd(s)
	if err != nil {
		return nil, err
	}
	return e, e.listenForStream()
}

func newGRPCEnd(s spec) (*grpcEnd, error) {
	e := &grpcEnd{network: "tcp", addr: s.Hosts[0], sender: s.Sender, creds: insecure.NewCredentials()}
	config, err := s.tlsConfig()
	if config != nil {
		config.MinVersion, config.ClientAuth, config.ClientCAs = tls.VersionTLS13, tls.RequireAndVerifyClientCert, config.RootCAs
		e.creds = credentials.NewTLS(config)
	}
	return e, err
}

// listenForStream does nothing at the sender.
func (e *grpcEnd) listenForStream() error {
	if e.sender {
		return nil
	}
	e.accepted = make(chan grpc.ServerStream, 1)
	desc := grpcStream
	desc.Handler = func(_ any, s grpc.ServerStream) error {
		e.accepted <- s
		<-s.Context().Done() // returning would end the stream
		return nil
	}
	return e.listen(grpc.ServiceDesc{Streams: []grpc.StreamDesc{desc}})
}

func (e *grpcEnd) listen(service grpc.ServiceDesc, options ...grpc.ServerOption) error {
	addr := net.JoinHostPort(e.addr, "0")
	if e.network == "unix" {
		addr = "" // the kernel picks an abstract name
	}
	ln, err := net.Listen(e.network, addr)
	if err != nil {
		return err
	}
	e.addr, service.ServiceName = ln.Addr().String(), "bench"
	server := grpc.NewServer(append(options, grpc.Creds(e.creds), grpc.ForceServerCodecV2(rawCodec{}))...)
	server.RegisterService(&service, nil)
	served := make(chan error, 1)
	go func() { served <- server.Serve(ln) }()
	e.close = func() error {
		server.Stop()
		return <-served
	}
	return nil
}

func (e *grpcEnd) Addr() string { return e.addr }

func (e *grpcEnd) Connect(peer string) error {
	if !e.sender {
		e.stream = <-e.accepted
		return nil
	}
	conn, err := e.dial(peer)
	if err != nil {
		return err
	}
	e.stream, err = conn.NewStream(context.Background(), &grpcStream, "/bench/Stream")
	return err
}

func (e *grpcEnd) dial(peer string) (*grpc.ClientConn, error) {
	dialer := dialerFrom(e.addr)
	if e.network == "unix" {
		dialer = new(net.Dialer)
	}
	conn, err := grpc.NewClient("passthrough:///"+peer,
		grpc.WithTransportCredentials(e.creds),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(rawCodec{})),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
			return dialer.DialContext(ctx, e.network, addr)
		}))
	if err == nil {
		e.close = conn.Close
	}
	return conn, err
}

func (e *grpcEnd) Send(p []byte) error {
	e.out = rawMessage{buf: p}
	return e.stream.SendMsg(&e.out)
}

func (e *grpcEnd) Recv(p []byte) (int, error) {
	e.in.buf = p
	err := e.stream.RecvMsg(&e.in)
	return e.in.n, err
}

func (e *grpcEnd) Close() error { return e.close() }

type rawMessage struct {
	buf      []byte
	n        int  // the length received, which may exceed len(buf)
	constant bool // buf never changes
}

// rawCodec passes bytes through, so that gRPC is not charged for protobuf.
type rawCodec struct{}

func (rawCodec) Name() string { return "raw" }

// Marshal copies what may change, because gRPC keeps the buffer after SendMsg returns.
func (rawCodec) Marshal(v any) (mem.BufferSlice, error) {
	m := v.(*rawMessage)
	if m.constant {
		return mem.BufferSlice{mem.SliceBuffer(m.buf)}, nil
	}
	return mem.BufferSlice{mem.Copy(m.buf, mem.DefaultBufferPool())}, nil
}

func (rawCodec) Unmarshal(data mem.BufferSlice, v any) error {
	m := v.(*rawMessage)
	m.n = data.Len()
	data.CopyTo(m.buf)
	return nil
}
