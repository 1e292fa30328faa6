//go:build interop

package lab

import (
	"os"
	"path"
	"path/filepath"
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
