package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/inspect"
)

type infoDocument struct {
	Processes  []inspect.Process    `json:"processes"`
	Unanswered []inspect.Unanswered `json:"unanswered"`
}

func newRDSInfo() *cobra.Command {
	var asJSON bool
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "rds-info [flags]",
		Short: "Show the sockets, nodes, connections, queues and counters of running Weft processes",
		Long: `Show the RDS state of this user's Weft processes in this network namespace; root
sees every user's. Flags pick tables, and with none all are shown. Sockets of the
Linux kernel's RDS are not included.`,
		Example: `  weft rds-info
  weft rds-info -k -n    # sockets and connections
  weft rds-info --json | jq '.processes[].rds.counters'`,
		Args: exactArgs(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), timeout)
			defer cancel()
			processes, unanswered := inspect.Collect(ctx)
			if asJSON {
				silent, _ := errors.AsType[inspect.UnansweredError](unanswered)
				document := infoDocument{append([]inspect.Process{}, processes...), append([]inspect.Unanswered{}, silent...)}
				return errors.Join(unanswered, printJSON(cmd.OutOrStdout(), document))
			}
			return errors.Join(unanswered, printTables(cmd.OutOrStdout(), chosenTables(cmd), processes))
		},
	}
	for _, table := range infoTables {
		cmd.Flags().BoolP(table.flag, table.shorthand, false, table.usage)
	}
	addJSONFlag(cmd, &asJSON)
	addTimeoutFlag(cmd, &timeout, 3*time.Second, "wait this long for the processes to answer")
	const noIB = "Weft's RDS has no InfiniBand transport; -T and -f show the transports in use"
	addForeignFlags(cmd,
		foreignFlag{name: "ib", shorthand: "I", refusal: noIB},
		foreignFlag{name: "ib-fields", shorthand: "o", neutral: "none", refusal: noIB},
		foreignFlag{name: "paths", shorthand: "p", refusal: "a connection uses one path at a time, which -T shows; --routes shows the spare ones"},
		foreignFlag{name: "all-namespaces", shorthand: "N", refusal: "use ip netns exec for each namespace"},
		foreignFlag{name: "all-families", shorthand: "a"},
		foreignFlag{name: "verbose", shorthand: "v"},
	)
	return cmd
}

// ownNode returns what rds-info would show of this process's node at addr, which package rds does not tell.
func ownNode(addr netip.Addr) inspect.Node {
	for _, node := range inspect.Self().RDS.Nodes {
		if node.Addr == addr {
			return node
		}
	}
	return inspect.Node{}
}

func chosenTables(cmd *cobra.Command) []infoTable {
	chosen := slices.DeleteFunc(slices.Clone(infoTables), func(table infoTable) bool {
		on, _ := cmd.Flags().GetBool(table.flag)
		return !on
	})
	if len(chosen) == 0 {
		return infoTables
	}
	return chosen
}

func printTables(w io.Writer, tables []infoTable, processes []inspect.Process) error {
	aligned := tabwriter.NewWriter(w, 0, 0, 2, ' ', tabwriter.AlignRight)
	for _, table := range tables {
		fmt.Fprintf(aligned, "\n%s:\n%s\t\n", table.title, strings.ReplaceAll(table.columns, " ", "\t"))
		table.rows(processes, func(cells ...any) {
			for _, cell := range cells {
				fmt.Fprintf(aligned, "%s\t", escape(fmt.Sprint(cell)))
			}
			fmt.Fprintln(aligned)
		})
	}
	return aligned.Flush()
}
