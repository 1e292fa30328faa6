// Package testcert makes certificate authorities and node certificates for tests.
//
//	ca := testcert.NewCA(t)
//	good := ca.Issue(addr).Config()
//	stranger := testcert.NewCA(t).Issue(addr).Trusting(ca).Config()
package testcert

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net/netip"
	"os"
	"path/filepath"
	"time"
)

// A T is told of failures. [testing.TB] is one.
type T interface{ Fatal(args ...any) }

// A CA signs certificates. No two have the same name.
type CA struct {
	t    T
	cert tls.Certificate
}

// NewCA makes a root authority that is valid from a week ago for two weeks.
func NewCA(t T) *CA {
	const week = 7 * 24 * time.Hour
	ca := &CA{t: t}
	ca.cert = ca.sign(&x509.Certificate{
		Subject:   pkix.Name{CommonName: "test authority " + rand.Text()},
		NotBefore: time.Now().Add(-week), NotAfter: time.Now().Add(week),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
	return ca
}

// Pool returns a new pool that holds only ca.
func (ca *CA) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(ca.cert.Leaf)
	return pool
}

// A Leaf is a node's certificate and key, with the authority that the node trusts.
type Leaf struct {
	Certificate tls.Certificate
	trusted     *CA
}

// Issue makes a certificate for addrs, for clients and servers, valid from two days ago until tomorrow.
func (ca *CA) Issue(addrs ...netip.Addr) Leaf {
	return ca.IssueWith(func(*x509.Certificate) {}, addrs...)
}

// Expired makes a certificate that ran out an hour ago. It was valid at [Yesterday].
func (ca *CA) Expired(addrs ...netip.Addr) Leaf {
	return ca.IssueWith(func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Hour) }, addrs...)
}

// Yesterday is a [tls.Config.Time] for a node that must not notice its certificate has expired.
func Yesterday() time.Time { return time.Now().Add(-24 * time.Hour) }

// IssueWith is [CA.Issue] with changes to the template.
func (ca *CA) IssueWith(change func(*x509.Certificate), addrs ...netip.Addr) Leaf {
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "test node"},
		NotBefore: time.Now().Add(-48 * time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, addr := range addrs {
		template.IPAddresses = append(template.IPAddresses, addr.AsSlice())
	}
	change(template)
	return Leaf{ca.sign(template), ca}
}

// sign gives template a new key. An authority that has no certificate yet signs with that key.
func (ca *CA) sign(template *x509.Certificate) tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	ca.check(err)
	parent, signer := ca.cert.Leaf, ca.cert.PrivateKey
	if parent == nil {
		parent, signer = template, key
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	ca.check(err)
	leaf, err := x509.ParseCertificate(der)
	ca.check(err)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
}

func (ca *CA) check(err error) {
	if err != nil {
		ca.t.Fatal("testcert:", err)
	}
}

// Trusting returns l for a node that trusts ca in place of l's issuer.
func (l Leaf) Trusting(ca *CA) Leaf { return Leaf{l.Certificate, ca} }

// Config returns a new configuration with only Certificates and RootCAs set.
func (l Leaf) Config() *tls.Config {
	return &tls.Config{Certificates: []tls.Certificate{l.Certificate}, RootCAs: l.trusted.Pool()}
}

// Files are the paths of PEM files.
type Files struct{ Cert, Key, CA string }

// Write makes name.crt, name.key and name-ca.crt in dir.
func (l Leaf) Write(dir, name string) Files {
	write := func(suffix, kind string, der []byte) string {
		path := filepath.Join(dir, name+suffix)
		l.trusted.check(os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	key, err := x509.MarshalPKCS8PrivateKey(l.Certificate.PrivateKey)
	l.trusted.check(err)
	return Files{
		Cert: write(".crt", "CERTIFICATE", l.Certificate.Certificate[0]),
		Key:  write(".key", "PRIVATE KEY", key),
		CA:   write("-ca.crt", "CERTIFICATE", l.trusted.cert.Leaf.Raw),
	}
}

// Flags returns the files as arguments for a weft command.
func (f Files) Flags() []string {
	return []string{"--tls-cert", f.Cert, "--tls-key", f.Key, "--tls-ca", f.CA}
}
