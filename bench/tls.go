package main

import (
	"crypto/tls"
	"log"
	"net/netip"

	"github.com/weft-rdma/weft/internal/testcert"
	"github.com/weft-rdma/weft/rds"
)

// certify writes a certificate for a host that newHost made. One authority signs them all.
func (h *harness) certify(host string) testcert.Files {
	if h.authority == nil {
		h.authority = testcert.NewCA(log.Default())
	}
	return h.authority.Issue(netip.MustParseAddr(host)).Write(h.tmp, host)
}

// tlsConfig is the same for Weft and gRPC, and nil for a job without TLS.
func (s spec) tlsConfig() (*tls.Config, error) {
	if !s.Job.TLS {
		return nil, nil
	}
	return rds.LoadTLS(s.TLS.Cert, s.TLS.Key, s.TLS.CA)
}
