package cli

import (
	"io/fs"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/rogpeppe/go-internal/txtar"
	"github.com/spf13/cobra"
)

// loadAdapters returns a sysfs, and what each command line prints for it.
func loadAdapters(t *testing.T) (sysfs fstest.MapFS, outputs map[string]string) {
	t.Helper()
	archive, err := txtar.ParseFile("testdata/sysfs/adapters.txt")
	if err != nil {
		t.Fatal(err)
	}
	sysfs, outputs = fstest.MapFS{}, map[string]string{}
	for line := range strings.Lines(string(archive.Comment)) {
		if file, text, ok := strings.Cut(line, " = "); ok {
			sysfs[file] = &fstest.MapFile{Data: []byte(text)}
		}
	}
	for _, file := range archive.Files {
		outputs[file.Name] = string(file.Data)
	}
	return sysfs, outputs
}

func runDeviceTool(t *testing.T, sysfs fs.FS, commandLine string) string {
	t.Helper()
	var out strings.Builder
	root := new(cobra.Command)
	root.AddCommand(newDeviceTools(sysfs)...)
	root.SetOut(&out)
	root.SetArgs(strings.Fields(commandLine))
	if err := root.Execute(); err != nil {
		t.Fatalf("%s: %v", commandLine, err)
	}
	return out.String()
}

func TestDeviceToolsDescribeAdapters(t *testing.T) {
	sysfs, outputs := loadAdapters(t)
	for commandLine, want := range outputs {
		if got := runDeviceTool(t, sysfs, commandLine); got != want {
			t.Errorf("%s printed\n%s\nwant\n%s", commandLine, got, want)
		}
	}
}

func TestTextFromSysfsStaysText(t *testing.T) {
	plain, _ := loadAdapters(t)
	sysfs := fstest.MapFS{}
	for name, file := range plain {
		for _, text := range []string{"fw_ver", "hca_type", "hw_rev", "board_id", "link_layer"} {
			if strings.HasSuffix(name, text) {
				file.Data = []byte(hostile)
			}
		}
		sysfs[hostile+name] = file
	}
	for _, commandLine := range []string{"ibv_devices", "ibv_devinfo -v", "ibv_devinfo -l", "ibstat", "ibstat -l", "ibstat --json"} {
		out := runDeviceTool(t, sysfs, commandLine)
		if !strings.Contains(out, "émlx4_0") || strings.Contains(out, "\n\t\U000e0041") {
			t.Errorf("%s printed\n%q", commandLine, out)
		}
		wantPrintable(t, strings.ReplaceAll(out, "\t", ""))
	}
}
