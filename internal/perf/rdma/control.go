package rdma

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"
)

// On the control connection each end sends the greeting, and then lines that hold
// a kind, a space and a JSON value.
const (
	// The greeting is as long as the version that stock perftest sends first, so
	// that tool answers it, and is recognised as a stranger at once.
	greeting = "weft perftest 1\n"

	maxLine        = 2 << 20 // room for the endpoints of maxQueuePairs queue pairs
	maxFailureText = 1000
	heartbeat      = 500 * time.Millisecond

	// MinTimeout is the least [Config.Timeout] that a healthy peer meets.
	MinTimeout = 2 * heartbeat
)

type kind string

// The kinds of message, in the order of a run.
const (
	kindOptions kind = "options" // client: Options
	kindAddress kind = "address" // server, then client: address
	kindPass    kind = "pass"    // client: pass
	kindReady   kind = "ready"   // server: its buffers are prepared
	kindSent    kind = "sent"    // both: a tally, once the end has posted all that it will
	kindChecked kind = "checked" // server: a tally, with what it received
	kindResult  kind = "result"  // client: Result
	kindFinish  kind = "finish"  // client

	kindAlive   kind = "alive"   // both, at any time
	kindFailure kind = "failure" // both, at any time: a string
)

type message struct {
	kind kind
	body []byte
}

func parseMessage(line []byte) message {
	name, body, _ := bytes.Cut(line, []byte(" "))
	return message{kind(name), bytes.Clone(body)}
}

// A controlConn is the TCP connection between the two ends. It also watches over the peer.
type controlConn struct {
	conn          net.Conn
	local, remote netip.AddrPort
	peer          string // such as "the server at 192.0.2.1"
	timeout       time.Duration

	interrupted func() bool // whether this end's caller has ended the run

	// ctx ends, with the reason as its cause, when either end gives up or the peer goes away.
	ctx      context.Context
	end      context.CancelCauseFunc
	messages chan message
	routines sync.WaitGroup
}

// openControl exchanges greetings within patience, and closes conn if that fails.
func openControl(ctx context.Context, conn net.Conn, peerRole string, patience, timeout time.Duration) (*controlConn, error) {
	c := &controlConn{
		conn: conn, local: addrPort(conn.LocalAddr()), remote: addrPort(conn.RemoteAddr()),
		timeout: timeout, messages: make(chan message),
		interrupted: func() bool { return ctx.Err() != nil },
	}
	c.peer = fmt.Sprintf("the %s at %v", peerRole, c.remote.Addr())
	if err := c.greet(ctx, patience); err != nil {
		_ = conn.Close()
		return nil, err
	}
	c.ctx, c.end = context.WithCancelCause(ctx)
	c.routines.Go(func() { c.end(c.routineRead()) })
	c.routines.Go(c.routineHeartbeat)
	return c, nil
}

func addrPort(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap(), tcp.AddrPort().Port())
}

func (c *controlConn) greet(ctx context.Context, patience time.Duration) error {
	_ = c.conn.SetDeadline(time.Now().Add(patience))
	defer context.AfterFunc(ctx, func() { _ = c.conn.SetDeadline(time.Now()) })()
	_, _ = io.WriteString(c.conn, greeting) // the read meets the same fault
	theirs := make([]byte, len(greeting))
	n, err := io.ReadFull(c.conn, theirs)
	var what string
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case string(theirs) == greeting:
		return nil
	case n > 0:
		what = fmt.Sprintf("began with %q", bytes.TrimRight(theirs[:n], "\x00"))
	case errors.Is(err, os.ErrDeadlineExceeded):
		what = fmt.Sprintf("said nothing for %v", patience)
	default:
		what = "hung up without a word"
	}
	return fmt.Errorf("%v is not one of Weft's perftest tools: it %s; run Weft's tool at both ends, since stock perftest has another protocol", c.remote, what)
}

// routineRead passes messages on, and returns why there are no more.
func (c *controlConn) routineRead() error {
	lines := bufio.NewScanner(c.conn)
	lines.Buffer(nil, maxLine)
	for {
		_ = c.conn.SetReadDeadline(time.Now().Add(c.timeout))
		if !lines.Scan() {
			break
		}
		switch m := parseMessage(lines.Bytes()); m.kind {
		case kindAlive:
		case kindFailure:
			var text string
			if err := c.decode(m, kindFailure, &text); err != nil {
				return err
			}
			return fmt.Errorf("%s gave up: %.*s", c.peer, maxFailureText, text)
		default:
			select {
			case c.messages <- m:
			case <-c.ctx.Done():
				return nil
			}
		}
	}
	switch err := lines.Err(); {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("%s has been silent for %v: its process is stopped, or its host or the network is down", c.peer, c.timeout)
	case errors.Is(err, bufio.ErrTooLong):
		return fmt.Errorf("%s sent a control message of more than %d bytes", c.peer, maxLine)
	}
	return fmt.Errorf("%s went away in mid-run: its process was probably killed", c.peer)
}

func (c *controlConn) routineHeartbeat() {
	ticker := time.NewTicker(heartbeat)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			c.send(kindAlive, nil)
		case <-c.ctx.Done():
			return
		}
	}
}

// send leaves a broken connection to the reader, which can tell why it broke.
func (c *controlConn) send(k kind, body any) {
	encoded, err := json.Marshal(body)
	if err == nil {
		_ = c.conn.SetWriteDeadline(time.Now().Add(c.timeout))
		if _, err = fmt.Fprintf(c.conn, "%s %s\n", k, encoded); !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
	}
	c.end(fmt.Errorf("write to %s: %w", c.peer, err))
}

func (c *controlConn) next() (message, error) {
	select {
	case m := <-c.messages:
		return m, nil
	case <-c.ctx.Done():
		return message{}, context.Cause(c.ctx)
	}
}

// receive decodes the next message, which must be of kind k, into body.
func (c *controlConn) receive(k kind, body any) error {
	m, err := c.next()
	if err != nil {
		return err
	}
	return c.decode(m, k, body)
}

func (c *controlConn) decode(m message, want kind, body any) error {
	if m.kind != want {
		return fmt.Errorf("%s sent the control message %.40q in place of %q", c.peer, m.kind, want)
	}
	if err := json.Unmarshal(m.body, body); err != nil {
		return fmt.Errorf("%s sent a bad control message %q: %.200s", c.peer, want, err.Error())
	}
	return nil
}

// fail tells the peer why this end gives up, and returns that reason. Once ctx
// has ended, err is only a consequence.
func (c *controlConn) fail(err error) error {
	c.end(err)
	err = context.Cause(c.ctx)
	c.send(kindFailure, err.Error())
	return err
}

func (c *controlConn) close() {
	c.end(net.ErrClosed)
	_ = c.conn.Close()
	c.routines.Wait()
}
