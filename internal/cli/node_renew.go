package cli

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/weft-rdma/weft/rds"
)

// A renewer reads a node's certificate files again for each handshake, which
// costs less than the handshake and needs no signal or timer.
type renewer struct {
	flags  *nodeFlags
	host   netip.Addr
	report func(string)

	mu         sync.Mutex
	current    *tls.Certificate
	complained bool // since the files were last good, so that handshakes do not flood the log
}

// certificate keeps to the last good pair while the files are half written or wrong.
func (r *renewer) certificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch next, err := r.load(); {
	case err == nil:
		if !next.Leaf.Equal(r.current.Leaf) {
			r.report(fmt.Sprintf("using the renewed certificate in %s, valid until %s", r.flags.cert, next.Leaf.NotAfter.Format(time.RFC3339)))
		}
		r.current, r.complained = next, false
	case !r.complained:
		r.complained = true
		r.report(fmt.Sprintf("keeping the certificate in use, since %s cannot replace it: %v", r.flags.cert, err))
	}
	return r.current, nil
}

func (r *renewer) load() (*tls.Certificate, error) {
	certFile, keyFile := string(r.flags.cert), string(r.flags.key)
	for _, name := range []string{certFile, keyFile} {
		if info, err := os.Stat(name); err == nil && !info.Mode().IsRegular() {
			return r.current, nil // a pipe can be read once, and would then block
		}
	}
	// As its own authority, the leaf is checked for dates, address and usage alone.
	loaded, err := rds.LoadTLS(certFile, keyFile, certFile)
	if err != nil {
		return nil, err
	}
	next := &loaded.Certificates[0]
	if next.Leaf.Equal(r.current.Leaf) {
		return next, nil
	}
	for _, usage := range []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth} {
		if _, err := next.Leaf.Verify(x509.VerifyOptions{Roots: loaded.RootCAs, DNSName: r.host.String(), KeyUsages: []x509.ExtKeyUsage{usage}}); err != nil {
			return nil, err
		}
	}
	return next, nil
}
