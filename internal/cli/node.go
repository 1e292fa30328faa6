package cli

import (
	"fmt"
	"net/netip"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/rds"
)

func newNode() *cobra.Command {
	return &cobra.Command{
		Use:   "node ADDR",
		Short: "Keep an address up and answer pings",
		Long: `Host the RDS node of one local address until interrupted, so that it answers
pings from Weft and from Linux. While it runs, other Weft processes can bind
that address but cannot reach other hosts from it.`,
		Example: `  weft node 192.0.2.1       # on one host
  weft rds-ping 192.0.2.1   # on another`,
		Args: exactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			host, err := resolveHost(args[0])
			if err != nil {
				return err
			}
			node, err := rds.Config{}.ListenNode(host.String())
			if err != nil {
				return err
			}
			fmt.Fprintf(cmd.OutOrStdout(), "node %v is up on TCP port %d\n", node.Addr(), rds.NodePort)
			announce(cmd, netip.AddrPortFrom(node.Addr(), rds.NodePort))
			<-cmd.Context().Done()
			return node.Close()
		},
	}
}
