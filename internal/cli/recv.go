package cli

import (
	"fmt"
	"net/netip"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/transfer"
	"github.com/weft-rdma/weft/rds"
)

func newRecv() *cobra.Command {
	var timeout time.Duration
	var node nodeFlags
	cmd := &cobra.Command{
		Use:   "recv [flags] ADDR:PORT",
		Short: "Write one sender's stream to standard output",
		Long: `Bind ADDR:PORT, wait for one weft send, and write its stream to standard output.
The exit status is 0 only if all of it was written. Port 0 picks a port.`,
		Example: `  weft recv 192.0.2.1:4000 > copy
  weft recv '[2001:db8::1]:4000' | tar x`,
		Args: exactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return runRecv(cmd, args[0], &node, timeout) },
	}
	addTimeoutFlag(cmd, &timeout, defaultTimeout, "give up on a sender that is gone or unreachable for this long")
	addNodeFlags(cmd, &node)
	return cmd
}

func runRecv(cmd *cobra.Command, address string, node *nodeFlags, timeout time.Duration) error {
	addr, err := resolveAddrPort(address)
	if err != nil {
		return err
	}
	endpoint, err := listenForTransfer(addr, node, timeout)
	if err != nil {
		return err
	}
	if addr.Port() == 0 && !isLoopbackPeer(cmd) {
		fmt.Fprintln(cmd.ErrOrStderr(), "listening on", endpoint.Addr())
	}
	warnIfUnreachable(cmd, addr.Addr())
	announce(cmd, endpoint.Addr())
	signal.Ignore(syscall.SIGPIPE) // live to tell the sender of a closed pipe
	written, err := transfer.Receive(cmd.Context(), endpoint, os.Stdout)
	if err != nil {
		return fmt.Errorf("%w (%d bytes written)", err, written)
	}
	return nil
}

func listenForTransfer(addr netip.AddrPort, node *nodeFlags, timeout time.Duration) (*transfer.Endpoint, error) {
	config, err := node.config()
	if err != nil {
		return nil, err
	}
	config.Timeout = timeout
	return transfer.Listen(addr, config)
}

// warnIfUnreachable says so if only this host can send to a socket at addr.
func warnIfUnreachable(cmd *cobra.Command, addr netip.Addr) {
	if !addr.IsLoopback() && ownNode(addr).Role == "waiting" {
		remark(cmd, "warning: other hosts cannot reach this port while the kernel or another user has TCP port %d of %v", rds.NodePort, addr)
	}
}
