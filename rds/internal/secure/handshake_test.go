package secure

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/weft-rdma/weft/internal/testcert"
	rdswire "github.com/weft-rdma/weft/internal/wire/rds"
)

func eachRole(t *testing.T, test func(t *testing.T, dialled bool)) {
	t.Run("dialling", func(t *testing.T) { test(t, true) })
	t.Run("accepting", func(t *testing.T) { test(t, false) })
}

// stock is crypto/tls as the peer of an end that has dialled or not.
func stock(c net.Conn, config *tls.Config, dialled bool) *tls.Conn {
	config.ServerName, config.ClientCAs, config.ClientAuth = addrA.String(), config.RootCAs, tls.RequireAndVerifyClientCert
	if dialled {
		return tls.Server(c, config)
	}
	return tls.Client(c, config)
}

// meet runs id's handshake and first read against a stock peer that writes one byte.
func meet(t *testing.T, id *Identity, peerConfig *tls.Config, dialled bool) (*Conn, *tls.Conn, error) {
	ours, theirs := tcpPair(t)
	peer := stock(theirs, peerConfig, dialled)
	wrote := background(func() error { _, err := peer.Write([]byte{1}); return err })
	c, err := id.Handshake(t.Context(), ours, dialled)
	if err == nil {
		_, err = c.Read(make([]byte, 1))
	}
	ours.Close()
	_ = wrote()
	return c, peer, err
}

func TestHandshakeShowsTheCurrentCertificate(t *testing.T) {
	eachRole(t, func(t *testing.T, dialled bool) {
		ca := testcert.NewCA(t)
		current, theirs := ca.Issue(addrA).Certificate, ca.Issue(addrB)
		id := identity(t, &tls.Config{RootCAs: ca.Pool(), GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return &current, nil }}, addrA)
		current = ca.Issue(addrA).Certificate
		c, peer, err := meet(t, id, theirs.Config(), dialled)
		check(t, err)
		if !peer.ConnectionState().PeerCertificates[0].Equal(current.Leaf) || !slices.EqualFunc(c.Chain(), theirs.Certificate.Certificate, slices.Equal) {
			t.Error("an end saw the wrong certificate")
		}
		current = ca.Expired(addrA).Certificate
		_, _, err = meet(t, id, theirs.Config(), dialled)
		wantError(t, err, "this node's TLS certificate expired")
	})
}

func TestHandshakeRefusals(t *testing.T) {
	eachRole(t, func(t *testing.T, dialled bool) {
		ca, other := testcert.NewCA(t), testcert.NewCA(t)
		id := identity(t, ca.Issue(addrA).Config(), addrA)
		old, keyless := ca.Issue(addrB).Config(), ca.Issue(addrB).Config()
		old.MaxVersion = tls.VersionTLS12
		keyless.Certificates[0].PrivateKey = ca.Issue(addrB).Certificate.PrivateKey
		peers := map[string]*tls.Config{
			"is not trusted":                      other.Issue(addrB).Trusting(ca).Config(),
			"the peer's certificate expired":      ca.Expired(addrB).Config(),
			"refused this node's TLS certificate": ca.Issue(addrB).Trusting(other).Config(),
			"version":                             old,
			"invalid signature":                   keyless,
		}
		if !dialled {
			peers["didn't provide a certificate"] = &tls.Config{RootCAs: ca.Pool()}
		}
		for want, config := range peers {
			_, _, err := meet(t, id, config, dialled)
			wantError(t, err, want)
		}
	})
}

func TestPlainPeerAndTLSPeerCanEachTell(t *testing.T) {
	id := identity(t, testcert.NewCA(t).Issue(addrA).Config(), addrA)
	eachRole(t, func(t *testing.T, dialled bool) {
		ours, theirs := tcpPair(t)
		header := make([]byte, rdswire.HeaderLen)
		_, err := theirs.Write(header)
		check(t, err)
		_, err = id.Handshake(t.Context(), ours, dialled)
		wantError(t, err, "the peer does not use TLS")
		first := make([]byte, 2)
		_, err = io.ReadFull(theirs, first)
		if check(t, err); !LooksLikeTLS(first) || LooksLikeTLS(header) || LooksLikeTLS(nil) {
			t.Errorf("LooksLikeTLS cannot tell %x from an RDS header", first)
		}
	})
	ours, theirs := tcpPair(t)
	check(t, theirs.CloseWrite())
	_, err := id.Handshake(t.Context(), ours, true)
	wantError(t, err, "hung up without answering the TLS handshake; it may have stopped")
}

func TestContextEndsAHandshake(t *testing.T) {
	ours, theirs := tcpPair(t)
	ctx, cancel := context.WithCancel(t.Context())
	heard := background(func() error { defer cancel(); _, err := theirs.Read(make([]byte, 1)); return err })
	_, err := identity(t, testcert.NewCA(t).Issue(addrA).Config(), addrA).Handshake(ctx, ours, true)
	if check(t, heard()); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the context's error", err)
	}
}
