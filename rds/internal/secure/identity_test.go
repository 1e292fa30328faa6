package secure

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/weft-rdma/weft/internal/testcert"
)

func onlyFor(usage x509.ExtKeyUsage) func(*x509.Certificate) {
	return func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{usage} }
}

// unfitLeaves are certificates that cannot serve addrA, by the words that say why.
func unfitLeaves(ca *testcert.CA) map[string]testcert.Leaf {
	return map[string]testcert.Leaf{
		"expired at":         ca.Expired(addrA),
		"is not valid until": ca.IssueWith(func(c *x509.Certificate) { c.NotBefore = time.Now().Add(time.Hour) }, addrA),
		"is for [2001:db8::2], not for 192.0.2.1": ca.Issue(addrB),
		"subjectAltName=IP:192.0.2.1":             ca.IssueWith(func(c *x509.Certificate) { c.DNSNames = []string{addrA.String()} }),
		"usage clientAuth":                        ca.IssueWith(onlyFor(x509.ExtKeyUsageServerAuth), addrA),
		"usage serverAuth":                        ca.IssueWith(onlyFor(x509.ExtKeyUsageClientAuth), addrA),
	}
}

func TestNewRefusesBadSettings(t *testing.T) {
	ca := testcert.NewCA(t)
	getting := func(err error) func(*tls.Config) {
		return func(c *tls.Config) {
			c.Certificates, c.GetCertificate = nil, func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return nil, err }
		}
	}
	changes := map[string]func(*tls.Config){
		"no certificate; set":     func(c *tls.Config) { c.Certificates = nil },
		"RootCAs must hold":       func(c *tls.Config) { c.RootCAs = nil },
		"never used":              func(c *tls.Config) { c.RootCAs = x509.NewCertPool() },
		"ClientCAs differs":       func(c *tls.Config) { c.ClientCAs = testcert.NewCA(t).Pool() },
		"InsecureSkipVerify":      func(c *tls.Config) { c.InsecureSkipVerify = true },
		"MaxVersion is TLS 1.2":   func(c *tls.Config) { c.MaxVersion = tls.VersionTLS12 },
		"no private key":          func(c *tls.Config) { c.Certificates[0].PrivateKey = nil },
		"is missing":              func(c *tls.Config) { c.Certificates[0].Certificate = nil },
		"cannot be read":          func(c *tls.Config) { c.Certificates[0].Certificate = [][]byte{{1}} },
		"returned no certificate": getting(nil),
		"vault is sealed":         getting(errors.New("vault is sealed")),
		"GetConfigForClient": func(c *tls.Config) {
			c.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) { return nil, nil }
		},
	}
	for want, leaf := range unfitLeaves(ca) {
		changes[want] = func(c *tls.Config) { c.Certificates[0] = leaf.Certificate }
	}
	for want, change := range changes {
		config := ca.Issue(addrA).Config()
		change(config)
		_, err := New(config, addrA)
		if wantError(t, err, want); !errors.Is(err, syscall.EINVAL) {
			t.Errorf("%v does not match EINVAL", err)
		}
	}
}

func TestNewPicksTheCertificateOfItsAddress(t *testing.T) {
	ca := testcert.NewCA(t)
	config, own := ca.Issue(addrB).Config(), ca.Issue(addrA).Certificate
	config.Certificates, config.ClientCAs = append(config.Certificates, own), ca.Pool()
	if got, err := identity(t, config, addrA).certificate(nil); err != nil || got.Leaf != own.Leaf {
		t.Errorf("got another certificate, or %v", err)
	}
}

func TestNilIsNoTLS(t *testing.T) {
	none := identity(t, nil, addrA)
	some := identity(t, testcert.NewCA(t).Issue(addrA).Config(), addrA)
	if none != nil || none.Fingerprint() != [32]byte{} || !none.Same(nil) || none.Same(some) || some.Same(none) || none.Verify(addrB, nil) != nil {
		t.Error("a nil Identity does not stand for plain text")
	}
	_, err := none.Handshake(t.Context(), nil, true)
	wantError(t, err, "no TLS certificate")
}

