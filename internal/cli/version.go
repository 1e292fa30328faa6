package cli

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// version overrides the module's version. Set it with
// -ldflags "-X github.com/weft-rdma/weft/internal/cli.version=v1.2.3".
var version string

func newVersion() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Name this build",
		Example: "  weft version",
		Args:    exactArgs(0),
		Run: func(cmd *cobra.Command, _ []string) {
			info, _ := debug.ReadBuildInfo()
			fmt.Fprintln(cmd.OutOrStdout(), describeBuild(version, cmp.Or(info, new(debug.BuildInfo))))
		},
	}
}

func describeBuild(override string, info *debug.BuildInfo) string {
	text := fmt.Sprintf("weft %s %s %s/%s", cmp.Or(override, info.Main.Version, "(devel)"), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	for _, setting := range info.Settings {
		switch {
		case setting.Key == "vcs.revision":
			text += fmt.Sprintf(" commit %.12s", setting.Value)
		case setting.Key == "vcs.modified" && setting.Value == "true":
			text += " (modified)"
		}
	}
	return text
}
