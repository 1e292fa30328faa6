//go:build interop

package rdsagent

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/testcert"
	"github.com/weft-rdma/weft/rds"
)

type weftSocket struct {
	conn    *rds.Conn
	events  eventLog
	replies replyLog
}

func bindWeft(addr netip.AddrPort, opts Options) (_ socket, err error) {
	cfg := rds.Config{ReceiveBuffer: opts.ReceiveBuffer, Timeout: opts.Timeout, Paths: opts.Paths}
	if opts.TLS != (testcert.Files{}) {
		if cfg.TLS, err = rds.LoadTLS(opts.TLS.Cert, opts.TLS.Key, opts.TLS.CA); err != nil {
			return nil, err
		}
	}
	s := new(weftSocket)
	if s.conn, err = cfg.Listen(addr.String()); err != nil {
		return nil, err
	}
	return s, nil
}

// weft is [server.socket] for the calls that Linux's sockets cannot answer.
func (s *server) weft(req Request) *weftSocket { return s.socket(req).(*weftSocket) }

func (s *weftSocket) write(p []byte, dst netip.AddrPort) error {
	_, err := s.conn.WriteToAddrPort(p, dst)
	return err
}

func (s *weftSocket) tryWrite(p []byte, dst netip.AddrPort) error {
	_, err := s.conn.TryWrite(p, dst)
	return err
}

func (s *weftSocket) read(p []byte, wait time.Duration) (int, netip.AddrPort, error) {
	if err := s.conn.SetReadDeadline(time.Now().Add(wait)); err != nil {
		return 0, netip.AddrPort{}, err
	}
	return s.conn.ReadFromAddrPort(p)
}

func (s *weftSocket) flush() error {
	ctx, cancel := context.WithTimeout(context.Background(), stall)
	defer cancel()
	return s.conn.Flush(ctx)
}

func (s *weftSocket) ping(addr netip.Addr) error {
	ctx, cancel := context.WithTimeout(context.Background(), stall)
	defer cancel()
	_, err := s.conn.Ping(ctx, addr)
	return err
}

func (s *weftSocket) waitCleared(wait time.Duration) (uint64, error) {
	ctx, cancel := context.WithTimeout(context.Background(), wait)
	defer cancel()
	groups, err := s.conn.WaitCleared(ctx, rds.AllPortGroups)
	if errors.Is(err, context.DeadlineExceeded) {
		return 0, nil
	}
	return groups, err
}

func (s *weftSocket) close() error { return s.conn.Close() }
