// Package rping speaks the protocol of librdmacm's rping, as client and as server.
//
// In one ping the client offers a buffer of text, which the server reads. It then
// offers an empty one, into which the server writes that text back. The server
// follows each of the two transfers with a Send that tells the client to go ahead.
package rping

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/cm"
	"github.com/weft-rdma/weft/internal/watchdog"
	"github.com/weft-rdma/weft/verbs"
)

// The original's defaults and limits.
const (
	DefaultPort = 7174
	DefaultSize = 64
	MinSize     = 23
	MaxSize     = 64<<10 - 1
)

// Options are the settings of either end.
type Options struct {
	Device   *verbs.Device
	Validate bool          // check the data of every ping
	Timeout  time.Duration // how long the peer may stay silent
	Logger   *slog.Logger  // gets each step, at debug level

	// Show, unless nil, gets the text of each ping, which it must not keep. A
	// server with several clients calls it concurrently.
	Show func(text []byte)
}

// A Result is what one connection has done, whether or not it ended well.
type Result struct {
	Local, Remote netip.AddrPort
	Link          string
	Pings         uint64
	Bytes         uint64 // read and written by the server
	Elapsed       time.Duration
}

// A session is one end of one connection. It has one receive posted, and at most one request.
type session struct {
	Options
	conn     *cm.Conn
	watchdog *watchdog.Watchdog
	result   Result

	messages *verbs.MR // one to receive into, and one to send
	data     *verbs.MR

	received    [messageLen]byte
	hasReceived bool
}

// params returns the terms of a connection whose data region has the given size and rights.
func (s *session) params(size int, access verbs.Access) cm.Params {
	return cm.Params{IRD: 1, ORD: 1, Cap: verbs.QPCap{SendWR: 2, RecvWR: 2}, Prepare: func(c *cm.Conn) (err error) {
		s.conn = c
		if s.messages, err = c.Register(make([]byte, 2*messageLen), verbs.LocalWrite); err != nil {
			return err
		}
		if s.data, err = c.Register(make([]byte, size), access); err != nil {
			return err
		}
		return s.postReceive()
	}}
}

// run calls pings on the connection that has just been made, and then closes it.
func (s *session) run(ctx context.Context, pings func(context.Context) error) (Result, error) {
	s.result = Result{Local: s.conn.LocalAddr(), Remote: s.conn.RemoteAddr(), Link: s.conn.QP.Link()}
	s.Logger.Debug("connected", "local", s.result.Local, "remote", s.result.Remote, "link", s.result.Link)
	ctx, s.watchdog = watchdog.Start(ctx, s.Timeout, fmt.Errorf("it has been silent for %v (--timeout)", s.Timeout))
	defer s.watchdog.Stop(nil)
	start := time.Now()
	err := pings(ctx)
	s.result.Elapsed = time.Since(start)
	if err != nil {
		err = fmt.Errorf("ping %d with %v: %w", s.result.Pings, s.result.Remote, err)
	}
	return s.result, errors.Join(err, s.conn.Close())
}

func (s *session) postReceive() error {
	return s.conn.QP.PostRecv(verbs.RecvWR{SGL: s.messages.SGL(s.messages.Bytes()[:messageLen])})
}

// do posts a request and waits for its completion.
func (s *session) do(ctx context.Context, wr verbs.SendWR) error {
	if err := s.conn.QP.PostSend(wr); err != nil {
		return err
	}
	for {
		if op, err := s.next(ctx); err != nil || op != verbs.OpRecv {
			return err
		}
	}
}

func (s *session) send(ctx context.Context, o offer) error {
	message := o.append(s.messages.Bytes()[messageLen:messageLen])
	return s.do(ctx, verbs.SendWR{SGL: s.messages.SGL(message)})
}

// receive returns the peer's next message.
func (s *session) receive(ctx context.Context) ([messageLen]byte, error) {
	for !s.hasReceived {
		if _, err := s.next(ctx); err != nil {
			return [messageLen]byte{}, err
		}
	}
	s.hasReceived = false
	return s.received, nil
}

// next takes one completion. A message is put aside, since it may overtake the
// completion of the Send that it answers.
func (s *session) next(ctx context.Context) (verbs.Opcode, error) {
	wc, err := s.conn.CQ.Next(ctx)
	switch {
	case ctx.Err() != nil:
		return 0, context.Cause(ctx)
	case errors.Is(err, verbs.StatusFlushed):
		return 0, s.whyEnded(ctx)
	case err != nil:
		return 0, err
	}
	s.watchdog.Progress()
	s.Logger.Debug("completion", "op", wc.Op, "bytes", wc.Len)
	switch {
	case wc.Op != verbs.OpRecv:
		return wc.Op, nil
	case wc.Len != messageLen:
		return 0, fmt.Errorf("its message has %d bytes, and rping's have %d", wc.Len, messageLen)
	case s.hasReceived:
		return 0, errors.New("it sent a message out of turn")
	}
	s.received, s.hasReceived = [messageLen]byte(s.messages.Bytes()), true
	return wc.Op, s.postReceive()
}

// whyEnded returns the cause behind a flushed request.
func (s *session) whyEnded(ctx context.Context) error {
	select {
	case <-s.conn.Done():
		return fmt.Errorf("the connection ended: %w", s.conn.Err())
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// finishPing counts a ping that moved the given number of bytes.
func (s *session) finishPing(bytes int) {
	s.result.Pings++
	s.result.Bytes += uint64(bytes)
}

func (s *session) show(data []byte) {
	if s.Show != nil {
		s.Show(text(data))
	}
}
