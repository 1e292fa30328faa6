package secure

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"

	"github.com/weft-rdma/weft/internal/sock"
)

var errPlainPeer = errors.New("the peer does not use TLS, and this node requires it")

// unexpectedMessage is a fatal alert in the clear, by which a plain node can tell why it was refused.
var unexpectedMessage = []byte{recordAlert, 3, 3, 0, 2, 2, 10}

// LooksLikeTLS reports whether a connection's first bytes, two at least, begin a
// TLS handshake or alert. An RDS header begins with a sequence number's high bytes.
func LooksLikeTLS(first []byte) bool {
	return len(first) >= 2 && (first[0] == recordHandshake || first[0] == recordAlert) && first[1] == 3
}

// A Conn is a TLS connection whose calls block. Deadlines and closing are left to the net.Conn.
type Conn struct {
	tls   *tls.Conn
	wire  *wire
	chain [][]byte
}

// Handshake starts TLS on c, and closes c if ctx ends first. It checks the
// peer's chain but not its address, for which see [Identity.Verify]. An end that
// dialled learns that its own certificate was refused only from its first Read.
func (id *Identity) Handshake(ctx context.Context, c net.Conn, dialled bool) (*Conn, error) {
	if id == nil {
		return nil, errors.New("this node has no TLS certificate")
	}
	conn := &Conn{wire: &wire{Conn: c}}
	config := &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
		Rand:                        id.user.Rand,
		Time:                        id.user.Time,
		CurvePreferences:            id.user.CurvePreferences,
		KeyLogWriter:                id.user.KeyLogWriter,
		GetCertificate:              id.certificate,
		GetClientCertificate:        func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return id.certificate(nil) },

		// crypto/tls would want the peer's name by now. It still checks that the peer holds the key.
		InsecureSkipVerify: true,
		ClientAuth:         tls.RequireAnyClientCert,
		VerifyPeerCertificate: func(chain [][]byte, _ [][]*x509.Certificate) error {
			if _, err := id.checkChain(chain); err != nil {
				return fmt.Errorf("the peer's certificate %w", err)
			}
			return nil
		},
	}
	if dialled {
		conn.tls = tls.Client(conn.wire, config)
	} else {
		conn.tls = tls.Server(conn.wire, config)
	}
	err := conn.tls.HandshakeContext(ctx)
	switch {
	case errors.Is(err, errPlainPeer):
		if !dialled {
			_, _ = c.Write(unexpectedMessage) // a courtesy
		}
		return nil, err
	case dialled && !conn.wire.in.heard && (errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET)):
		return nil, fmt.Errorf("the peer hung up without answering the TLS handshake; it may have stopped, have no TLS, or not allow this address (%w)", err)
	case err != nil:
		return nil, fmt.Errorf("TLS handshake: %w", explainAlert(err))
	}
	conn.wire.in.unread = 0
	for _, cert := range conn.tls.ConnectionState().PeerCertificates {
		conn.chain = append(conn.chain, cert.Raw)
	}
	return conn, nil
}

// explainAlert says whose certificate an alert is about. crypto/tls exports no type for received alerts.
func explainAlert(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" && strings.Contains(op.Err.Error(), "certificate") {
		return fmt.Errorf("the peer refused this node's TLS certificate; check its dates, and that the peer trusts its authority (%w)", op.Err)
	}
	return err
}

// Chain returns the peer's certificates in DER, leaf first. They must not be changed.
func (c *Conn) Chain() [][]byte { return c.chain }

// Read returns plain text from at most one record.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.tls.Read(p)
	c.wire.in.delivered(n, len(p))
	if err != nil {
		err = explainAlert(err)
	}
	return n, err
}

// Write sends all of p.
func (c *Conn) Write(p []byte) (int, error) { return c.tls.Write(p) }

// Detach moves the connection to s, a descriptor of the same socket, with all that
// was read ahead. c must not be used again.
func (c *Conn) Detach(s sock.Socket) *Stream {
	c.wire.detached, c.wire.out.socket = true, s
	return &Stream{conn: c, socket: s, in: &c.wire.in, out: &c.wire.out}
}
