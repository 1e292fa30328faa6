package secure

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/weft-rdma/weft/internal/hosted"
)

// maxFileSize is several times a system's whole bundle of authorities.
const maxFileSize = 4 << 20

// Load reads PEM files: a node's certificate followed by any intermediates, its
// key, and the authorities that it trusts.
func Load(certFile, keyFile, caFile string) (*tls.Config, error) {
	certPEM, _, err := readCertificates(certFile)
	if err != nil {
		return nil, fmt.Errorf("TLS certificate file %q: %w", certFile, err)
	}
	keyPEM, err := readFile(keyFile)
	if err != nil {
		return nil, fmt.Errorf("TLS key file %q: %w", keyFile, err)
	}
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	if err != nil {
		return nil, fmt.Errorf("TLS key file %q must hold the unencrypted key of %q: %w", keyFile, certFile, err)
	}
	_, authorities, err := readCertificates(caFile)
	if err != nil {
		return nil, fmt.Errorf("TLS authority file %q: %w", caFile, err)
	}
	return &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: authorities, MinVersion: tls.VersionTLS13}, nil
}

// readCertificates refuses a damaged certificate, which AppendCertsFromPEM would skip in silence.
func readCertificates(name string) (text []byte, pool *x509.CertPool, err error) {
	if text, err = readFile(name); err != nil {
		return nil, nil, err
	}
	pool = x509.NewCertPool()
	count := 0
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" {
			continue
		}
		count++
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, nil, fmt.Errorf("certificate %d: %w", count, err)
		}
		pool.AddCert(cert)
	}
	if count == 0 {
		return nil, nil, errors.New("it holds no certificate in PEM form")
	}
	return text, pool, nil
}

// readFile leaves the name out of its errors.
func readFile(name string) ([]byte, error) {
	if name == "" {
		return nil, errors.New("no file was named; TLS needs a certificate, its key and an authority")
	}
	var text []byte
	file, err := hosted.Marked(os.Open(name))
	if err == nil {
		defer file.Close()
		text, err = io.ReadAll(io.LimitReader(file, maxFileSize+1))
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, pathErr.Err
	}
	if len(text) > maxFileSize {
		return nil, fmt.Errorf("it is larger than %d MiB", maxFileSize>>20)
	}
	// Some editors start a file with a byte order mark, and joining files moves it to the middle.
	return bytes.ReplaceAll(text, []byte("\uFEFF"), nil), err
}
