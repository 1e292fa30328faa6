// Package iwarp is the link that carries a queue pair's packets over TCP, as
// iWARP. docs/iwarp-wire.md describes what travels.
//
// [Dial], or [ReadRequest] and [Conn.Accept], exchange MPA's start frames, and
// [Conn.NewLink] turns the connection into a [Link].
package iwarp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"github.com/weft-rdma/weft/internal/provider"
	"github.com/weft-rdma/weft/internal/sock"
	"github.com/weft-rdma/weft/internal/wire/ddp"
	"github.com/weft-rdma/weft/internal/wire/mpa"
	"github.com/weft-rdma/weft/internal/wire/rdmap"
)

// NoLimit is the IRD and ORD of a peer that does not negotiate them.
const NoLimit = mpa.NoLimit

// A Conn is a connection that is being set up. Only Close is safe for concurrent use.
type Conn struct {
	Peer   provider.Peer // its Offer holds the peer's private data, and the peer's own IRD and ORD
	Native bool          // the peer is Weft

	tcp       *net.TCPConn
	responder bool
	linux     bool        // the responder echoed our reserved flags, as siw does
	request   mpa.Start   // the peer's, for a responder
	signal    mpa.Signals // by which the peer is to say that it is ready, if at all
}

func newConn(tcp *net.TCPConn) *Conn {
	return &Conn{tcp: tcp, Peer: provider.Peer{Local: sock.AddrPort(tcp.LocalAddr()), Remote: sock.AddrPort(tcp.RemoteAddr())}}
}

// Close drops the connection. After NewLink it does nothing.
func (c *Conn) Close() { c.tcp.Close() }

// WriteHello sends up to 256 bytes to a native peer, after the reply and before NewLink.
func (c *Conn) WriteHello(body []byte) error {
	if !c.Native {
		return fmt.Errorf("%v is not Weft, and takes no hello", c.Peer.Remote)
	}
	if len(body) > rdmap.MaxHello {
		return fmt.Errorf("a hello of %d bytes exceeds the limit of %d", len(body), rdmap.MaxHello)
	}
	return c.write(appendNote(nil, rdmap.Note{Kind: rdmap.Hello, Body: body}))
}

// ReadHello waits for what the peer gave to WriteHello, and reads nothing beyond it.
func (c *Conn) ReadHello(ctx context.Context) ([]byte, error) {
	errNoHello := errors.New("it sent something else")
	frame, err := c.read(ctx, "hello", func(b []byte) (int, error) {
		if n := mpa.NextLen(b); n <= mpa.FPDULen(ddp.UntaggedLen+rdmap.NoteLen+rdmap.MaxHello) {
			return n, nil
		}
		return 0, errNoHello
	})
	if err != nil {
		return nil, err
	}
	segment, _, err := mpa.ParseFPDU(frame)
	if err != nil {
		return nil, c.abandoned("hello", err)
	}
	var h ddp.Header
	if payload, err := h.Parse(segment); err == nil && h == noteHeader {
		if note, err := rdmap.ParseNote(payload); err == nil && note.Kind == rdmap.Hello {
			return note.Body, nil
		}
	}
	return nil, c.abandoned("hello", errNoHello)
}

// readStart waits for the peer's start frame, and notes its offer.
func (c *Conn) readStart(ctx context.Context, kind mpa.Kind, what string) (mpa.Start, error) {
	frame, err := c.read(ctx, what, func(b []byte) (int, error) { return mpa.StartLen(kind, b) })
	if err != nil {
		return mpa.Start{}, err
	}
	start, err := mpa.ParseStart(kind, frame)
	if err != nil {
		return mpa.Start{}, c.abandoned(what, err)
	}
	c.Peer.Offer = provider.Offer{IRD: int(start.IRD), ORD: int(start.ORD)}
	if len(start.PrivateData) > 0 {
		c.Peer.Offer.PrivateData = start.PrivateData
	}
	return start, nil
}

// read returns exactly one frame. Given its beginning, size says how long it is at least.
func (c *Conn) read(ctx context.Context, what string, size func([]byte) (int, error)) ([]byte, error) {
	stop := context.AfterFunc(ctx, func() { _ = c.tcp.SetReadDeadline(time.Unix(1, 0)) }) // fails only once closed
	frame, err := readFrame(c.tcp, size)
	switch {
	case !stop():
		return nil, fmt.Errorf("no %s from %v: %w", what, c.Peer.Remote, ctx.Err())
	case errors.Is(err, io.EOF):
		return nil, c.abandoned(what, errors.New("it closed the connection"))
	case err != nil:
		return nil, c.abandoned(what, err)
	}
	return frame, nil
}

func readFrame(r io.Reader, size func([]byte) (int, error)) (frame []byte, err error) {
	for {
		need, err := size(frame)
		if err != nil || len(frame) == need {
			return frame, err
		}
		frame = slices.Grow(frame, need-len(frame))
		n, err := r.Read(frame[len(frame):need])
		if err != nil {
			return nil, err
		}
		frame = frame[:len(frame)+n]
	}
}

func (c *Conn) abandoned(what string, cause error) error {
	return fmt.Errorf("%w: no valid %s from %v: %w", provider.ErrAbandoned, what, c.Peer.Remote, cause)
}

// write never waits: a whole handshake is smaller than the smallest socket buffer.
func (c *Conn) write(frame []byte) error {
	if _, err := c.tcp.Write(frame); err != nil {
		return fmt.Errorf("%w: %w", provider.ErrAbandoned, err)
	}
	return nil
}

func checkPrivateData(data []byte) error {
	if len(data) > provider.MaxPrivateData {
		return fmt.Errorf("%d bytes of private data exceed the limit of %d", len(data), provider.MaxPrivateData)
	}
	return nil
}

func wireLimit(n int) uint16 { return uint16(min(max(n, 0), NoLimit)) }
