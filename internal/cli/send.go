package cli

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/transfer"
)

type sendFlags struct {
	node     nodeFlags
	from     string
	timeout  time.Duration
	loopback bool
}

func newSend() *cobra.Command {
	var f sendFlags
	cmd := &cobra.Command{
		Use:   "send [flags] {ADDR:PORT | --loopback} [FILE]",
		Short: "Send a file or standard input to weft recv",
		Long: `Send FILE, or standard input if it is absent or -, to the weft recv at ADDR:PORT,
which may start later. The exit status is 0 only if the receiver confirms that
it wrote all of it.`,
		Example: `  weft send 192.0.2.1:4000 disk.img
  tar c photos | weft send --from 192.0.2.2 192.0.2.1:4000
  weft send --loopback original > copy`,
		RunE: f.run,
	}
	cmd.Flags().StringVar(&f.from, "from", "", "send from this local `address`, with or without a port (default: by the routing table)")
	addTimeoutFlag(cmd, &f.timeout, defaultTimeout, "give up on a receiver that is absent or unreachable for this long")
	addLoopbackFlag(cmd, &f.loopback, "from")
	addNodeFlags(cmd, &f.node)
	return cmd
}

func (f *sendFlags) run(cmd *cobra.Command, args []string) error {
	addresses := 1
	if f.loopback {
		addresses = 0
	}
	if err := wantArgs(cmd, args, addresses, addresses+1); err != nil {
		return err
	}
	var dst netip.AddrPort
	if !f.loopback {
		var err error
		if dst, err = resolveAddrPort(args[0]); err != nil {
			return err
		}
		if dst.Port() < 2 {
			return fmt.Errorf("RDS reserves port %d; give the port that weft recv has bound", dst.Port())
		}
	}
	input := os.Stdin
	if files := args[addresses:]; len(files) > 0 && files[0] != "-" {
		var err error
		if input, err = os.Open(files[0]); err != nil {
			return err
		}
		defer input.Close()
	}
	if f.loopback {
		receiver, err := startPeer(os.Stdout, "recv", netip.AddrPortFrom(unusedLoopback(), 0).String(), "--timeout", f.timeout.String())
		if err != nil {
			return err
		}
		return receiver.finish(f.send(cmd.Context(), receiver.addr, input))
	}
	return f.send(cmd.Context(), dst, input)
}

func (f *sendFlags) send(ctx context.Context, dst netip.AddrPort, input *os.File) error {
	from, err := resolveSource(f.from, dst.Addr())
	if err != nil {
		return err
	}
	if from == dst {
		return fmt.Errorf("--from %v is the receiver's own port; give another, or none", from)
	}
	endpoint, err := listenForTransfer(from, &f.node, f.timeout)
	if err != nil {
		return err
	}
	// A bar would garble typed input, or a copy that goes to the same terminal.
	shown := isTerminal(os.Stderr) && os.Getenv("TERM") != "dumb" && !isTerminal(input) && (!f.loopback || !isTerminal(os.Stdout))
	progress := startProgress(input, shown)
	sent, err := transfer.Send(ctx, endpoint, dst, progress)
	progress.finish(err == nil)
	if err != nil {
		return fmt.Errorf("%w (%d bytes sent, not confirmed)", err, sent)
	}
	return nil
}
