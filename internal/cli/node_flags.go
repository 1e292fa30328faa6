package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/rds"
)

// nodeFlags are the settings of an address's node, for every command that opens an RDS socket.
type nodeFlags struct {
	cert, key, ca fileName
	allow         []netip.Prefix
	paths         []netip.Addr
}

// addNodeFlags, if it follows addLoopbackFlag, excludes that flag, whose random addresses no certificate or list could name.
func addNodeFlags(cmd *cobra.Command, f *nodeFlags) {
	flags := cmd.Flags()
	flags.Var(&f.cert, "tls-cert", "require mutual TLS between hosts, and show this PEM certificate, which names the local IP address")
	flags.Var(&f.key, "tls-key", "the certificate's key")
	flags.Var(&f.ca, "tls-ca", "the authorities that sign the peers' certificates")
	flags.Var(list[netip.Prefix]{&f.allow, parsePrefix}, "allow", "talk only to these `prefixes` or addresses; repeat it or use commas (default: all)")
	flags.Var(list[netip.Addr]{&f.paths, resolveHost}, "path", "further local `addresses` to fail over to; repeat it or use commas")
	if flags.Lookup("loopback") != nil {
		for _, name := range []string{"tls-cert", "tls-key", "tls-ca", "allow", "path"} {
			cmd.MarkFlagsMutuallyExclusive("loopback", name)
		}
	}
}

// config returns a Config with only TLS, Allow and Paths set.
func (f *nodeFlags) config() (config rds.Config, err error) {
	config = rds.Config{Allow: f.allow, Paths: f.paths}
	var missing []string
	for name, file := range map[string]fileName{"--tls-cert": f.cert, "--tls-key": f.key, "--tls-ca": f.ca} {
		if file == "" {
			missing = append(missing, name)
		}
	}
	switch slices.Sort(missing); len(missing) {
	case 0:
		config.TLS, err = rds.LoadTLS(string(f.cert), string(f.key), string(f.ca))
	case 1, 2:
		err = fmt.Errorf("TLS also needs %s", strings.Join(missing, " and "))
	}
	return config, err
}

// A fileName cannot be empty, so that an unset shell variable does not turn TLS off.
type fileName string

func (n *fileName) Type() string   { return "file" }
func (n *fileName) String() string { return string(*n) }

func (n *fileName) Set(text string) error {
	if text == "" {
		return errors.New("name a file")
	}
	*n = fileName(text)
	return nil
}

// A list is a flag that may be repeated, each time with one or more items between commas or spaces.
type list[T fmt.Stringer] struct {
	items *[]T
	parse func(string) (T, error)
}

func (l list[T]) Type() string   { return "list" }
func (l list[T]) String() string { return joinItems(*l.items) }

func (l list[T]) Set(text string) error {
	fields := strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
	if len(fields) == 0 {
		return errors.New("give at least one address")
	}
	for _, field := range fields {
		item, err := l.parse(field)
		if err != nil {
			return err
		}
		*l.items = append(*l.items, item)
	}
	return nil
}

func joinItems[T fmt.Stringer](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = item.String()
	}
	return strings.Join(texts, ",")
}

// parsePrefix takes an address as the prefix that holds it alone. It takes no names, so that DNS has no say in who is let in.
func parsePrefix(text string) (netip.Prefix, error) {
	if addr, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil && addr.Zone() == "" {
		return netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()), nil
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return prefix, fmt.Errorf("%q is no IP address or prefix; write one such as 192.0.2.7, 192.0.2.0/24 or 2001:db8::/32", text)
	}
	return prefix.Masked(), nil
}
