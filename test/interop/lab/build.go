//go:build interop

package lab

import (
	"context"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
)

const module = "github.com/weft-rdma/weft"

// Build compiles one of this module's programs, such as "cmd/weft", and returns
// its path, which is good on every [Host] until the test ends.
func Build(t testing.TB, pkg string) string {
	t.Helper()
	exe := filepath.Join(t.TempDir(), path.Base(pkg))
	// Git refuses to describe a checkout to root if another user owns it.
	cmd := command(t.Context(), "go", "build", "-buildvcs=false", "-o", exe, path.Join(module, pkg))
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if _, err := output(cmd); err != nil {
		t.Fatal(err)
	}
	return exe
}

// BuildC is [Build] for a C file, which is named from the module's root.
func BuildC(t testing.TB, source string, libraries ...string) string {
	t.Helper()
	root, err := moduleRoot()
	if err != nil {
		t.Fatal(err)
	}
	exe := filepath.Join(t.TempDir(), strings.TrimSuffix(path.Base(source), ".c"))
	argv := []string{"gcc", "-O1", "-Wall", "-Wextra", "-Werror", "-o", exe, filepath.Join(root, source)}
	if _, err := output(command(t.Context(), append(argv, libraries...)...)); err != nil {
		t.Fatal(err)
	}
	return exe
}

func moduleRoot() (string, error) {
	dir, err := output(command(context.Background(), "go", "list", "-m", "-f={{.Dir}}", module))
	return strings.TrimSpace(dir), err
}
