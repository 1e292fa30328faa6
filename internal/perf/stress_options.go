package perf

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"time"

	"github.com/weft-rdma/weft/internal/wire/stress"
	"github.com/weft-rdma/weft/rds"
)

// These limits bound the memory that an active end can make a passive end spend.
const (
	maxTasks         = 256
	maxDepth         = math.MaxUint16 // a header's index has 16 bits
	maxBytesInFlight = 1 << 30
)

// checkOptions judges options, whether they come from flags or from the network.
func checkOptions(o stress.Options) error {
	minSize := uint32(stress.FamilyOf(o.Passive).HeaderLen())
	switch {
	case o.RDMASize != 0:
		return errors.New("RDMA transfers (-D) are not supported; leave -D out")
	case o.TOS != 0:
		return errors.New("types of service (-Q) are not supported; leave -Q out")
	case o.Async:
		return errors.New("asynchronous sends (--async) are not supported; leave --async out")
	case stress.FamilyOf(o.Active) != stress.FamilyOf(o.Passive):
		return fmt.Errorf("%v and %v are of different families; give -r and -s both as IPv4 or both as IPv6", o.Active, o.Passive)
	case o.Active == o.Passive:
		return fmt.Errorf("both ends would bind the same ports of %v; give this end another address with -r, or use --loopback", o.Active)
	}
	for _, limit := range []struct {
		name            string
		value, min, max uint32
	}{
		{"request size (-q)", o.RequestSize, minSize, rds.MaxDatagram},
		{"ack size (-a)", o.AckSize, minSize, rds.MaxDatagram},
		{"depth (-d)", o.Depth, 1, maxDepth},
		{"number of tasks (-t)", uint32(o.Tasks), 1, maxTasks},
		{"port (-p)", uint32(o.Port), 1, math.MaxUint16 - uint32(o.Tasks)},
	} {
		if limit.value < limit.min || limit.value > limit.max {
			return fmt.Errorf("the %s is %d; choose from %d to %d", limit.name, limit.value, limit.min, limit.max)
		}
	}
	if total := uint64(o.Tasks) * bytesInFlightPerTask(o); total > maxBytesInFlight {
		return fmt.Errorf("%d MiB would be in flight, over the limit of %d MiB; lower -t, -d, -q or -a", total>>20, maxBytesInFlight>>20)
	}
	return nil
}

func bytesInFlightPerTask(o stress.Options) uint64 {
	return uint64(o.Tasks) * uint64(o.Depth) * (uint64(o.RequestSize) + uint64(o.AckSize))
}

// socketConfig leaves room for all that can be in flight, so that the run measures the transport and not its buffers.
func socketConfig(o stress.Options, timeout time.Duration) rds.Config {
	const smallest, largest = 4 << 20, 1 << 30 // package rds's default and its limit
	size := int(min(max(2*bytesInFlightPerTask(o), smallest), largest))
	return rds.Config{SendBuffer: size, ReceiveBuffer: size, Timeout: timeout}
}

func taskAddr(host netip.Addr, o stress.Options, task int) netip.AddrPort {
	return netip.AddrPortFrom(host, o.Port+1+uint16(task))
}
