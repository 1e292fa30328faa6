package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weft-rdma/weft/internal/launch"
)

func newEnv() *cobra.Command {
	var options launch.Options
	var plain bool
	cmd := &cobra.Command{
		Use:   "env [flags]",
		Short: "Print the settings of weft run, for a shell or a CI job",
		Example: `  eval "$(weft env)"
  weft env --plain >> "$GITHUB_ENV"`,
		Args: exactArgs(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			plan, err := launch.Prepare(options)
			if err != nil {
				return err
			}
			text, err := formatVariables(plan.Variables, plain)
			if err == nil {
				_, err = io.WriteString(cmd.OutOrStdout(), text)
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&plain, "plain", false, "print NAME=VALUE lines, with no export and no quotes")
	addLaunchFlags(cmd, &options)
	return cmd
}

func formatVariables(variables []launch.Variable, plain bool) (string, error) {
	var text strings.Builder
	for _, v := range variables {
		switch {
		case !plain:
			fmt.Fprintf(&text, "export %s='%s'\n", v.Name, strings.ReplaceAll(v.Value, "'", `'\''`))
		case strings.ContainsAny(v.Value, "\r\n"):
			return "", fmt.Errorf("%s has a line break, which --plain cannot print", v.Name)
		default:
			fmt.Fprintf(&text, "%s=%s\n", v.Name, v.Value)
		}
	}
	return text.String(), nil
}
