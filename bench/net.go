package main

import (
	"errors"
	"io"
	"net"
)

// A netEnd is a plain TCP stream from package net: a Write and a ReadFull for
// each message, with no framing and no buffering.
type netEnd struct {
	host string
	ln   net.Listener // nil at the sender
	conn net.Conn
}

func openNet(s spec) (endpoint, error) {
	e := new(netEnd)
	return e, e.listen(s.Hosts[0], s.Sender)
}

func (e *netEnd) listen(host string, sender bool) (err error) {
	e.host = host
	if !sender {
		e.ln, err = net.Listen("tcp", net.JoinHostPort(host, "0"))
	}
	return err
}

func (e *netEnd) Addr() string {
	if e.ln == nil {
		return e.host
	}
	return e.ln.Addr().String()
}

func (e *netEnd) Connect(peer string) (err error) {
	if e.ln == nil {
		e.conn, err = dialerFrom(e.host).Dial("tcp", peer)
		return err
	}
	e.conn, err = e.ln.Accept()
	return errors.Join(err, e.ln.Close())
}

func dialerFrom(host string) *net.Dialer {
	return &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(host)}}
}

func (e *netEnd) Send(p []byte) error {
	_, err := e.conn.Write(p)
	return err
}

func (e *netEnd) Recv(p []byte) (int, error) { return io.ReadFull(e.conn, p) }
func (e *netEnd) Close() error               { return e.conn.Close() }
