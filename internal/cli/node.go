package cli

import (
	"cmp"
	"fmt"
	"net/netip"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/inspect"
	"github.com/weft-rdma/weft/internal/settings"
	"github.com/weft-rdma/weft/rds"
)

func newNode() *cobra.Command {
	var f nodeFlags
	cmd := &cobra.Command{
		Use:   "node [flags] ADDR",
		Short: "Host an address's connections for all its processes, and answer pings",
		Long: `Host the RDS node of one local address until interrupted. Processes that bind the
address reach other hosts through it, with its TLS, --allow and --path: those of
the same user, or of every user if it runs as root. It answers pings from Weft
and from Linux, and prints a line whenever a peer comes, moves or goes. Renewed
--tls-cert and --tls-key files are used from the next connection on.`,
		Example: `  weft node 192.0.2.1       # on one host
  weft rds-ping 192.0.2.1   # on another
  weft node 192.0.2.1 --path 198.51.100.1 --allow 192.0.2.0/24 \
      --tls-cert node.crt --tls-key node.key --tls-ca ca.crt`,
		Args: exactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return runNode(cmd, args[0], &f) },
	}
	addNodeFlags(cmd, &f)
	return cmd
}

func runNode(cmd *cobra.Command, address string, f *nodeFlags) error {
	host, err := resolveHost(address)
	if err != nil {
		return err
	}
	config, err := f.config()
	if err != nil {
		return err
	}
	if settings.Text("WEFT_LOG") == "" { // nobody else would hear why a peer was refused
		config.Logger = newNodeLogger(cmd.ErrOrStderr(), time.Now)
	}
	if config.TLS != nil {
		files := &renewer{flags: f, host: host, current: &config.TLS.Certificates[0], report: func(text string) { remark(cmd, "%s", escape(text)) }}
		config.TLS.GetCertificate = files.certificate
	}
	node, err := config.ListenNode(host.String())
	if err != nil {
		return err
	}
	out, events := cmd.OutOrStdout(), node.PeerEvents(cmd.Context())
	fmt.Fprintln(out, describeStart(ownNode(node.Addr())))
	announce(cmd, netip.AddrPortFrom(node.Addr(), rds.NodePort))
	for event := range events {
		fmt.Fprintln(out, describeEvent(event))
	}
	return node.Close()
}

// describeStart states the settings that took effect, which may be fewer than were given.
func describeStart(n inspect.Node) string {
	security, paths := "without TLS", "no paths to fail over to"
	if n.TLS {
		security = "with TLS"
	}
	if len(n.Paths) > 0 {
		paths = "paths " + joinItems(n.Paths)
	}
	return fmt.Sprintf("node %v is up on TCP port %d, %s, for %s, with %s", n.Addr, rds.NodePort, security, cmp.Or(joinItems(n.Allow), "all peers"), paths)
}

func describeEvent(e rds.PeerEvent) string {
	text := fmt.Sprintf("peer %v %v", e.Peer, e.Kind)
	switch {
	case e.Err != nil:
		text += ": " + escape(oneLine(e.Err.Error()))
	case e.Remote.IsValid():
		text += fmt.Sprintf(", from %v to %v", e.Local, e.Remote)
	}
	return text
}
