package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/weft-rdma/weft/internal/records"
	"github.com/weft-rdma/weft/internal/sock"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/relay"
	"github.com/weft-rdma/weft/rds/internal/secure"
)

const (
	handshakeTimeout = 5 * time.Second

	// A peer's certificates go to guests in one message.
	maxChain = 16 << 10
)

var (
	errNoGreeting = errors.New("the peer accepted the connection and did not greet")
	errHungUp     = errors.New("the peer hung up without a greeting; it may not allow this address")
	errWrongNode  = errors.New("another node answers, of which that address may be only a path")
	errPeerHasTLS = errors.New("the peer uses TLS, and this node does not")
)

// A link is a TCP connection that is through its handshake.
type link struct {
	relay.Link
	id     uint64 // chosen by its dialler
	tcp    *sock.TCP
	tls    *secure.Stream
	unread []byte // Linux's first header
}

// A handshake is a new connection, which is still in Go's netpoller.
type handshake struct {
	link
	node   *Node
	raw    *net.TCPConn
	secure *secure.Conn
	stream io.ReadWriter
	stop   func() bool
}

// greet finds out what is at the other end. The handshake needs finish or close, even after an error.
func (n *Node) greet(ctx context.Context, raw *net.TCPConn, dialled bool) (h *handshake, err error) {
	h = &handshake{node: n, raw: raw, stream: raw}
	h.Local, h.Remote = sock.AddrPort(raw.LocalAddr()), sock.AddrPort(raw.RemoteAddr())
	_ = raw.SetDeadline(time.Now().Add(handshakeTimeout))
	h.stop = context.AfterFunc(ctx, func() { _ = raw.SetDeadline(time.Unix(1, 0)) })
	if identity := n.identity.Load(); identity == nil {
		err = h.swapGreetings()
	} else if h.secure, err = identity.Handshake(ctx, raw, dialled); err == nil {
		h.stream, h.Chain = h.secure, h.secure.Chain()
	}
	return h, plainly(err)
}

// plainly does not wrap a timeout, which would pass for the caller's own deadline.
func plainly(err error) error {
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return errNoGreeting
	}
	return err
}

func (h *handshake) swapGreetings() error {
	chunk := records.NewChunk(wire.GreetingLen)
	defer chunk.Release()
	greeting := chunk.Bytes()
	h.node.markCongested(wire.PutGreeting(greeting))
	_, _ = h.raw.Write(greeting) // Linux may have sent data and gone, which must be read
	first := make([]byte, wire.HeaderLen)
	n, err := io.ReadFull(h.raw, first)
	switch {
	case secure.LooksLikeTLS(first[:n]):
		return errPeerHasTLS
	case errors.Is(err, os.ErrDeadlineExceeded):
		return err
	case err != nil:
		return errHungUp
	}
	header, err := wire.ParseHeader(first)
	switch {
	case err != nil:
		return err
	case header.IsWeftGreeting():
		_, err = io.ReadFull(h.raw, greeting[wire.HeaderLen:]) // Weft's congestion comes with each flow's Ack
		return err
	case header.IsCongestionMap() && header.Ack>>32 == wire.WeftGreeting>>32:
		return fmt.Errorf("the peer speaks version %d of Weft's protocol, and this node %d", uint32(header.Ack), wire.WeftGreeting&(1<<32-1))
	}
	h.Linux, h.Peer, h.unread = true, h.Remote.Addr(), first
	return nil
}

func (h *handshake) say(rebuff wire.Rebuff) error {
	terms := h.node.terms.Load()
	hello := wire.Hello{Rebuff: rebuff, Connection: h.id, From: h.node.addr, To: h.Peer}
	if rebuff == wire.Welcome {
		hello.Incarnation, hello.Paths = terms.Incarnation, terms.Paths
	} else {
		hello.From = h.Local.Addr()
	}
	_, err := h.stream.Write(hello.Bytes())
	return plainly(err)
}

func (h *handshake) hear() (wire.Hello, error) {
	b := make([]byte, wire.HelloLen)
	if _, err := io.ReadFull(h.stream, b); err != nil {
		return wire.Hello{}, plainly(err)
	}
	hello, err := wire.ParseHello(b)
	h.Incarnation = hello.Incarnation
	return hello, err
}

func (h *handshake) verify() error {
	size := 0
	for _, certificate := range h.Chain {
		size += len(certificate)
	}
	if size > maxChain {
		return fmt.Errorf("the peer's certificates have %d bytes; the limit is %d", size, maxChain)
	}
	return h.node.identity.Load().Verify(h.Peer, h.Chain)
}

// introduce is the dialler's part of the hellos.
func (h *handshake) introduce(peer netip.Addr, id uint64) error {
	h.Peer, h.id = peer, id
	if err := h.verify(); err != nil {
		return err
	}
	if err := h.say(wire.Welcome); err != nil {
		return err
	}
	hello, err := h.hear()
	switch {
	case err != nil:
		return err
	case hello.Rebuff == wire.NotAllowed:
		return fmt.Errorf("the peer does not allow %v", h.node.addr)
	case hello.Rebuff == wire.UnknownPath:
		return fmt.Errorf("the peer has yet to learn that %v is one of this node's paths", h.Local.Addr())
	case hello.Rebuff == wire.BadIdentity:
		return fmt.Errorf("the peer has refused this node's certificate for %v", h.node.addr)
	case hello.Rebuff != wire.Welcome || hello.From != peer:
		return fmt.Errorf("at %v: %w", h.Remote.Addr(), errWrongNode)
	}
	h.node.learnPaths(peer, hello.Paths)
	return nil
}

// receive is the other part. A caller is the node at its source address, or one that has named that
// as its path, or whichever its certificate proves.
func (h *handshake) receive() error {
	n, source := h.node, h.Remote.Addr()
	hello, err := h.hear()
	if err != nil {
		return err
	}
	h.Peer, h.id = hello.From, hello.Connection
	rebuff := wire.Welcome
	switch {
	case hello.To != n.addr || hello.From == n.addr:
		rebuff, err = wire.WrongNode, fmt.Errorf("it wants the node %v", hello.To)
	case hello.From != source && h.secure == nil && !n.isPathOf(hello.From, source):
		rebuff, err = wire.UnknownPath, fmt.Errorf("it claims to be %v, which has not named that path", hello.From)
	case !n.Allows(hello.From):
		rebuff, err = wire.NotAllowed, fmt.Errorf("%v is not allowed", hello.From)
	default:
		if err = h.verify(); err != nil {
			rebuff = wire.BadIdentity
		} else {
			n.learnPaths(hello.From, hello.Paths)
		}
	}
	return cmp.Or(err, h.say(rebuff))
}

// commit tells the peer that this is the connection to use, of those that may have been tried.
func (h *handshake) commit() (err error) {
	if !h.Linux {
		_, err = h.stream.Write([]byte{wire.Commit})
	}
	return plainly(err)
}

func (h *handshake) isCommitted() bool {
	var b [1]byte
	_, err := io.ReadFull(h.stream, b[:])
	return err == nil && b[0] == wire.Commit
}

// finish takes the connection out of the netpoller.
func (h *handshake) finish() (_ *link, err error) {
	h.stop()
	if h.tcp, err = sock.DetachTCP(h.raw); err != nil {
		return nil, err
	}
	if h.secure != nil {
		h.tls = h.secure.Detach(h.tcp.Socket)
	}
	return new(h.link), nil
}

func (h *handshake) close() {
	h.stop()
	h.raw.Close()
}
