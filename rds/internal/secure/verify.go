package secure

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"
)

// The errors of the unexported checks complete a sentence that begins with a certificate.

// A node both dials and accepts.
var usages = []struct {
	usage x509.ExtKeyUsage
	name  string
}{{x509.ExtKeyUsageServerAuth, "serverAuth"}, {x509.ExtKeyUsageClientAuth, "clientAuth"}}

// Verify checks that chain, in DER and leaf first, entitles its holder to be the
// node at peer. Without TLS, any peer passes.
//
// The user's callbacks run here, and only here, so that they see the same in
// every process: a state with the certificates, the version, and peer as ServerName.
func (id *Identity) Verify(peer netip.Addr, chain [][]byte) error {
	if id == nil {
		return nil
	}
	state, err := id.checkChain(chain)
	if err == nil {
		err = checkAddress(state.PeerCertificates[0], peer)
	}
	if err != nil {
		return fmt.Errorf("the TLS certificate of %s %w", peer, err)
	}
	state.ServerName = peer.String()
	if check := id.user.VerifyPeerCertificate; check != nil {
		err = check(chain, state.VerifiedChains)
	}
	if check := id.user.VerifyConnection; check != nil && err == nil {
		err = check(state)
	}
	if err != nil {
		return fmt.Errorf("the TLS certificate of %s was refused by a Verify callback: %w", peer, err)
	}
	return nil
}

// checkChain checks all but the address.
func (id *Identity) checkChain(chain [][]byte) (state tls.ConnectionState, err error) {
	certs, err := id.parse(chain)
	if err != nil {
		return state, err
	}
	state = tls.ConnectionState{Version: tls.VersionTLS13, HandshakeComplete: true, PeerCertificates: certs}
	options := x509.VerifyOptions{Roots: id.user.RootCAs, Intermediates: x509.NewCertPool(), CurrentTime: id.now()}
	for _, cert := range certs[1:] {
		options.Intermediates.AddCert(cert)
	}
	for _, u := range usages { // one at a time: given several, x509 is content with any
		options.KeyUsages = []x509.ExtKeyUsage{u.usage}
		if state.VerifiedChains, err = certs[0].Verify(options); err != nil {
			return state, fmt.Errorf("from %q is not trusted: %w", certs[0].Issuer, err)
		}
	}
	return state, nil
}

// parse decodes a chain, and checks its leaf's dates and usages.
func (id *Identity) parse(chain [][]byte) ([]*x509.Certificate, error) {
	if len(chain) == 0 {
		return nil, errors.New("is missing")
	}
	certs := make([]*x509.Certificate, len(chain))
	for i, der := range chain {
		var err error
		if certs[i], err = x509.ParseCertificate(der); err != nil {
			return nil, fmt.Errorf("cannot be read: %w", err)
		}
	}
	leaf := certs[0]
	switch now := id.now(); {
	case now.After(leaf.NotAfter):
		return nil, fmt.Errorf("expired at %s", leaf.NotAfter.Format(time.RFC3339))
	case now.Before(leaf.NotBefore):
		return nil, fmt.Errorf("is not valid until %s; check the clocks", leaf.NotBefore.Format(time.RFC3339))
	}
	unrestricted := len(leaf.ExtKeyUsage)+len(leaf.UnknownExtKeyUsage) == 0 || slices.Contains(leaf.ExtKeyUsage, x509.ExtKeyUsageAny)
	for _, u := range usages {
		if !unrestricted && !slices.Contains(leaf.ExtKeyUsage, u.usage) {
			return nil, fmt.Errorf("lacks the extended key usage %s; a node is both client and server", u.name)
		}
	}
	return certs, nil
}

func checkAddress(leaf *x509.Certificate, node netip.Addr) error {
	node = node.Unmap().WithZone("")
	switch {
	case node.IsValid() && leaf.VerifyHostname(node.String()) == nil:
		return nil
	case len(leaf.IPAddresses) == 0:
		return fmt.Errorf("names no IP address; it needs subjectAltName=IP:%s", node)
	}
	return fmt.Errorf("is for %v, not for %s", leaf.IPAddresses, node)
}
