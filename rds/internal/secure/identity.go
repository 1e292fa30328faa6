// Package secure runs node connections over mutual TLS 1.3.
//
// [New] checks the user's settings. [Identity.Handshake] proves that the other
// end holds a certificate from a trusted authority. The hellos that follow name
// its node, and [Identity.Verify] must accept that name before anything else
// is exchanged. [Conn.Detach] then gives a [Stream], which never blocks.
package secure

import (
	"bytes"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"
)

// An Identity is what one node shows to its peers and asks of them. Nil means no TLS.
type Identity struct {
	own    netip.Addr
	user   *tls.Config // a private copy
	origin *tls.Config // only compared, since functions cannot be
}

// A settingsError matches EINVAL as well as its cause.
type settingsError struct{ error }

func (e settingsError) Unwrap() []error { return []error{e.error, syscall.EINVAL} }

// New checks config for the node at own. A nil config gives a nil Identity.
//
// Either end of a pair may dial, so nothing depends on who is the TLS client:
// one certificate serves both roles, and RootCAs judges both. ClientCAs must be
// nil or equal to it. Of the other fields, only the two Verify callbacks, Time,
// Rand, CurvePreferences and KeyLogWriter count.
func New(config *tls.Config, own netip.Addr) (*Identity, error) {
	if config == nil {
		return nil, nil
	}
	if err := checkSettings(config); err != nil {
		return nil, settingsError{fmt.Errorf("TLS settings: %w", err)}
	}
	id := &Identity{own: own, user: config.Clone(), origin: config}
	id.user.RootCAs = config.RootCAs.Clone()
	id.user.Certificates = slices.Clone(config.Certificates)
	if _, err := id.certificate(nil); err != nil {
		return nil, settingsError{err}
	}
	return id, nil
}

func checkSettings(c *tls.Config) error {
	switch {
	case len(c.Certificates) == 0 && c.GetCertificate == nil:
		return errors.New("no certificate; set Certificates or GetCertificate")
	case c.RootCAs == nil || c.RootCAs.Equal(x509.NewCertPool()):
		return errors.New("RootCAs must hold the authorities that sign the peers' certificates; the system's are never used")
	case c.ClientCAs != nil && !c.ClientCAs.Equal(c.RootCAs):
		return errors.New("ClientCAs differs from RootCAs; either end may dial, so leave it nil")
	case c.InsecureSkipVerify:
		return errors.New("InsecureSkipVerify is not allowed; peers are always verified")
	case c.MaxVersion != 0 && c.MaxVersion < tls.VersionTLS13:
		return fmt.Errorf("MaxVersion is %s, and nodes speak only TLS 1.3", tls.VersionName(c.MaxVersion))
	case c.GetConfigForClient != nil:
		return errors.New("GetConfigForClient is not supported; use GetCertificate to renew certificates")
	}
	return nil
}

func (id *Identity) now() time.Time {
	if id.user.Time != nil {
		return id.user.Time()
	}
	return time.Now()
}

// certificate returns the first of the user's certificates that is fit to show
// now. hello is nil unless a peer has dialled.
func (id *Identity) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	candidates := id.user.Certificates
	if get := id.user.GetCertificate; get != nil {
		if hello == nil {
			hello = &tls.ClientHelloInfo{SupportedVersions: []uint16{tls.VersionTLS13}}
		}
		switch cert, err := get(hello); {
		case err != nil:
			return nil, fmt.Errorf("get this node's TLS certificate: %w", err)
		case cert != nil:
			candidates = []tls.Certificate{*cert}
		case len(candidates) == 0:
			return nil, errors.New("GetCertificate returned no certificate")
		}
	}
	var faults []error
	for i := range candidates {
		err := id.checkOwn(&candidates[i])
		if err == nil {
			return &candidates[i], nil
		}
		faults = append(faults, fmt.Errorf("this node's TLS certificate %w", err))
	}
	return nil, errors.Join(faults...)
}

// checkOwn does not ask who signed cert: peers may trust other authorities than we do.
func (id *Identity) checkOwn(cert *tls.Certificate) error {
	if cert.PrivateKey == nil {
		return errors.New("has no private key")
	}
	chain, err := id.parse(cert.Certificate)
	if err != nil {
		return err
	}
	return checkAddress(chain[0], id.own)
}

// Fingerprint sums up the trusted authorities, and is zero without TLS. A pool
// shows only their names, so equal sums prove nothing: [Identity.Verify] decides.
func (id *Identity) Fingerprint() [32]byte {
	if id == nil {
		return [32]byte{}
	}
	names := id.user.RootCAs.Subjects() //nolint:staticcheck // deprecated for system pools, and the only view of a pool
	slices.SortFunc(names, bytes.Compare)
	return sha256.Sum256(bytes.Join(slices.CompactFunc(names, bytes.Equal), nil))
}

// Same reports whether id and other are sure to accept the same peers.
func (id *Identity) Same(other *Identity) bool {
	if id == nil || other == nil {
		return id == other
	}
	if id.hasCallbacks() || other.hasCallbacks() {
		if id.origin != other.origin || id.hasCallbacks() != other.hasCallbacks() {
			return false
		}
	}
	return id.user.RootCAs.Equal(other.user.RootCAs)
}

func (id *Identity) hasCallbacks() bool {
	return id.user.VerifyPeerCertificate != nil || id.user.VerifyConnection != nil || id.user.Time != nil
}
