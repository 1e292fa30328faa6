package perf

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/weft-rdma/weft/internal/wire/stress"
)

// A control is the TCP connection between the two ends of a stress run.
type control struct {
	conn net.Conn
	in   *bufio.Reader
	weft bool // the peer is Weft, and so exchanges notices
}

func newControl(conn net.Conn) *control {
	if tcp, ok := conn.(*net.TCPConn); ok {
		// Probes would end a run that has moved to another path. The lanes notice a peer that is gone.
		_ = tcp.SetKeepAlive(false)
	}
	return &control{conn: conn, in: bufio.NewReader(conn)}
}

// propose is the active end's half of the handshake.
func (c *control) propose(o stress.Options) error {
	// One write: Oracle's passive end gives up if its first read is short.
	if _, err := c.conn.Write(append(o.Append(nil), byte(stress.GreetWeftActive))); err != nil {
		return err
	}
	answer, err := c.in.ReadByte()
	if err != nil {
		return fmt.Errorf("the passive end did not take the options, or its --allow leaves this end out: %w", err)
	}
	switch stress.Greeting(answer) {
	case stress.GreetOracle, stress.GreetWeftActive:
		return c.checkPeerCarries(o)
	case stress.GreetWeftPassive:
		c.weft = true
	default:
		return fmt.Errorf("%v is not a passive rds-stress; check -s and -p", c.conn.RemoteAddr())
	}
	notice, err := c.readNotice()
	if err == nil && notice.Kind != stress.Ready {
		return fmt.Errorf("the passive end refused the run: %s", notice.Text)
	}
	return err
}

// checkPeerCarries spares a run that could only fail at its first cookie.
func (c *control) checkPeerCarries(o stress.Options) error {
	if hasRDMA(o) && !c.weft {
		return errors.New("the peer is Oracle's rds-stress, and Linux's RDS has no RDMA over TCP; leave -D out, or run Weft at both ends")
	}
	return nil
}

// readProposal starts the passive end's half of the handshake.
func (c *control) readProposal(family stress.Family) (stress.Options, error) {
	first, err := c.in.Peek(1)
	if err != nil {
		return stress.Options{}, err
	}
	proposal := make([]byte, stress.OptionsLen(first[0], family)+1)
	if _, err := io.ReadFull(c.in, proposal); err != nil {
		return stress.Options{}, err
	}
	c.weft = stress.Greeting(proposal[len(proposal)-1]) == stress.GreetWeftActive
	return stress.ParseOptions(proposal, family)
}

// answer ends the passive end's half. Oracle's tool learns of a refusal only by the closing that follows.
func (c *control) answer(refusal error) error {
	var answer []byte
	switch {
	case c.weft && refusal != nil:
		answer = failure(refusal).Append([]byte{byte(stress.GreetWeftPassive)})
	case c.weft:
		answer = stress.Notice{Kind: stress.Ready}.Append([]byte{byte(stress.GreetWeftPassive)})
	case refusal == nil:
		answer = []byte{byte(stress.GreetOracle)}
	}
	_, err := c.conn.Write(answer)
	return err
}

func failure(err error) stress.Notice {
	return stress.Notice{Kind: stress.Failed, Text: err.Error()}
}

// notify tells a Weft peer. Errors are left to the reader, which sees the same broken connection.
func (c *control) notify(n stress.Notice) {
	if c.weft {
		_ = c.conn.SetWriteDeadline(time.Now().Add(time.Second))
		_, _ = c.conn.Write(n.Append(nil))
	}
}

func (c *control) readNotice() (stress.Notice, error) {
	for want := 1; ; {
		if _, err := c.in.Peek(want); err != nil {
			return stress.Notice{}, err
		}
		buffered, _ := c.in.Peek(c.in.Buffered())
		notice, rest, err := stress.ParseNotice(buffered)
		if !errors.Is(err, stress.ErrTruncated) {
			_, _ = c.in.Discard(len(buffered) - len(rest))
			return notice, err
		}
		want = len(buffered) + 1
	}
}
