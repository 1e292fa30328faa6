//go:build interop

// Package interop tests Weft across real networks: against the Linux kernel in
// a QEMU guest, and between network namespaces. See docs/testing.md.
package interop

import (
	"os"
	"testing"

	"github.com/weft-rdma/weft/test/interop/internal/rdsagent"
	"github.com/weft-rdma/weft/test/interop/internal/verbsagent"
	"github.com/weft-rdma/weft/test/interop/lab"
)

func TestMain(m *testing.M) {
	rdsagent.Main()
	verbsagent.Main()
	os.Exit(lab.Main(m))
}
