package main

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/weft-rdma/weft/rds"
)

// A weftEnd is an RDS socket with default settings, apart from TLS. The harness
// chooses its transport through the environment, as a user would.
type weftEnd struct {
	conn *rds.Conn
	peer netip.AddrPort
}

func openWeft(s spec) (endpoint, error) { return listenWeft(s) }

func listenWeft(s spec) (*weftEnd, error) {
	config, err := s.rdsConfig()
	if err != nil {
		return nil, err
	}
	conn, err := config.Listen(net.JoinHostPort(s.Hosts[0], "0"))
	return &weftEnd{conn: conn}, err
}

func (s spec) rdsConfig() (config rds.Config, err error) {
	config.TLS, err = s.tlsConfig()
	return config, err
}

func (e *weftEnd) Addr() string { return e.conn.LocalAddrPort().String() }

func (e *weftEnd) Connect(peer string) (err error) {
	e.peer, err = netip.ParseAddrPort(peer)
	return err
}

func (e *weftEnd) Send(p []byte) error {
	_, err := e.conn.WriteToAddrPort(p, e.peer)
	return err
}

func (e *weftEnd) Recv(p []byte) (int, error) {
	n, _, err := e.conn.ReadFromAddrPort(p)
	return n, err
}

func (e *weftEnd) Echo(buf []byte) error {
	n, from, err := e.conn.ReadFromAddrPort(buf)
	if err != nil {
		return err
	}
	_, err = e.conn.WriteToAddrPort(buf[:n], from)
	return err
}

func (e *weftEnd) Close() error { return e.conn.Close() }

func (e *weftEnd) Batch(bufs [][]byte) batchIO {
	b := &weftBatch{conn: e.conn}
	for _, buf := range bufs {
		b.msgs = append(b.msgs, rds.Message{Buf: buf, Addr: e.peer})
	}
	return b
}

type weftBatch struct {
	conn *rds.Conn
	msgs []rds.Message
}

func (b *weftBatch) Send() error {
	_, err := b.conn.WriteBatch(b.msgs)
	return err
}

func (b *weftBatch) Recv() (int, error) {
	n, err := b.conn.ReadBatch(b.msgs)
	for i := range n {
		if m := &b.msgs[i]; m.N != len(m.Buf) {
			return 0, fmt.Errorf("received %d bytes in a batch, want %d", m.N, len(m.Buf))
		}
	}
	return n, err
}
