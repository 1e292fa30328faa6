package cli

import (
	"crypto/x509"
	"errors"
	"net/netip"
	"os"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/perf"
)

const loopbackSeconds = 2

func (f *stressFlags) runLoopback(cmd *cobra.Command, printer *stressPrinter) (*perf.StressResult, error) {
	given, o := cmd.Flags().Changed, &f.options
	if !given("verify") {
		o.Verify = true
	}
	if !given("time") {
		o.Seconds = loopbackSeconds
	}
	if !given("port") {
		o.Port = 0
	}
	hosts, err := loopbackHosts(f.config)
	if err != nil {
		return nil, err
	}
	if socket := f.config.Socket; socket.TLS != nil || len(socket.Paths) > 0 {
		// Shared memory would use neither. The other end inherits the variable.
		if err := os.Setenv("WEFT_SHM", "off"); err != nil {
			return nil, err
		}
	}
	args := []string{"rds-stress", "-r", hosts[0].String(), "-p", strconv.Itoa(int(o.Port))}
	// A path's address can belong to only one node, so --path stays with this end.
	for _, name := range []string{"timeout", "tls-cert", "tls-key", "tls-ca", "allow"} {
		if given(name) {
			args = append(args, "--"+name, cmd.Flag(name).Value.String())
		}
	}
	passive, err := startPeer(nil, args...)
	if err != nil {
		return nil, err
	}
	o.Passive, o.Port = passive.addr.Addr(), passive.addr.Port()
	f.local = hosts[1].String()
	result, err := f.runActive(cmd, printer)
	return result, passive.finish(err)
}

// loopbackHosts picks an address for each end, that the certificate names and --allow admits.
func loopbackHosts(cfg perf.StressConfig) (hosts []netip.Addr, err error) {
	candidates := []netip.Addr{unusedLoopback(), unusedLoopback(), unusedLoopback()}
	for _, prefix := range cfg.Socket.Allow {
		if first := prefix.Addr(); prefix.Bits() > 30 {
			candidates = append(candidates, first, first.Next())
		} else {
			candidates = append(candidates, first.Next(), first.Next().Next())
		}
	}
	if cfg.Socket.TLS != nil {
		if candidates, err = certifiedHosts(cfg.Socket.TLS.Certificates[0].Certificate[0]); err != nil {
			return nil, err
		}
	}
	for _, addr := range candidates {
		if isLoopback4(addr) && cfg.Allows(addr) && !slices.Contains(cfg.Socket.Paths, addr) && !slices.Contains(hosts, addr) {
			hosts = append(hosts, addr)
		}
	}
	if len(hosts) < 2 {
		return nil, errors.New("--loopback needs two addresses in 127.0.0.0/8, other than those of --path, that --tls-cert names and --allow admits")
	}
	return hosts[:2], nil
}

func certifiedHosts(der []byte) (hosts []netip.Addr, err error) {
	certificate, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	for _, ip := range certificate.IPAddresses {
		addr, _ := netip.AddrFromSlice(ip)
		hosts = append(hosts, addr.Unmap())
	}
	return hosts, nil
}
