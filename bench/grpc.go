package main

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
)

const grpcName = "gRPC " + grpc.Version

// A grpcEnd is one end of a single bidirectional stream, without TLS.
type grpcEnd struct {
	addr     string
	accepted chan grpc.ServerStream // nil at the sender
	stream   interface {
		SendMsg(any) error
		RecvMsg(any) error
	}
	in, out rawMessage // kept here so that passing them allocates nothing
	close   func() error
}

var grpcStream = grpc.StreamDesc{StreamName: "Stream", ClientStreams: true, ServerStreams: true}

func openGRPC(host string, sender bool) (endpoint, error) {
	if sender {
		return &grpcEnd{addr: host}, nil
	}
	ln, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return nil, err
	}
	e := &grpcEnd{addr: ln.Addr().String(), accepted: make(chan grpc.ServerStream, 1)}
	desc := grpcStream
	desc.Handler = func(_ any, s grpc.ServerStream) error {
		e.accepted <- s
		<-s.Context().Done() // returning would end the stream
		return nil
	}
	server := grpc.NewServer(grpc.ForceServerCodecV2(rawCodec{}))
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "bench", Streams: []grpc.StreamDesc{desc}}, nil)
	served := make(chan error, 1)
	go func() { served <- server.Serve(ln) }()
	e.close = func() error {
		server.Stop()
		return <-served
	}
	return e, nil
}

func (e *grpcEnd) Addr() string { return e.addr }

func (e *grpcEnd) Connect(peer string) error {
	if e.accepted != nil {
		e.stream = <-e.accepted
		return nil
	}
	conn, err := grpc.NewClient("passthrough:///"+peer,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
			return dialerFrom(e.addr).DialContext(ctx, "tcp", addr)
		}))
	if err != nil {
		return err
	}
	e.close = conn.Close
	e.stream, err = conn.NewStream(context.Background(), &grpcStream, "/bench/Stream", grpc.ForceCodecV2(rawCodec{}))
	return err
}

func (e *grpcEnd) Send(p []byte) error {
	e.out.buf = p
	return e.stream.SendMsg(&e.out)
}

func (e *grpcEnd) Recv(p []byte) (int, error) {
	e.in.buf = p
	err := e.stream.RecvMsg(&e.in)
	return e.in.n, err
}

func (e *grpcEnd) Close() error { return e.close() }

type rawMessage struct {
	buf []byte
	n   int // the length received, which may exceed len(buf)
}

// rawCodec passes bytes through, so that gRPC is not charged for protobuf.
type rawCodec struct{}

func (rawCodec) Name() string { return "raw" }

// Marshal copies because gRPC keeps the buffer after SendMsg returns.
func (rawCodec) Marshal(v any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.Copy(v.(*rawMessage).buf, mem.DefaultBufferPool())}, nil
}

func (rawCodec) Unmarshal(data mem.BufferSlice, v any) error {
	m := v.(*rawMessage)
	m.n = data.Len()
	data.CopyTo(m.buf)
	return nil
}
