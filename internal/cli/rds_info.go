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
				document := map[string][]inspect.Process{"processes": append([]inspect.Process{}, processes...)}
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
		foreignFlag{name: "paths", shorthand: "p", refusal: "a connection uses one path at a time, which -T shows; --nodes shows the spare ones"},
		foreignFlag{name: "all-namespaces", shorthand: "N", refusal: "use ip netns exec for each namespace"},
		foreignFlag{name: "all-families", shorthand: "a"},
		foreignFlag{name: "verbose", shorthand: "v"},
	)
	return cmd
}

// describeOwner returns what rds-info would show of the process that has bound addr, which package rds does not tell.
func describeOwner(ctx context.Context, addr netip.AddrPort) inspect.RDS {
	processes, _ := inspect.Collect(ctx) // the others need not answer
	for _, p := range processes {
		if slices.ContainsFunc(p.RDS.Sockets, func(s inspect.Socket) bool { return s.Addr == addr }) {
			return p.RDS
		}
	}
	return inspect.RDS{}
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
