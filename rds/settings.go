package rds

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/weft-rdma/weft/internal/settings"
	"github.com/weft-rdma/weft/internal/sock"
	wire "github.com/weft-rdma/weft/internal/wire/rds"
	"github.com/weft-rdma/weft/rds/internal/node"
	"github.com/weft-rdma/weft/rds/internal/secure"
)

const maxAllowed = 1 << 10

// LoadTLS returns a value for [Config.TLS], from PEM files: the node's certificate, its
// key, and the authorities that sign its peers'.
func LoadTLS(certFile, keyFile, caFile string) (*tls.Config, error) {
	return secure.Load(certFile, keyFile, caFile)
}

// nodeSettings checks those settings that belong to the node of ip.
func (cfg Config) nodeSettings(ip netip.Addr) (s node.Settings, err error) {
	s.Log = cfg.Logger
	if s.Paths, err = cfg.paths(ip); err != nil {
		return s, err
	}
	for _, path := range s.Paths {
		if isLocal, err := sock.IsLocal(path); !isLocal {
			s.MissingPath = cmp.Or(err, explain(syscall.EADDRNOTAVAIL, "path %v is not an address of this host; `ip address` lists them", path))
		}
	}
	if s.Allow, err = normalPrefixes(cfg.Allow); err != nil {
		return s, err
	}
	s.TLS, err = secure.New(cfg.TLS, ip)
	return s, err
}

func (cfg Config) paths(own netip.Addr) (paths []netip.Addr, err error) {
	given := cfg.Paths
	if len(given) == 0 {
		if given, err = pathsFromEnvironment(own); err != nil {
			return nil, err
		}
	}
	for _, path := range given {
		if path = path.Unmap(); path != own && !slices.Contains(paths, path) {
			paths = append(paths, path)
		}
		if len(paths) > wire.MaxPaths {
			return nil, invalid("a node may have %d paths beside its own address, and no more", wire.MaxPaths)
		}
	}
	for _, path := range paths {
		if err := checkPath(path, own); err != nil {
			return nil, fmt.Errorf("path %v: %w", path, err)
		}
	}
	return paths, nil
}

func isAlike(a, b netip.Addr) bool { return a.Is4() == b.Is4() && a.IsLoopback() == b.IsLoopback() }

func checkPath(path, own netip.Addr) error {
	if err := checkUnicast(path); err != nil {
		return err
	}
	if !isAlike(path, own) {
		return invalid("it must be of the same IP version as %v, and loopback only if that is", own)
	}
	return nil
}

// pathsFromEnvironment leaves out those that cannot serve own, since the variable is for every socket.
func pathsFromEnvironment(own netip.Addr) (paths []netip.Addr, err error) {
	for field := range strings.FieldsSeq(strings.ReplaceAll(settings.Text("WEFT_PATHS"), ",", " ")) {
		path, err := netip.ParseAddr(field)
		if err != nil {
			return nil, invalid("WEFT_PATHS has %q; it must be IP addresses, with commas between", field)
		}
		if isAlike(path.Unmap(), own) {
			paths = append(paths, path)
		}
	}
	return paths, nil
}

// normalPrefixes makes lists that differ only in form equal.
func normalPrefixes(given []netip.Prefix) (prefixes []netip.Prefix, err error) {
	if len(given) > maxAllowed {
		return nil, invalid("Allow has %d prefixes; the limit is %d", len(given), maxAllowed)
	}
	for i, p := range given {
		if p.Addr().Is4In6() {
			p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
		}
		if !p.IsValid() {
			return nil, invalid("Allow[%d] is not a prefix, such as 192.0.2.0/24", i)
		}
		prefixes = append(prefixes, p.Masked())
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	return slices.Compact(prefixes), nil
}
