package verbs_test

import (
	"slices"
	"testing"

	"go.uber.org/goleak"

	"github.com/weft-rdma/weft/internal/conformance"
	"github.com/weft-rdma/weft/internal/conformance/rig"
)

const kib, mib = 1 << 10, 1 << 20

var (
	sameHost   = []rig.Target{rig.SharedMemory, rig.Allocator, rig.RingsOnly}
	byHand     = slices.Concat(sameHost, []rig.Target{rig.Network})
	allTargets = slices.Concat(byHand, []rig.Target{rig.SharedMemory.ThroughCM(), rig.Network.ThroughCM()})
	eachLink   = []rig.Target{rig.SharedMemory, rig.Network}
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestConformance(t *testing.T) {
	for _, target := range allTargets {
		t.Run(target.Name, func(t *testing.T) { conformance.Run(t, target) })
	}
}