func TestSameAndFingerprintFollowTheAuthorities(t *testing.T) {
	ca, other := testcert.NewCA(t), testcert.NewCA(t)
	config := ca.Issue(addrA).Config()
	first := identity(t, config, addrA)
	second := identity(t, ca.Issue(addrA).Config(), addrA)
	config.RootCAs.AddCert(other.Issue().Certificate.Leaf)
	if !first.Same(second) || first.Fingerprint() != second.Fingerprint() {
		t.Error("another leaf, or a later change to the user's pool, made a difference")
	}
	if wider := identity(t, config, addrA); first.Same(wider) || first.Fingerprint() == wider.Fingerprint() {
		t.Error("another authority made no difference")
	}

	picky := ca.Issue(addrA).Config()
	picky.VerifyConnection = func(tls.ConnectionState) error { return nil }
	if id := identity(t, picky, addrA); !id.Same(identity(t, picky, addrA)) || id.Same(identity(t, picky.Clone(), addrA)) || id.Same(first) || first.Same(id) {
		t.Error("with callbacks, exactly the same *tls.Config must count as the same")
	}
}

func TestVerify(t *testing.T) {
	ca := testcert.NewCA(t)
	id := identity(t, ca.Issue(addrB).Config(), addrB)
	good := ca.Issue(addrB, addrA).Certificate.Certificate
	check(t, id.Verify(addrA, good))
	check(t, id.Verify(netip.AddrFrom16(addrA.As16()), good))
	wantError(t, id.Verify(netip.Addr{}, good), "not for")
	wantError(t, id.Verify(addrA, nil), "is missing")
	wantError(t, id.Verify(addrA, testcert.NewCA(t).Issue(addrA).Certificate.Certificate), "is not trusted")
	for want, leaf := range unfitLeaves(ca) {
		wantError(t, id.Verify(addrA, leaf.Certificate.Certificate), want)
	}
}

func TestVerifyHonoursCallbacks(t *testing.T) {
	ca := testcert.NewCA(t)
	var ofCertificate, ofConnection error
	config := ca.Issue(addrB).Config()
	config.VerifyPeerCertificate = func(raw [][]byte, verified [][]*x509.Certificate) error {
		if len(raw) != 1 || len(verified) != 1 || len(verified[0]) != 2 {
			t.Errorf("got %d certificates and the chains %v", len(raw), verified)
		}
		return ofCertificate
	}
	config.VerifyConnection = func(s tls.ConnectionState) error {
		if s.ServerName != addrA.String() || len(s.PeerCertificates) != 1 {
			t.Errorf("got the state %+v", s)
		}
		return ofConnection
	}
	id, chain := identity(t, config, addrB), ca.Issue(addrA).Certificate.Certificate
	check(t, id.Verify(addrA, chain))
	for _, verdict := range []*error{&ofConnection, &ofCertificate} {
		*verdict = errors.New("revoked")
		if err := id.Verify(addrA, chain); !errors.Is(err, *verdict) {
			t.Errorf("got %v, want the callback's error", err)
		}
	}
}

func TestLoad(t *testing.T) {
	ca, dir := testcert.NewCA(t), t.TempDir()
	a, b := ca.Issue(addrA).Write(dir, "a"), ca.Issue(addrB).Write(dir, "b")
	config, err := Load(a.Cert, a.Key, a.CA)
	check(t, err)
	check(t, identity(t, config, addrA).Verify(addrB, ca.Issue(addrB).Certificate.Certificate))

	absent, damaged, huge := filepath.Join(dir, "absent"), filepath.Join(dir, "damaged"), filepath.Join(dir, "huge")
	check(t, os.WriteFile(damaged, []byte("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"), 0o600))
	check(t, os.WriteFile(huge, make([]byte, maxFileSize+1), 0o600))
	for want, f := range map[string][3]string{
		`absent": no such file`:           {absent, a.Key, a.CA},
		`a.key": it holds no certificate`: {a.Key, a.Cert, a.CA},
		`b.key" must hold the`:            {a.Cert, b.Key, a.CA},
		`key file "": no file was named`:  {a.Cert, "", a.CA},
		`damaged": certificate 1`:         {a.Cert, a.Key, damaged},
		`huge": it is larger`:             {a.Cert, a.Key, huge},
		`is a directory`:                  {a.Cert, a.Key, dir},
	} {
		_, err := Load(f[0], f[1], f[2])
		wantError(t, err, want)
	}
	if _, err := Load(a.Cert, absent, a.CA); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%v does not match fs.ErrNotExist", err)
	}
}

func TestLoadSkipsByteOrderMarks(t *testing.T) {
	files := testcert.NewCA(t).Issue(addrA).Write(t.TempDir(), "a")
	for _, name := range []string{files.Cert, files.Key, files.CA} {
		text, err := os.ReadFile(name)
		check(t, err)
		check(t, os.WriteFile(name, append([]byte("\uFEFF"), text...), 0o600))
	}
	_, err := Load(files.Cert, files.Key, files.CA)
	check(t, err)
}
